//! The guard of the job lock. The stored state changes only through its methods.

use super::choice::{Choice, Wants};
use super::disk::Lock;
use super::error::StoreError;
use super::files::{Loaded, LockKind, Store};
use super::history::History;
use super::job_record::{JobRecord, JobState};
use super::last_change::LastChange;
use super::owned::Owned;
use super::reboots::Reboots;
use super::state::{Failure, State};
use crate::model::{JobReport, digest};

/// Holds the job lock, which allows changing the GPUs and the stored state. One process holds it at a time.
pub struct StateGuard<'s> {
    store: &'s Store,
    state: Owned<'s, State>,
    history: Owned<'s, History>,
    reboots: Owned<'s, Reboots>,
    _lock: Lock,
}

impl Loaded<State> {
    /// Why the next boot would not find this state: the file is unreadable, or misses a change that matters.
    pub fn problem(&self) -> Option<&StoreError> {
        let stale = self.stale.as_ref().filter(|(on_disk, _)| !on_disk.agrees_with(&self.value));
        self.unreadable.as_ref().or(stale.map(|(_, why)| why))
    }
}

impl<'s> StateGuard<'s> {
    /// Takes the lock without waiting, and loads the state. `None` means that another holds it.
    pub fn try_acquire(store: &'s Store) -> Result<Option<Self>, StoreError> {
        Ok(store.try_lock(LockKind::Job)?.map(|lock| Self {
            store,
            state: Owned::load(store),
            history: Owned::load(store),
            reboots: Owned::load(store),
            _lock: lock,
        }))
    }

    pub fn state(&self) -> &State {
        self.state.value()
    }

    /// The highest job id that any file knows of.
    pub fn last_job(&self) -> u64 {
        self.state().last_job.max(self.history.value().highest_id())
    }

    /// Retries the writes that a full or read-only disk refused. Fails if `intent.json` is still unreadable or out of
    /// date.
    pub fn flush(&mut self) -> Result<(), StoreError> {
        let _ = (self.history.keep(|_| ()), self.reboots.keep(|_| ()));
        let written = self.state.keep(|_| ());
        if written.is_ok() && self.state.unreadable().is_none() {
            return Ok(());
        }
        self.store.load::<State>().problem().map_or(Ok(()), |problem| written.and(Err(problem.clone())))
    }

    /// Stores a job durably in its next state. On an error it stays in the one that it was in.
    pub fn advance(&mut self, job: &mut JobRecord, next: JobState) -> Result<(), StoreError> {
        debug_assert!(job.state.leads_to(next), "{:?} does not lead to {next:?}", job.state);
        self.state.commit(|state| set_running(state, &JobRecord { state: next, ..job.clone() }))?;
        job.state = next;
        Ok(())
    }

    /// Stores a new job durably.
    pub fn begin(&mut self, job: &JobRecord) -> Result<(), StoreError> {
        self.state.commit(|state| set_running(state, job))?;
        self.reserve_id(job.id);
        Ok(())
    }

    /// Records a job's id in the history too, so that the id is not used again if `intent.json` is damaged during the
    /// job.
    pub fn reserve_id(&mut self, id: u64) {
        self.history.discard_damage();
        let _ = self.history.keep(|history| history.reserve(id));
    }

    /// Stores the next state of a job that goes on even if the write fails: the boot job, a rollback or a recovery.
    pub fn proceed(&mut self, job: &mut JobRecord, next: JobState) -> Result<(), StoreError> {
        debug_assert!(job.state == next || job.state.leads_to(next), "{:?} does not lead to {next:?}", job.state);
        job.state = next;
        self.state.keep(|state| set_running(state, job))
    }

    /// Stores a job as waiting for the next boot. It also stays the running job, because it has still to start its
    /// clients.
    pub fn park(&mut self, job: &mut JobRecord) -> Result<(), StoreError> {
        let running = JobRecord { state: JobState::Parked, ..job.clone() };
        self.state.commit(|state| {
            set_running(state, &running);
            state.parked = Some(running.into_parked().without_units());
        })?;
        job.state = JobState::Parked;
        Ok(())
    }

    /// Stores the boot job as the running job, and `parked` as the job that waits for a boot, in one write.
    pub fn take_over(&mut self, boot_job: &JobRecord, parked: Option<JobRecord>) -> Result<(), StoreError> {
        self.state.keep(|state| {
            set_running(state, boot_job);
            state.parked = parked;
        })
    }

    /// Replaces the parked job, which has been finished or overtaken, with what is left of it.
    pub fn set_parked(&mut self, rest: Option<JobRecord>) -> Result<(), StoreError> {
        self.state.keep(|state| state.parked = rest)
    }

