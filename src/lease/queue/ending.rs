//! The end of a lease: finding out what holds it, stopping its work where that is asked for, and striking it off.

use std::collections::BTreeSet;
use std::time::Duration;

use humantime::format_duration;

use super::event::{Action, Request, Scope, Situation, Task};
use super::state::{Check, Queue, Release, Retry, Work};
use crate::lease::view;
use crate::model::{DeviceProfile, Fault, FaultKind, Lease, ProcessId};
use crate::store::{Ending, LeaseRecord, Owner, Spare, Stage, Stop};

/// How long work may take to exit after SIGKILL. A lease that is still held then is no longer counted on to end.
const DYING: Duration = Duration::from_secs(60);

impl Queue {
    /// Looks at each watched process, and makes due whatever waits for one that has exited.
    pub(super) fn notice_exits(&mut self, at: &Situation) {
        for lease in self.ledger.leases.iter_mut().filter(|lease| lease.ending.is_none()) {
            if lease.process().is_some_and(|process| !at.is_running(process)) {
                lease.ending = Some(Ending::Exited);
                self.work.entry(lease.id).or_default().retry = Retry::default();
            }
        }
        let of_spares = self.refusals.values_mut().map(|refused| &mut refused.retry);
        for retry in self.work.values_mut().map(|work| &mut work.retry).chain(of_spares) {
            if retry.awaited.is_some_and(|process| !at.is_running(process)) {
                *retry = Retry::default();
            }
        }
        let has_gone = |it: &Request| it.caller.is_none() && !it.waiter.asker.is_some_and(|it| at.is_running(it));
        // Only the first is watched, so there is no need to look further than the first that runs.
        let first_detached = |queue: &Self| queue.requests.iter().position(|request| request.caller.is_none());
        while let Some(position) = first_detached(self).filter(|it| self.requests.get(*it).is_some_and(has_gone)) {
            self.requests.remove(position);
        }
    }

    /// Has the leases of these owners end, because their uids now belong to other accounts.
    pub(super) fn end_orphans(&mut self, is_orphan: impl Fn(&Owner) -> bool) {
        for lease in self.ledger.leases.iter_mut().filter(|lease| lease.is_granted && is_orphan(&lease.owner)) {
            lease.ending.get_or_insert(Ending::Orphaned);
        }
    }

    /// Why a lease is to end once nothing holds it, if it is.
    fn reason_to_end(&self, lease: &LeaseRecord) -> Option<String> {
        match &lease.ending {
            Some(Ending::Exited) => Some("its process has exited".to_owned()),
            Some(Ending::Released(user)) => Some(format!("{user} has released it")),
            Some(Ending::Orphaned) => Some("its owner's uid has gone to another account".to_owned()),
            None => lease.expires_usec.filter(|end| self.clock.has_reached(*end)).map(|_| "its time is up".to_owned()),
        }
    }

    /// Starts one search for the holders of all the leases that are due for a look.
    pub(super) fn begin_checks(&mut self, at: &Situation) {
        if at.scope == Scope::Nothing {
            return;
        }
        let is_over = |lease: &&LeaseRecord| lease.is_granted && self.reason_to_end(lease).is_some();
        for id in self.ledger.leases.iter().filter(is_over).map(|lease| lease.id).collect::<Vec<_>>() {
            let work = self.work.entry(id).or_default();
            if work.check == Check::None && (work.signal.is_some() || self.clock.has_reached(work.retry.at_usec)) {
                work.check = Check::Due;
            }
        }
        if self.is_searching || (self.lanes.is_empty() && self.is_surveying(at)) {
            return;
        }
        let mut leases = Vec::new();
        for (id, work) in self.work.iter_mut().filter(|(_, work)| work.check == Check::Due) {
            work.check = Check::Searching;
            leases.extend(self.ledger.lease(*id).map(|lease| (*id, view::grant(lease))));
        }
        if !leases.is_empty() {
            let releasing = self.work.values().flat_map(|work| &work.releases).filter_map(|release| release.pid);
            let waiting = self.requests.iter().filter(|request| request.is_queued).filter_map(|it| it.waiter.asker);
            let ignored = releasing.chain(waiting.map(|asker| asker.pid)).collect();
            self.is_searching = true;
            self.start(Task::FindHolders { leases, ignored });
        }
    }

    /// Goes on from the search to a read of each lease's GPUs, which shows the processes on its devices.
    pub(super) fn finish_search(&mut self, found: Result<Vec<(u64, Vec<u32>)>, Fault>) {
        self.is_searching = false;
        for id in self.lease_ids() {
            let Some(work) = self.work.get_mut(&id).filter(|work| work.check == Check::Searching) else { continue };
            let Some(lease) = self.ledger.lease(id) else { continue };
            let fault = match &found {
                Ok(found) => {
                    let mut reads = Vec::new();
                    for device in lease.devices.iter().filter(|device| device.stage == Stage::Made) {
                        let Some(lane) = self.lanes.get_mut(&device.address) else { continue };
                        lane.is_stale = true;
                        reads.push((device.address, lane.tasks_done + u64::from(lane.task.is_some())));
                    }
                    let pids = found.iter().filter(|(of, _)| *of == id).flat_map(|(_, pids)| pids.clone());
                    work.check = Check::Reading(pids.collect(), reads);
                    continue;
                }
                Err(fault) => fault,
            };
            (work.check, work.retry) = (Check::None, self.clock.retry(Some(&work.retry), None));
            let releases = std::mem::take(&mut work.releases);
            if let Some(reason) = self.reason_to_end(lease) {
                self.note_problem(id, format!("{reason}, but {fault}"));
            }
            releases.into_iter().for_each(|release| self.answer(release.call, Err(fault.clone())));
        }
    }

