//! The owner of the queue. It takes each step, stores the result, and only then answers calls and starts tasks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::inbox::{Inbox, Receipt};
use super::queue::{Action, Claims, Done, Event, GpuTask, Outcome, Queue, Scope, Situation, Task, Wanted};
use super::records::{Records, Saved};
use super::site::Site;
use super::tasks::{self, OpenSession};
use super::{files, journal};
use crate::backoff::Backoff;
use crate::model::{Account, Fault, Gpu, ProcessId};
use crate::store::{Choice, Lock, LockKind};

/// The pause between tries at a lock that a job or a command holds for a moment. Nothing announces that it is free.
const LOCK_POLL: Duration = Duration::from_millis(20);
/// The pause after a step whose result could not be stored or enforced.
const FAILURE_PAUSE: Duration = Duration::from_secs(10);
/// How long a daemon that stops lets its tasks finish.
const LAST_TASKS: Duration = Duration::from_secs(5);

/// The queue, and the means to act on what it decides.
#[derive(Default)]
pub struct Keeper {
    inbox: Arc<Inbox>,
    state: Mutex<State>,
    /// Whether it keeps the ledger between steps, as the daemon does. A command gives it up whenever it is idle.
    is_resident: AtomicBool,
}

#[derive(Default)]
struct State {
    queue: Queue,
    /// `None` while this process does not own the ledger.
    records: Option<Records>,
}

/// What the engine knows and the leases do not.
pub struct Jobs<'a> {
    /// Whether a job of this process waits for the lease lock.
    pub is_waiting: bool,
    /// Reads the claims, and the id of the last job if another process ran it.
    pub read: &'a dyn Fn() -> (Claims, Option<u64>),
    /// Is called when clients would see a change, before any of them is answered.
    pub on_change: &'a dyn Fn(),
}

/// What calls for the next step, apart from an event.
#[derive(Debug, Default)]
pub struct Outlook {
    /// The end of this time.
    pub pause: Option<Duration>,
    /// The exit of any of these.
    pub processes: Vec<ProcessId>,
    /// Whether there is a pool, a lease or a call, so that a change to the files that a step reads calls for one.
    pub has_leases: bool,
}

/// Work that may block, to be run on any thread.
pub struct Work(Box<dyn FnOnce() + Send>);

impl Work {
    pub fn run(self) {
        (self.0)();
    }
}

impl Keeper {
    /// Makes this process the owner of the ledger from its next step on.
    pub fn reside(&self) {
        self.is_resident.store(true, Ordering::SeqCst);
    }

    pub fn is_resident(&self) -> bool {
        self.is_resident.load(Ordering::SeqCst)
    }

    pub fn ask(&self, by: Account, wanted: Wanted) -> Receipt {
        self.inbox.ask(by, wanted)
    }

    pub fn post(&self, event: Event) {
        self.inbox.post(event);
    }

    /// Returns once a step is called for.
    pub async fn arrival(&self) {
        self.inbox.arrival.notified().await;
    }

    /// The last read of each GPU that can be read.
    pub fn gpus(&self) -> Vec<Arc<Gpu>> {
        self.state().queue.gpus()
    }

    /// Takes one step with the events that have arrived. Every piece of the work that it returns has to be run.
    pub fn advance(&self, site: &Site, scope: Scope, jobs: &Jobs<'_>) -> (Vec<Work>, Outlook) {
        let mut state = self.state();
        let State { queue, records } = &mut *state;
        // The lock comes first, so that a job has either stored its claim or has yet to read the GPUs.
        let lock = if jobs.is_waiting { Ok(None) } else { site.store.try_lock(LockKind::LeasesShared) };
        let is_locked_out = matches!(lock, Ok(None));
        let choice: Result<Choice, Fault> = site.store.choice().map(Option::unwrap_or_default).map_err(Fault::from);
        let (no_choice, (claims, foreign_job), now_usec) = (Choice::default(), (jobs.read)(), site.host.now_usec());
        let at = Situation {
            now_usec,
            booted_usec: now_usec.saturating_sub(site.host.uptime_usec()),
            settings: &site.settings.leases,
            choice: choice.as_ref().unwrap_or(&no_choice),
            choice_fault: choice.as_ref().err(),
            claims: &claims,
            foreign_job,
            scope: if is_locked_out { Scope::Nothing } else { scope },
            is_leaving: !self.is_resident(),
            probe: site,
        };
        let own = match records {
            Some(own) => own,
            None => match self.open(site, queue, &at) {
                Ok(opened) => records.insert(opened),
                Err(pause) => return (Vec::new(), Outlook { pause, ..Outlook::default() }),
            },
        };
        let (mut events, mut sessions) = self.inbox.take();
        if events.iter().any(|event| matches!(event, Event::Seen(_))) {
            own.look_for_damage(site);
        }
        let (lock, mut work) = (lock.ok().flatten().map(Arc::new), Vec::new());
        let is_sound = loop {
            let actions = queue.step(std::mem::take(&mut events), &at);
            let saved = own.save(site, queue, &at);
            if saved.has_changed {
                (jobs.on_change)();
            }
            for action in actions {
                match self.carry_out(site, action, &saved) {
                    Ok(task) => work.extend(task.map(|task| self.start(site, task, &mut sessions, &lock))),
                    Err(event) => events.push(*event),
                }
            }
            if events.is_empty() {
                break saved.is_sound();
            }
        };
        // Closing a session takes time, which no caller has to wait for.
        work.extend(sessions.into_iter().map(|session| Work(Box::new(move || drop(session)))));
        let due = queue.next_step_usec().map(|time| Duration::from_micros(time.saturating_sub(now_usec)));
        let pauses = [due, is_locked_out.then_some(LOCK_POLL), (!is_sound).then_some(FAILURE_PAUSE)];
        let has_leases = at.choice.has_any_pool() || !queue.ledger().is_empty() || self.inbox.has_calls();
        let outlook = Outlook { pause: pauses.into_iter().flatten().min(), processes: queue.watched(), has_leases };
        (work, outlook)
    }