    /// Drops the parked job on request, and says so in its history entry.
    pub fn withdraw_parked(&mut self, by: &str) -> Result<(), StoreError> {
        let Some(id) = self.state().parked.as_ref().map(|job| job.id) else { return Ok(()) };
        self.state.commit(|state| state.parked = None)?;
        let _ = self.history.keep(|history| history.withdraw(id, by));
        Ok(())
    }

    /// Records a job's end. `unfinished` stays as the running job, for a reboot or the next daemon to finish.
    /// The end holds even where a file cannot be written; the errors say which.
    pub fn end(
        &mut self,
        report: &JobReport,
        unfinished: Option<JobRecord>,
        failure: Option<Failure>,
    ) -> Vec<StoreError> {
        // No job depends on the history, so a damaged one is replaced by an empty one.
        self.history.discard_damage();
        // Write the history first. A crash between the two writes then makes recovery end the job again, and never
        // loses its entry.
        let recorded = self.history.keep(|history| history.add(report));
        let closed = self.state.keep(|state| {
            state.last_job = state.last_job.max(report.id);
            state.running = unfinished;
            state.failure = failure;
        });
        [recorded, closed].into_iter().filter_map(Result::err).collect()
    }

    /// Enters a job that never reached its own end in the history, unless the history has it.
    pub fn record_interrupted(&mut self, report: &JobReport) -> Result<(), StoreError> {
        self.history.discard_damage();
        if self.history.value().has(report.id) { Ok(()) } else { self.history.keep(|history| history.add(report)) }
    }

    /// Clears the failure, if it is still this one.
    pub fn clear_failure(&mut self, mended: &Failure) -> Result<(), StoreError> {
        self.state.keep(|state| _ = state.failure.take_if(|failure| failure == mended))
    }

    /// Clears the running job, after it has ended while no disk could record that.
    pub fn drop_ended(&mut self) -> Result<(), StoreError> {
        self.state.keep(|state| state.running = None)
    }

    /// Replaces the saved choice. `None` removes it, and so does a choice with no entries.
    pub fn save_choice(&mut self, choice: Option<&Choice>) -> Result<(), StoreError> {
        self.store.save_choice(choice.filter(|choice| !choice.entries.is_empty()))
    }

    /// Keeps a choice in the runtime folder. It stands in for `selected.toml` until that changes or the host boots.
    pub fn save_choice_for_this_boot(&mut self, choice: &Choice) -> Result<(), StoreError> {
        self.store.save_stand_in(choice)
    }

    /// Records what a committed job replaced, if it is a job that `undo` may reverse.
    pub fn remember_change(&mut self, job: &JobRecord) -> Result<(), StoreError> {
        let Some(replaced) = job.replaces.clone() else { return Ok(()) };
        let change = LastChange::new(job.id, job.old.clone(), replaced, self.store.choice()?.as_ref());
        self.replace_last_change(|last| *last = change)
    }

    /// Changes `undo.json`, replacing it if it is damaged. Few jobs need this file, so the guard loads it only here.
    fn replace_last_change(&mut self, change: impl FnOnce(&mut LastChange)) -> Result<(), StoreError> {
        let mut file = Owned::load(self.store);
        file.discard_damage();
        file.keep(change)
    }

    /// Whether the host has been rebooted for this target. An entry from the present boot does not count, because that
    /// reboot never happened.
    pub fn has_had_reboot(&self, target: &Wants, boot_id: &str) -> Result<bool, StoreError> {
        if let Some(error) = self.reboots.unreadable() {
            return Err(error.clone());
        }
        Ok(self.reboots.value().spent.get(&digest(target)).is_some_and(|boot| boot != boot_id))
    }

    /// Notes durably that a job's target is having its one reboot.
    pub fn spend_reboot(&mut self, job: &JobRecord) -> Result<(), StoreError> {
        self.reboots.commit(|reboots| _ = reboots.spent.insert(digest(&job.target), job.boot_id.clone()))
    }

    /// Lets a target have a reboot again, along with any other that shared its reboot. If that cannot be stored the
    /// guard stays strict, which is the safe side.
    pub fn refund_reboot(&mut self, target: &Wants) {
        let _ = self.reboots.commit(|reboots| {
            let boot = reboots.spent.remove(&digest(target));
            reboots.spent.retain(|_, other| Some(&*other) != boot.as_ref());
        });
    }

    /// Replaces damaged files, and lets every target reboot again. Says whether `intent.json` was damaged.
    pub fn reset(&mut self) -> Result<bool, StoreError> {
        let was_damaged = self.state.discard_damage();
        self.history.discard_damage();
        self.reboots.discard_damage();
        self.reboots.commit(|reboots| reboots.spent.clear())?;
        self.replace_last_change(|_| ())?;
        Ok(was_damaged)
    }
}

fn set_running(state: &mut State, job: &JobRecord) {
    state.last_job = state.last_job.max(job.id);
    state.running = Some(job.clone());
}
