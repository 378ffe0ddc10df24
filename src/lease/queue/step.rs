//! One step of the queue, and the queue's start from its files.

use super::event::{Action, Done, Event, Request, Scope, Situation, Wanted};
use super::refusal;
use super::state::{Check, Clock, Queue};
use crate::model::PciAddress;
use crate::store::{Ledger, Waiter};

/// A change of the wall clock below this many microseconds is only the time between reading two clocks.
const SMALLEST_CLOCK_STEP: u64 = 1_000_000;

impl Queue {
    /// Takes up the stored state, as another process or an earlier daemon has left it. The calls of this process that
    /// still wait are kept, and everything else that it knew is forgotten.
    pub fn load(&mut self, ledger: Ledger, waiters: Vec<Waiter>, at: &Situation) {
        let mut own = std::mem::take(&mut self.requests);
        own.retain(|request| request.caller.is_some());
        *self = Self { ledger, ..Self::default() };
        self.survey.foreign_job = at.foreign_job;
        self.clock.now = at.now_usec;
        for mut waiter in waiters {
            // A request leaves the file before its answer is sent, so its caller has not heard of this lease.
            self.lease_mut(waiter.id).into_iter().for_each(|lease| lease.is_granted = false);
            // The first format has no start time.
            let is_same = |now: &_| waiter.asker.is_some_and(|it| it.start_time == 0 || it == *now);
            waiter.asker = waiter.asker.and_then(|asker| at.identify(asker.pid)).filter(is_same);
            let caller = own.extract_if(.., |it| it.waiter.id == waiter.id).next().and_then(|it| it.caller);
            if waiter.asker.is_some() || caller.is_some() {
                self.requests.push(Request { keeps_since: self.ledger.placed, ..Request::new(waiter, caller) });
            }
        }
        for request in own {
            match request.call().filter(|_| request.is_queued) {
                Some(call) => self.answer(call, Err(refusal::removed("another command"))),
                None => self.requests.push(request),
            }
        }
        let unheard = self.ledger.leases.iter().filter(|lease| !lease.is_granted).map(|lease| lease.id);
        unheard.collect::<Vec<_>>().into_iter().for_each(|id| _ = self.strike(id));
        self.notice_exits(at);
    }

    /// Takes in these events, and returns what has to be done now. The state must be stored before any of that is done.
    pub fn step(&mut self, events: impl IntoIterator<Item = Event>, at: &Situation) -> Vec<Action> {
        self.clock = Clock { now: at.now_usec, ..Clock::default() };
        self.follow_clock(at.booted_usec);
        events.into_iter().for_each(|event| self.take(event, at));
        self.conclude_checks(at);
        self.tend_unmade_leases(at);
        if at.scope == Scope::All {
            self.answer_for_names(at);
            let needs = self.serve(at);
            if self.requests.iter().any(|request| !request.is_placed && !request.is_queued) {
                // A script's next request can arrive before the news that its last command has exited.
                self.notice_exits(at);
            }
            self.stop_work(&needs.stops, at);
            self.restart_monitors(needs.monitors, at);
        }
        self.begin_checks(at);
        self.start_gpu_tasks(at);
        self.answer_releases(at);
        if at.scope == Scope::All {
            self.dismiss(at);
            self.show_positions();
        }
        self.keep_books(at);
        std::mem::take(&mut self.actions)
    }

    /// Whether a task is under way that someone who settles `scope` has to wait for.
    pub fn is_busy_with(&self, scope: Scope) -> bool {
        let is_busy = |address: &PciAddress| self.lanes.get(address).is_some_and(|lane| lane.task.is_some());
        match scope {
            Scope::Nothing => false,
            Scope::Ending => {
                self.work.values().any(|work| work.check != Check::None)
                    || self.ledger.spares.iter().any(|it| it.problem.is_none() && is_busy(&it.device.address))
            }
            Scope::Restoring => {
                let missing = self.ledger.leases.iter().filter(|it| it.is_granted && !it.has_all_devices());
                missing.flat_map(|lease| &lease.devices).any(|device| is_busy(&device.address))
                    || self.lanes.values().any(|lane| lane.is_being_read())
            }
            Scope::All => self.is_using_driver() || self.is_searching || self.bookkeeping.is_charging,
        }
    }