    /// Decides for each lease whose GPUs have been read since its search. A GPU that cannot be read keeps no lease.
    pub(super) fn conclude_checks(&mut self, at: &Situation) {
        let is_read = |(address, before): &(_, u64)| {
            self.lanes.get(address).is_none_or(|lane| lane.is_unreadable || lane.tasks_done > *before)
        };
        let concluded = |(id, work): (&u64, &Work)| match &work.check {
            Check::Reading(found, reads) if reads.iter().all(is_read) => Some((*id, found.clone())),
            _ => None,
        };
        for (id, found) in self.work.iter().filter_map(concluded).collect::<Vec<_>>() {
            self.conclude(id, found, at);
        }
    }

    fn conclude(&mut self, id: u64, found: Vec<u32>, at: &Situation) -> Option<()> {
        let lease = self.ledger.lease(id)?.clone();
        let on_device = self.processes_on(&lease);
        let work = self.work.get_mut(&id)?;
        work.check = Check::None;
        let (signal, releases) = (work.signal.take(), std::mem::take(&mut work.releases));
        let callers: Vec<u32> = releases.iter().filter_map(|release| release.pid).collect();
        let own = lease.process().filter(|own| !callers.contains(&own.pid) && at.is_running(*own));
        let mut holders: Vec<u32> = own.map_or(found, |own| vec![own.pid]);
        holders.extend(on_device.iter().filter(|pid| !holders.contains(pid)).collect::<Vec<_>>());
        let shown = view::lease(&lease);
        // A plain release changes nothing while a process is on the device, unless nobody would repeat it.
        let is_final = on_device.is_empty() || lease.job.is_some();
        if let Some(release) = releases.iter().find(|release| is_final || release.until_usec.is_some()) {
            self.lease_mut(id)?.ending.get_or_insert(Ending::Released(release.user.clone()));
        }
        let reason = self.reason_to_end(self.ledger.lease(id)?);
        if let Some(reason) = reason.clone().filter(|_| holders.is_empty()) {
            self.released.extend(releases.iter().map(|release| (release.call, id)));
            self.end(id, releases.first().map_or(reason, |release| format!("released by {}", release.user)));
            return Some(());
        }
        let (forced, plain): (Vec<Release>, _) = releases.into_iter().partition(|it| it.until_usec.is_some());
        let message = match is_final {
            true => format!(
                "{shown} is held by {}; it ends once that has exited, or stop its work with --force",
                at.probe.describe(&holders)
            ),
            false => format!(
                "{shown} is in use by {}; let that end and release it again, or stop it with --force",
                at.probe.describe(&on_device)
            ),
        };
        plain.iter().for_each(|it| self.answer(it.call, Err(Fault::new(FaultKind::InUse, message.clone()))));
        self.note_problem(id, format!("{}, and it ends once {} has left it", reason?, at.probe.describe(&holders)));
        let work = self.work.get_mut(&id)?;
        work.releases = forced;
        // It cannot end before every holder has, so watching one is enough. Only its own process holds it until it exits.
        work.retry = self.clock.retry(Some(&work.retry), Self::first_running(at, &holders));
        if own.is_some() {
            work.retry.at_usec = u64::MAX;
        }
        signal.and_then(|is_kill| self.signal(id, is_kill, on_device, callers, at))
    }

    /// Whether a lease is known to be held, and only by processes that get no signal, such as a tmux server.
    pub(super) fn is_beyond_signals(&self, lease: &LeaseRecord, at: &Situation) -> bool {
        let is_running = lease.process().is_some_and(|process| at.is_running(process));
        lease.problem.is_some() && !is_running && self.processes_on(lease).is_empty()
    }

    fn processes_on(&self, lease: &LeaseRecord) -> Vec<u32> {
        let mut pids = BTreeSet::new();
        for device in lease.devices.iter().filter(|device| device.stage == Stage::Made) {
            let Some(lane) = self.lanes.get(&device.address).filter(|lane| !lane.is_unreadable) else { continue };
            let of_whole = lane.gpu.users.iter().filter(|_| device.profile == DeviceProfile::Whole);
            let of_instance = device.instance_on(&lane.gpu).into_iter().flat_map(|instance| instance.users());
            pids.extend(of_whole.chain(of_instance).map(|process| process.pid));
        }
        pids.into_iter().collect()
    }