    /// Takes steps and runs their work on this thread, until nothing of `scope` is under way or `limit` has passed.
    pub fn settle(&self, site: &Site, scope: Scope, jobs: &Jobs<'_>, limit: Duration) -> Outlook {
        let mut pauses = Backoff::between(Duration::from_millis(1), LOCK_POLL).within(limit);
        if scope == Scope::Restoring {
            self.state().records.iter_mut().for_each(Records::forget_files);
        }
        loop {
            let (work, outlook) = self.advance(site, scope, jobs);
            if !work.is_empty() {
                work.into_iter().for_each(Work::run);
                continue;
            }
            let is_busy = !self.inbox.is_quiet() && self.state().queue.is_busy_with(scope);
            match pauses.next_pause().filter(|_| is_busy) {
                Some(pause) => std::thread::sleep(pause),
                None => {
                    self.state().records.take_if(|_| !self.is_resident() && self.inbox.is_quiet());
                    // This step may have taken events that the daemon's own has yet to act on.
                    self.inbox.arrival.notify_one();
                    return outlook;
                }
            }
        }
    }

    /// Gives up the ledger as the daemon stops, with all use charged. No call is answered any more, because its answer
    /// might never be sent. The waiting requests stay in their file for the next daemon.
    pub fn leave(&self, site: &Site, jobs: &Jobs<'_>) {
        let mut pauses = Backoff::new(LAST_TASKS);
        while let Some(pause) = pauses.next_pause().filter(|_| self.inbox.has_running_tasks()) {
            std::thread::sleep(pause);
        }
        self.is_resident.store(false, Ordering::SeqCst);
        let (events, _) = self.inbox.take();
        events.into_iter().filter(|it| matches!(it, Event::Done(Done::Charged(_)))).for_each(|it| self.post(it));
        if self.state().records.is_some() {
            self.post(Event::Stopping);
            self.settle(site, Scope::Nothing, jobs, Duration::ZERO);
        }
    }

    /// Takes over the ledger. The error is when to try again: there may be nothing to own, or another may own it.
    fn open(&self, site: &Site, queue: &mut Queue, at: &Situation) -> Result<Records, Option<Duration>> {
        let is_needed = at.choice.has_any_pool() || self.inbox.has_calls();
        match Records::open(site, queue, at, is_needed) {
            Ok(Some(records)) => Ok(records),
            Ok(None) if is_needed => Err(Some(LOCK_POLL)),
            outcome => {
                drop(self.inbox.take());
                outcome.err().iter().for_each(|fault| self.inbox.refuse_all(fault));
                *queue = Queue::default();
                Err(None)
            }
        }
    }

    /// Does what an action says, or returns its task. If it needs what could not be saved, the error tells the queue so.
    fn carry_out(&self, site: &Site, action: Action, saved: &Saved) -> Result<Option<Task>, Box<Event>> {
        match action {
            Action::Grant(request, lease) => match saved.obstacle_to_grant(&lease) {
                Some(fault) => return Err(Event::Undelivered(request, fault.clone()).into()),
                None => request.call().into_iter().for_each(|call| {
                    self.inbox.answer(call, Ok(Some(files::with_warning(site, lease.clone()))));
                }),
            },
            Action::Answer(call, answer) => {
                let stored = |lease| saved.check_stored().map(|()| Some(files::with_warning(site, lease)));
                self.inbox.answer(call, answer.and_then(stored));
            }
            Action::Released(call) => self.inbox.answer(call, saved.check_stored().map(|()| None)),
            Action::Queued(call, position) => self.inbox.show_position(call, position),
            Action::Start(task) => {
                let refused = match (&task, saved.obstacle_to_change().cloned()) {
                    (Task::OnGpu(address, GpuTask::Make { .. }), Some(fault)) => {
                        Done::OnGpu(*address, Outcome::NotStarted(fault), None)
                    }
                    (Task::StopMonitors(_), Some(fault)) => Done::MonitorsStopped(Err(fault)),
                    _ => return Ok(Some(task)),
                };
                return Err(Event::Done(refused).into());
            }
            Action::Began(lease, how) => journal::began(&lease, how),
            Action::Ended(lease, why) => journal::ended(&lease, &why),
            Action::Troubled(lease, problem) => journal::troubled(&lease, &problem),
        }
        Ok(None)
    }

    /// The work of a task. One that calls the driver gets a session that another has left open, if there is one.
    fn start(&self, site: &Site, task: Task, idle: &mut Vec<OpenSession>, lock: &Option<Arc<Lock>>) -> Work {
        let uses_driver = matches!(task, Task::ReadAll | Task::OnGpu(..));
        let mut session =
            idle.pop_if(|_| uses_driver).unwrap_or_else(|| OpenSession::new(lock.clone().filter(|_| uses_driver)));
        let (site, inbox) = (site.clone(), self.inbox.clone());
        inbox.note_started();
        Work(Box::new(move || {
            let done = tasks::run(&site, &mut session, task);
            inbox.finish(Event::Done(done), session.if_open());
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
