//! Making the devices of leases: of new ones, and of those that a reboot or a driver reload has taken.

use super::event::{Action, GpuTask, Outcome, Scope, Situation, Task};
use super::pools::{PoolGpu, mig_of};
use super::refusal;
use super::state::Queue;
use crate::lease::view;
use crate::model::{DeviceProfile, Gpu, Remedy};
use crate::plan;
use crate::store::{Device, LeaseRecord, Stage};

impl Queue {
    /// Enters the lease of a request in the ledger. A spare in a device's place becomes that device.
    pub(super) fn place(&mut self, position: usize, mut devices: Vec<Device>, at: &Situation) {
        self.give_id(position);
        for device in &mut devices {
            if self.strike_spares(|spare| spare.device.place() == device.place()) {
                device.stage = Stage::Partial;
            }
        }
        let Some(request) = self.requests.get_mut(position) else { return };
        request.is_placed = true;
        let (waiter, Some(caller)) = (&request.waiter, &request.caller) else { return };
        let limit = waiter.account().and_then(|uid| at.settings.limits(uid, &waiter.owner.user).max_time);
        let duration = caller.duration.or(limit);
        self.ledger.placed += 1;
        self.ledger.leases.push(LeaseRecord {
            name: waiter.name.clone(),
            job: waiter.job,
            expires_usec: duration.map(|duration| self.clock.after(duration)),
            serial: self.ledger.placed,
            is_granted: false,
            ..LeaseRecord::new(waiter.id, waiter.owner.clone(), caller.lifetime, self.clock.now, devices)
        });
    }

    /// The task that makes the next lease's missing devices on a GPU. It marks them as begun.
    pub(super) fn next_make(&mut self, gpu: &Gpu, at: &Situation) -> Option<GpuTask> {
        let is_missing = |device: &Device| device.address == gpu.address && device.stage != Stage::Made;
        let pool = PoolGpu::of(gpu, at.choice, &self.ledger).filter(|_| self.leased_on(gpu.address).any(is_missing))?;
        let is_stale = self.lanes.get(&gpu.address)?.is_stale;
        let is_due = |lease: &&LeaseRecord| {
            let may_start = match at.scope {
                Scope::All => !at.claims.closes(gpu, at.choice),
                Scope::Restoring => {
                    lease.is_granted && at.claims.maintenance.as_ref().is_none_or(|it| !it.covers(gpu.address))
                }
                _ => false,
            };
            let can_make = |device: &Device| {
                self.obstacle(device, at).is_none() && self.trouble_of(&pool, &device.profile).is_none()
            };
            let mut missing = lease.devices.iter().filter(|device| is_missing(device)).peekable();
            may_start
                && lease.ending.is_none()
                && !(is_stale && lease.is_granted)
                && missing.peek().is_some()
                && missing.all(can_make)
        };
        let id = self.ledger.leases.iter().find(is_due)?.id;
        let lease = self.lease_mut(id)?;
        let (is_new, mut devices) = (!lease.is_granted, Vec::new());
        for device in lease.devices.iter_mut().filter(|device| is_missing(device)) {
            devices.push(device.clone());
            device.stage = Stage::Partial;
        }
        if pool.gives_instances && devices.iter().any(|device| device.profile == DeviceProfile::Whole) {
            self.ledger.mig_off.insert(gpu.address);
        }
        Some(GpuTask::Make { devices, may_change_mode: self.ledger.mig_off.contains(&gpu.address), is_new })
    }

    /// Records the stage of each device that a task was to make. `asked` has their stages from before it.
    pub(super) fn note_made(&mut self, asked: &[Device], outcome: &Outcome, read: Option<&Gpu>) {
        for before in asked {
            let Some(device) = self.ledger.devices_mut().find(|device| device.place() == before.place()) else {
                continue;
            };
            match (outcome, read.and_then(|gpu| device.identity_on(gpu))) {
                (Outcome::NotStarted(_) | Outcome::Outdated | Outcome::ModeRefused(_), _) => {
                    device.stage = before.stage
                }
                (Outcome::Succeeded, Some(identity)) => (device.stage, device.identity) = (Stage::Made, Some(identity)),
                _ => {}
            }
        }
    }

    /// Hands over the leases whose devices are all made, and deals with those whose devices cannot be.
    pub(super) fn tend_unmade_leases(&mut self, at: &Situation) {
        for id in self.lease_ids() {
            let Some(lease) = self.ledger.lease(id).filter(|lease| lease.charged_usec.is_none()) else { continue };
            match (lease.is_granted, lease.has_all_devices()) {
                (false, true) => self.grant(id),
                (false, false) if lease.devices.iter().any(|device| self.is_blocked(device, at)) => {
                    self.strike(id);
                    self.requests.iter_mut().filter(|it| it.waiter.id == id).for_each(|it| it.is_placed = false);
                }
                (false, false) => {}
                (true, true) => self.note_restored(id),
                (true, false) => self.tend_missing(id, at),
            }
        }
    }

    fn grant(&mut self, id: u64) {
        let Some(request) = self.requests.extract_if(.., |request| request.waiter.id == id).next() else { return };
        let (now, waited) = (self.clock.now, self.clock.now.saturating_sub(request.waiter.since_usec));
        let Some(lease) = self.lease_mut(id) else { return };
        lease.expires_usec = lease.expires_usec.map(|end| now.saturating_add(end.saturating_sub(lease.since_usec)));
        (lease.is_granted, lease.since_usec, lease.charged_usec) = (true, now, Some(now));
        let shown = view::lease(lease);
        self.charge_wait(id, if request.is_queued { waited } else { 0 });
        self.work.entry(id).or_default().call = request.call();
        self.actions.extend([Action::Began(shown.clone(), "granted"), Action::Grant(request.into(), shown)]);
    }

