//! The calls: `acquire`, `release` and `extend`, and a caller that leaves.

use std::time::Duration;

use humantime::format_duration;

use super::event::{Action, Caller, Request, Situation};
use super::refusal;
use super::state::{Check, Queue, Release};
use crate::lease::view;
use crate::model::{Account, FOREVER, Fault, FaultKind, Lease, LeaseName, LeaseRequest, Remedy, Share, join};
use crate::plan::Pool;
use crate::store::{Device, Ending, LeaseRecord, Lifetime, Owner, Stop, Waiter};

/// How long a request whose lease could not be stored or made private waits before it gets another.
const SETBACK: Duration = Duration::from_secs(10);
/// How long `release --force` waits for the work to stop.
const FORCE_WAIT: Duration = Duration::from_secs(10);

impl Queue {
    /// Adds a request, or gives one that is sent again its old place. `by` is the owner, with the PID that asks.
    pub(super) fn acquire(&mut self, call: u64, by: Account, asked: LeaseRequest, at: &Situation) -> Result<(), Fault> {
        let LeaseRequest { demand, name, gpus, duration, wait, bind, job, .. } = asked;
        let (asker, owner) = (by.pid.and_then(|pid| at.identify(pid)), Owner { uid: by.uid, user: by.user });
        check_duration(duration, at.settings.limits(owner.uid, &owner.user).max_time)?;
        let unseen = "migd cannot see the caller's process, so it cannot tell when that ends; use `migctl acquire`";
        let lifetime = match asker {
            _ if job.is_some() => Lifetime::Boot,
            _ if !bind => Lifetime::UntilReleased,
            Some(process) => Lifetime::Process(process),
            None => return Err(Fault::new(FaultKind::InvalidArgs, unseen)),
        };
        name.as_ref().map_or(Ok(()), |name| self.check_name(name, &owner, at))?;
        let caller = Some(Caller { call, lifetime, duration, position: 0 });
        let until_usec = (wait != FOREVER).then(|| self.clock.after(wait));
        let is_old = |old: &&mut Request| {
            let Waiter { asker: old_asker, owner: old_owner, demand: old_demand, name: old_name, .. } = &old.waiter;
            old.caller.is_none()
                && old.waiter.job == job
                && (old_asker, old_owner.uid, old_demand, old_name) == (&asker, owner.uid, &demand, &name)
        };
        if let Some(old) = self.requests.iter_mut().find(is_old) {
            let waiter = Waiter { gpus, until_usec, ..old.waiter.clone() };
            *old = Request { keeps_since: old.keeps_since, ..Request::new(waiter, caller) };
            return Ok(());
        }
        self.look_again(name.as_ref(), at);
        let (since_usec, share) = (self.clock.now, Share::default());
        let waiter =
            Waiter { id: 0, asker, owner, demand, name, gpus, job, share, since_usec, until_usec, overtaken: 0 };
        self.requests.push(Request::new(waiter, caller));
        Ok(())
    }

    fn check_name(&self, name: &LeaseName, owner: &Owner, at: &Situation) -> Result<(), Fault> {
        let keepers = at.settings.keepers_of(name);
        let is_rival = |it: &&Request| it.waiter.name.as_ref() == Some(name) && it.waiter.owner.uid != owner.uid;
        let message = if at.probe.is_layout_name(&name.to_string()) {
            format!("the layout has an instance named {name}; choose another name, or use `migctl exec`")
        } else if !keepers.is_empty() && !keepers.contains(&owner.user.as_str()) {
            format!("the settings keep the name {name} for {}; choose another", join(keepers, " and "))
        } else if let Some(rival) = self.requests.iter().find(is_rival) {
            format!("a request of {} has the name {name}; choose another", rival.waiter.owner.user.escape_debug())
        } else {
            return Ok(());
        };
        Err(Fault::new(FaultKind::InUse, message))
    }

    /// The lease that has the name that a request asks for, unless it is that request's own.
    pub(super) fn namesake(&self, request: &Request) -> Option<&LeaseRecord> {
        let name = request.waiter.name.as_ref().filter(|_| !request.is_placed)?;
        self.ledger.leases.iter().find(|lease| lease.name.as_ref() == Some(name))
    }

    /// Answers the requests for a name that a lease has, once it is clear whether that lease stays.
    pub(super) fn answer_for_names(&mut self, at: &Situation) {
        if self.requests.iter().any(|request| !request.is_queued && self.namesake(request).is_some()) {
            self.notice_exits(at);
            self.begin_checks(at);
        }
        let answer = |(position, request): (usize, &Request)| {
            let lease = self.namesake(request).filter(|lease| !self.is_in_flux(lease, at))?;
            Some((position, request.call()?, self.held_again(lease, request)))
        };
        let answers: Vec<_> = self.requests.iter().enumerate().filter_map(answer).collect();
        for (position, call, answer) in answers.into_iter().rev() {
            self.requests.remove(position);
            self.answer(call, answer);
        }
    }