    fn take(&mut self, event: Event, at: &Situation) {
        match event {
            Event::Asked(call, by, wanted) => {
                self.end_orphans(|owner| owner.uid == by.uid && owner.is_renamed_to(&by.user));
                let taken = match wanted {
                    Wanted::Acquire(request) => self.acquire(call, by, request, at),
                    Wanted::Release { lease, is_admin, force } => self.release(call, by, &lease, is_admin, force),
                    Wanted::Extend { lease, is_admin, duration } => {
                        self.extend(&by, &lease, is_admin, duration, at).map(|lease| self.answer(call, Ok(lease)))
                    }
                };
                taken.unwrap_or_else(|fault| self.answer(call, Err(fault)));
            }
            Event::Left(call) => self.withdraw(call),
            Event::Undelivered(request, fault) => self.take_back(*request, fault),
            Event::Exited => self.notice_exits(at),
            Event::Stopping => self.charge_running(),
            Event::Seen(sighting) => self.see(sighting, at),
            Event::Done(Done::ReadAll(read)) => self.finish_survey(read, at),
            Event::Done(Done::OnGpu(address, outcome, read)) => self.finish_gpu_task(address, outcome, read, at),
            Event::Done(Done::Holders(found)) => self.finish_search(found),
            Event::Done(Done::Signalled(id, processes)) => self.note_signalled(id, processes),
            Event::Done(Done::MonitorsStopped(outcome)) => self.note_monitors_stopped(outcome),
            Event::Done(Done::MonitorsStarted) => {
                self.monitors.is_changing = false;
                self.ledger.stopped_units.clear();
            }
            Event::Done(Done::ServiceRestarted) => {}
            Event::Done(Done::Charged(written)) => self.note_charged(written),
            Event::Done(Done::Orphans(orphans)) => self.end_orphans(|owner| orphans.contains(owner)),
        }
    }

    /// Moves every time by as much as the wall clock has stepped, so that no wait or lease gets longer or shorter.
    fn follow_clock(&mut self, booted_usec: u64) {
        let before = *self.ledger.booted_usec.get_or_insert(booted_usec);
        if before.abs_diff(booted_usec) < SMALLEST_CLOCK_STEP {
            return;
        }
        self.ledger.booted_usec = Some(booted_usec);
        let mut times: Vec<&mut u64> = vec![&mut self.monitors.not_before_usec];
        times.extend(self.detached_until.iter_mut().chain(&mut self.bookkeeping.write_usec));
        for lease in &mut self.ledger.leases {
            times.extend([&mut lease.since_usec].into_iter().chain(&mut lease.expires_usec));
            times.extend(lease.stop.iter_mut().flat_map(|stop| &mut stop.kill_usec).chain(&mut lease.charged_usec));
        }
        for Request { waiter, setback, .. } in &mut self.requests {
            times.extend([&mut waiter.since_usec].into_iter().chain(&mut waiter.until_usec));
            times.extend(setback.iter_mut().map(|(_, time)| time));
        }
        for work in self.work.values_mut() {
            times.extend(work.releases.iter_mut().flat_map(|it| &mut it.until_usec));
            times.extend([&mut work.retry.at_usec, &mut work.dying_until]);
        }
        times.extend(self.refusals.values_mut().map(|refused| &mut refused.retry.at_usec));
        times.extend(self.survey.trouble.iter_mut().map(|trouble| &mut trouble.retry.at_usec));
        for lane in self.lanes.values_mut() {
            let troubles = lane.trouble.iter_mut().chain(&mut lane.mode_trouble);
            times.extend(troubles.map(|trouble| &mut trouble.retry.at_usec).chain([&mut lane.busy_since]));
        }
        for time in times.into_iter().filter(|time| **time != 0 && **time != u64::MAX) {
            *time = time.saturating_add(booted_usec).saturating_sub(before);
        }
    }
}