    /// Whether a new lease's device cannot be made where it was placed, so that its request has to be placed again.
    fn is_blocked(&self, device: &Device, at: &Situation) -> bool {
        let Some(lane) = self.lanes.get(&device.address) else { return true };
        let is_open =
            PoolGpu::of(&lane.gpu, at.choice, &self.ledger).is_some_and(|it| self.is_open(&it, &device.profile, at));
        device.stage != Stage::Made && lane.task.is_none() && (!is_open || self.obstacle(device, at).is_some())
    }

    fn note_restored(&mut self, id: u64) {
        let now = self.clock.now;
        let Some(lease) = self.lease_mut(id) else { return };
        lease.charged_usec = Some(now);
        let (process, had_problem) = (lease.process(), lease.problem.take().is_some());
        let shown = view::lease(lease);
        self.actions.push(Action::Began(shown, "restored"));
        process.filter(|_| !had_problem).into_iter().for_each(|process| self.start(Task::RestartService(process)));
    }

    /// Moves each missing device whose place is taken, and says why a lease cannot come back.
    fn tend_missing(&mut self, id: u64, at: &Situation) {
        let Some(lease) = self.ledger.lease(id).filter(|lease| lease.ending.is_none()).cloned() else { return };
        for (index, device) in lease.devices.iter().enumerate().filter(|(_, device)| device.stage != Stage::Made) {
            let lane = self.lanes.get(&device.address);
            if lane.is_some_and(|lane| lane.task.is_some() || (lane.is_stale && !lane.is_unreadable))
                || at.scope == Scope::Nothing
            {
                continue;
            }
            let trouble = match lane {
                Some(lane) if at.scope != Scope::Restoring && at.claims.is_changing(&lane.gpu, at.choice) => continue,
                Some(lane) => lane.trouble.as_ref().or(lane.mode_trouble.as_ref()),
                None => self.survey.trouble.as_ref(),
            };
            let is_closed = lane.is_some_and(|lane| at.scope == Scope::All && at.claims.closes(&lane.gpu, at.choice));
            let trouble = trouble.map(|trouble| trouble.fault.clone());
            let problem = match (self.obstacle(device, at), trouble) {
                (Some(_), _) if self.move_device(id, index, at).is_some() => continue,
                (Some(obstacle), _) => {
                    format!("it cannot come back, because {obstacle}, or {}", Remedy::GiveUp { lease: id })
                }
                (None, Some(fault)) => format!("it cannot come back: {fault}"),
                (None, None) if is_closed => {
                    "it comes back when the job or the maintenance on its GPU has ended".to_owned()
                }
                (None, None) => continue,
            };
            if self.note_problem(id, problem) {
                lease.process().into_iter().for_each(|process| self.start(Task::RestartService(process)));
            }
            return;
        }
    }

    /// Gives an absent device another place on its GPU, if there is one.
    fn move_device(&mut self, id: u64, index: usize, at: &Situation) -> Option<()> {
        let device = self.ledger.lease(id)?.devices.get(index).filter(|device| device.stage == Stage::Absent)?;
        let gpus = [self.lanes.get(&device.address)?.gpu.clone()];
        let mut pools = self.pools(&gpus, at);
        let serial = self.ledger.lease(id)?.serial;
        let pool = pools
            .pools
            .first_mut()
            .filter(|_| pools.gpus.iter().all(|it| it.has_right_mode && it.gives(&device.profile)))?;
        let is_own = |it: &plan::Occupant| {
            it.tenure != plan::Tenure::Fixed && (it.serial, it.placement) == (serial, device.placement)
        };
        pool.occupants.retain(|it| !is_own(it));
        pool.occupants
            .iter_mut()
            .filter(|it| it.tenure == plan::Tenure::Spare)
            .for_each(|it| it.tenure = plan::Tenure::Leaving);
        let spot = plan::place_lease(&mut pools.pools, &[vec![(0, device.profile.clone())]])?.pop()?;
        self.lease_mut(id)?.devices.get_mut(index)?.placement = spot.placement;
        Some(())
    }

    /// What the last read of its GPU has in the way of a device, with the next step.
    fn obstacle(&self, device: &Device, at: &Situation) -> Option<String> {
        let gpu = &self.lanes.get(&device.address).filter(|lane| !lane.is_unreadable)?.gpu;
        let Some(pool) = PoolGpu::of(gpu, at.choice, &self.ledger).filter(|pool| pool.gives(&device.profile)) else {
            return Some(format!("its GPU has no pool that gives {}; apply a layout that has one", device.profile));
        };
        if !pool.has_right_mode {
            return Some(refusal::wrong_mode(&pool).message);
        }
        let mig = mig_of(gpu);
        if let Some(profile) = device.profile.instance()
            && !mig.profiles.iter().any(|offer| offer.name == *profile && offer.placements.contains(&device.placement))
        {
            return Some(format!("its GPU no longer offers {profile}; put the old card back"));
        }
        let own = device.instance_on(gpu).map(|instance| instance.id);
        let other = mig.instances.iter().find(|it| it.placement.overlaps(&device.placement) && Some(it.id) != own)?;
        Some(format!("{} at {} has taken its place; {}", other.profile, other.placement.start, Remedy::Reapply))
    }
}