    /// Whether a lease is being made, brought back, verified or checked for holders.
    fn is_in_flux(&self, lease: &LeaseRecord, at: &Situation) -> bool {
        let mut lanes = lease.devices.iter().filter_map(|device| self.lanes.get(&device.address));
        !lease.is_granted
            || (!lease.has_all_devices() && lease.problem.is_none())
            || self.work.get(&lease.id).is_some_and(|work| work.check != Check::None)
            || lanes.any(|lane| lane.is_being_read() || (lane.is_stale && !lane.is_unreadable))
            || (self.lanes.is_empty() && self.is_surveying(at))
    }

    /// The answer to a request for a name that is in use. Its owner gets the same lease for the same devices.
    fn held_again(&self, held: &LeaseRecord, request: &Request) -> Result<Lease, Fault> {
        let (mut lease, Waiter { owner, demand, gpus, .. }) = (view::lease(held), &request.waiter);
        let refuse = |kind, cause: String| Err(Fault::new(kind, format!("{lease} {cause}")));
        let is_bound = request.caller.as_ref().is_some_and(|it| it.lifetime != Lifetime::UntilReleased);
        if held.owner.uid != owner.uid || is_bound || held.process().is_some() {
            return refuse(FaultKind::InUse, "has that name; choose another".to_owned());
        }
        // An overdue one would vanish under its caller.
        if let Some(problem) = &held.problem {
            return refuse(FaultKind::InUse, format!("has that name: {problem}"));
        }
        let is_as_asked = |(device, wanted): (&Device, _)| {
            self.lanes.get(&device.address).is_none_or(|lane| {
                let mig = lane.gpu.mig.clone().unwrap_or_default();
                Pool::new(&mig, Vec::new()).profile(wanted).as_ref() == Ok(&device.profile)
                    && refusal::is_named(gpus, &lane.gpu)
            })
        };
        if held.devices.len() != demand.devices().len() || !held.devices.iter().zip(demand.devices()).all(is_as_asked) {
            let gpus = join(held.devices.iter().map(|device| device.gpu), ",");
            let cause =
                format!("is {} on GPU {gpus}; ask for that, choose another name, or release it", lease.profiles());
            return refuse(FaultKind::InvalidArgs, cause);
        }
        if request.caller.as_ref().is_some_and(|caller| caller.duration.is_some()) {
            lease.warnings.push(format!("{lease} keeps its time; `migctl extend` sets another"));
        }
        Ok(lease)
    }

    /// Begins to end a lease, or removes a waiting request.
    pub(super) fn release(
        &mut self,
        call: u64,
        by: Account,
        word: &str,
        is_admin: bool,
        force: bool,
    ) -> Result<(), Fault> {
        let is_meant = |it: &Request| {
            it.waiter.id != 0
                && (word.parse() == Ok(it.waiter.id) || it.waiter.name.as_ref().is_some_and(|it| it.is(word)))
        };
        let found = self.find(&by, word, is_admin).map(|lease| lease.id);
        let id = match (found, self.requests.iter().position(is_meant)) {
            (Err(fault), Some(position)) if fault.kind == FaultKind::NoLease => {
                return self.remove_request(call, &by, position, is_admin);
            }
            (Err(fault), None) if fault.kind == FaultKind::NoLease => {
                return self.release_spare(call, word).ok_or(fault);
            }
            (found, _) => found?,
        };
        let until_usec = force.then(|| self.clock.after(FORCE_WAIT));
        let work = self.work.entry(id).or_default();
        work.check = Check::Due;
        work.releases.push(Release { call, user: by.user, pid: by.pid, until_usec });
        if force {
            work.signal.get_or_insert(false);
            let new = || Stop { is_forced: true, kill_usec: None, processes: Vec::new() };
            self.lease_mut(id).into_iter().for_each(|lease| lease.stop.get_or_insert_with(new).is_forced = true);
        }
        Ok(())
    }

    fn remove_request(&mut self, call: u64, by: &Account, position: usize, is_admin: bool) -> Result<(), Fault> {
        let Some(Waiter { id, owner, .. }) = self.requests.get(position).map(|it| it.waiter.clone()) else {
            return Ok(());
        };
        if owner.uid != by.uid && !is_admin {
            return Err(not_yours(format_args!("request {id} of {}", owner.user.escape_debug())));
        }
        let request = self.requests.remove(position);
        self.strike(id);
        request.call().into_iter().for_each(|own| self.answer(own, Err(refusal::removed(&by.user))));
        self.actions.push(Action::Released(call));
        Ok(())
    }