    /// Has the work of these overdue leases stopped, given by their serials, and follows up on earlier signals.
    pub(super) fn stop_work(&mut self, needed: &BTreeSet<u64>, at: &Situation) {
        for lease in self.ledger.leases.iter_mut().filter(|lease| lease.is_granted) {
            let is_past_time = lease.expires_usec.is_some_and(|end| end <= at.now_usec);
            let is_wanted =
                (is_past_time && needed.contains(&lease.serial)) || lease.stop.as_ref().is_some_and(|it| it.is_forced);
            let work = self.work.entry(lease.id).or_default();
            match &lease.stop {
                None if is_wanted => work.signal = Some(false),
                None => work.signal = None,
                Some(Stop { kill_usec: Some(time), .. }) if self.clock.has_reached(*time) => {
                    work.signal = is_wanted.then_some(true);
                    lease.stop.take_if(|_| !is_wanted);
                }
                Some(Stop { kill_usec: None, .. }) if work.signal.is_none() => {
                    lease.stop.take_if(|_| self.clock.has_reached(work.dying_until));
                }
                Some(_) => {}
            }
        }
    }

    fn signal(&mut self, id: u64, is_kill: bool, on_device: Vec<u32>, ignored: Vec<u32>, at: &Situation) -> Option<()> {
        let kill_usec = (!is_kill).then(|| self.clock.after(at.settings.grace));
        self.work.get_mut(&id)?.dying_until = self.clock.after(DYING);
        let lease = self.lease_mut(id)?;
        let own = lease.process();
        let stop = lease.stop.get_or_insert(Stop { is_forced: false, kill_usec, processes: Vec::new() });
        stop.kill_usec = stop.kill_usec.filter(|_| !is_kill).or(kill_usec);
        let families = own.into_iter().chain(stop.processes.iter().copied()).collect();
        let cause = if stop.is_forced {
            "it was released with --force"
        } else {
            "it is overdue, and a request waits for its room"
        };
        let note = match is_kill {
            true => format!("{cause}; its work gets SIGKILL"),
            false => format!("{cause}; its work gets SIGTERM, and SIGKILL in {}", format_duration(at.settings.grace)),
        };
        let shown = view::lease(lease);
        self.actions.push(Action::Troubled(shown, note));
        self.start(Task::Signal { lease: id, is_kill, families, on_device, ignored });
        Some(())
    }

    pub(super) fn note_signalled(&mut self, id: u64, processes: Vec<ProcessId>) {
        self.lease_mut(id)
            .and_then(|lease| lease.stop.as_mut())
            .into_iter()
            .for_each(|it| it.processes.clone_from(&processes));
    }

    /// Answers the releases whose instances have had their first try, and the forced ones whose work is slow to stop.
    pub(super) fn answer_releases(&mut self, at: &Situation) {
        let is_untried = |spare: &Spare, id: u64| {
            let lane = self.lanes.get(&spare.device.address).filter(|_| spare.lease == id && spare.problem.is_none());
            lane.is_some_and(|lane| !lane.is_unreadable && (lane.task.is_some() || at.scope != Scope::All))
        };
        let (waiting, done): (Vec<_>, Vec<_>) = std::mem::take(&mut self.released)
            .into_iter()
            .partition(|(_, id)| self.ledger.spares.iter().any(|spare| is_untried(spare, *id)));
        self.released = waiting;
        done.into_iter().for_each(|(call, _)| self.actions.push(Action::Released(call)));
        for lease in &self.ledger.leases {
            let Some(work) = self.work.get_mut(&lease.id).filter(|work| work.check == Check::None) else { continue };
            for release in
                work.releases.extract_if(.., |it| it.until_usec.is_some_and(|until| self.clock.has_reached(until)))
            {
                let message = format!(
                    "{} has not ended yet: {}; what ignores SIGTERM gets SIGKILL after {}, and what only has the lease's \
                     variables gets no signal, so end that with `kill`",
                    view::lease(lease),
                    lease.problem.as_deref().unwrap_or("it is held"),
                    format_duration(at.settings.grace),
                );
                self.actions.push(Action::Answer(release.call, Err(Fault::new(FaultKind::InUse, message))));
            }
        }
    }

    /// Ends a lease now, whatever holds it.
    pub(super) fn end(&mut self, id: u64, why: String) {
        self.charge(id, false);
        let shown = self.strike(id);
        self.actions.extend(shown.map(|lease| Action::Ended(lease, why)));
    }

    /// Takes a lease off the ledger. Its instances become spares, which are then destroyed.
    pub(super) fn strike(&mut self, id: u64) -> Option<Lease> {
        let lease = self.ledger.leases.extract_if(.., |lease| lease.id == id).next()?;
        let shown = view::lease(&lease);
        let releases = self.work.remove(&id).into_iter().flat_map(|work| work.releases);
        self.released.extend(releases.map(|release| (release.call, id)));
        let LeaseRecord { devices, owner, since_usec, .. } = lease;
        let instances =
            devices.into_iter().filter(|it| it.stage != Stage::Absent && it.profile != DeviceProfile::Whole);
        let spare = |device| Spare {
            device,
            lease: id,
            owner: owner.clone(),
            since_usec,
            problem: None,
            is_out_of_reach: false,
        };
        self.ledger.spares.extend(instances.map(spare));
        Some(shown)
    }
}