    /// A lease that has ended already is released again by one more try at destroying its instances.
    fn release_spare(&mut self, call: u64, word: &str) -> Option<()> {
        let mut id = None;
        for spare in self.ledger.spares.iter_mut().filter(|spare| word.parse() == Ok(spare.lease)) {
            self.refusals.remove(&spare.device.place());
            spare.problem = None;
            id = Some(spare.lease);
        }
        id.map(|id| self.released.push((call, id)))
    }

    /// Sets a lease's end to `duration` from now. An administrator is not bound by `max-time`.
    pub(super) fn extend(
        &mut self,
        by: &Account,
        word: &str,
        is_admin: bool,
        duration: Duration,
        at: &Situation,
    ) -> Result<Lease, Fault> {
        let lease = self.find(by, word, is_admin)?;
        let limit = at.settings.limits(lease.owner.uid, &lease.owner.user).max_time;
        check_duration(Some(duration), limit.filter(|_| !is_admin))?;
        // Work that has outlived the lease's own process may need more time too.
        let is_given_up = lease.ending.as_ref().is_some_and(|ending| !matches!(ending, Ending::Exited));
        if is_given_up || lease.stop.as_ref().is_some_and(|stop| stop.is_forced) {
            let message = format!("{} is ending, and cannot be extended; take a new lease", view::lease(lease));
            return Err(Fault::new(FaultKind::InUse, message));
        }
        let (id, expires_usec) = (lease.id, Some(self.clock.after(duration)));
        self.work.entry(id).and_modify(|work| (work.retry, work.signal) = Default::default());
        let lease = self.lease_mut(id).ok_or_else(|| no_lease(word))?;
        (lease.expires_usec, lease.stop) = (expires_usec, None);
        if lease.has_all_devices() {
            lease.problem = None;
        }
        Ok(view::lease(lease))
    }

    fn find(&self, by: &Account, word: &str, is_admin: bool) -> Result<&LeaseRecord, Fault> {
        let is_called = |it: &&LeaseRecord| word.parse() == Ok(it.id) || it.name.as_ref().is_some_and(|it| it.is(word));
        match self.ledger.leases.iter().filter(|lease| lease.is_granted).find(is_called) {
            Some(lease) if lease.job.is_some() && !is_admin => {
                let message = format!("{} ends with its job; use `scancel`", view::lease(lease));
                Err(Fault::new(FaultKind::AccessDenied, message))
            }
            Some(lease) if lease.owner.uid == by.uid || is_admin => Ok(lease),
            Some(lease) => Err(not_yours(view::lease(lease))),
            None => Err(no_lease(word)),
        }
    }

    /// Forgets a call whose caller has gone. A lease that it never heard of ends.
    pub(super) fn withdraw(&mut self, call: u64) {
        let request = self.requests.extract_if(.., |request| request.call() == Some(call)).next();
        request.into_iter().for_each(|request| _ = self.strike(request.waiter.id));
        if let Some((id, _)) = self.work.iter().find(|(_, work)| work.call == Some(call)) {
            self.end(*id, "its caller has left".to_owned());
        }
    }

    /// Undoes a grant that could not be delivered, and gives the request its place in the queue again.
    pub(super) fn take_back(&mut self, request: Request, fault: Fault) {
        let id = request.waiter.id;
        self.end(id, format!("it cannot be handed over: {fault}"));
        self.ledger.charges.retain(|charge| charge.lease != id || self.bookkeeping.is_charging);
        let position = self.requests.partition_point(|other| other.waiter.since_usec < request.waiter.since_usec);
        let setback = Some((fault, self.clock.after(SETBACK)));
        self.requests.insert(position, Request { is_placed: false, setback, ..request });
    }
}

fn check_duration(asked: Option<Duration>, limit: Option<Duration>) -> Result<(), Fault> {
    let message = match (asked, limit) {
        (Some(Duration::ZERO), _) => "a lease needs a time above zero, such as 2h".to_owned(),
        (Some(asked), Some(limit)) if asked > limit => {
            let (asked, limit) = (format_duration(asked), format_duration(limit));
            format!("{asked} is longer than leases.max-time; ask for {limit} or less")
        }
        _ => return Ok(()),
    };
    Err(Fault::new(FaultKind::InvalidArgs, message))
}

fn not_yours(what: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::AccessDenied, format!("{what} is not yours; ask its owner, or use sudo"))
}

fn no_lease(word: &str) -> Fault {
    Fault::new(FaultKind::NoLease, format!("there is no lease {word:?}")).advise(Remedy::ListLeases)
}
