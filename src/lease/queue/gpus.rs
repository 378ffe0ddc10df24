//! What the queue knows of each GPU, and the one task that each has at a time.

use std::sync::Arc;
use std::time::Duration;

use super::event::{Action, GpuTask, Outcome, Scope, Sighting, Situation, Task};
use super::pools::{PoolGpu, mig_of};
use super::state::{Lane, Queue};
use crate::lease::view;
use crate::model::{
    Access, DeviceProfile, Fault, FaultKind, Gpu, GuardedGpu, LeaseName, Observation, PciAddress, Share, in_usec,
};
use crate::store::Stage;

/// After this long at making one lease's devices, a GPU gets new requests only if no other has room.
const SLOW: Duration = Duration::from_secs(5);

impl Lane {
    fn new(gpu: Arc<Gpu>) -> Self {
        let (trouble, mode_trouble) = (None, None);
        Self {
            gpu,
            task: None,
            busy_since: 0,
            tasks_done: 0,
            is_stale: false,
            is_unreadable: false,
            trouble,
            mode_trouble,
        }
    }

    pub fn is_being_read(&self) -> bool {
        matches!(self.task, Some(GpuTask::Read))
    }
}

impl Queue {
    /// Who may open which devices of the pools. `None` while the queue does not know its GPUs.
    pub fn access(&self, at: &Situation) -> Option<Access> {
        if at.choice_fault.is_some() || (self.lanes.is_empty() && at.choice.has_any_pool() && at.settings.private) {
            return None;
        }
        let guarded = |Lane { gpu, .. }: &Lane| {
            let has_pool = at.choice.has_pool(gpu) && !at.claims.ends_pool(gpu.address);
            let is_guarded = at.settings.private && (has_pool || gpu.leases().next().is_some());
            let guarded = GuardedGpu::of(gpu, |instance| instance.lease.is_none()).filter(|_| is_guarded)?;
            // The GPU is closed before its MIG is turned off.
            Some(GuardedGpu { is_whole: guarded.is_whole || self.is_leased_whole(gpu.address), ..guarded })
        };
        let openings = self.ledger.leases.iter().filter(|lease| lease.is_granted).map(view::opening).collect();
        Some(Access { pools: self.lanes.values().filter_map(guarded).collect(), openings })
    }

    /// The last read of each GPU, also of those that can no longer be read.
    pub(super) fn all_gpus(&self) -> Vec<Arc<Gpu>> {
        self.lanes.values().map(|lane| lane.gpu.clone()).collect()
    }

    pub(super) fn is_readable(&self, address: PciAddress) -> bool {
        self.lanes.get(&address).is_some_and(|lane| !lane.is_unreadable)
    }

    /// Whether a GPU would start on a new device at once, or as soon as it has made the last.
    pub(super) fn is_prompt(&self, address: PciAddress) -> bool {
        self.lanes.get(&address).is_some_and(|lane| match lane.task {
            None => true,
            Some(GpuTask::Make { .. }) => self.clock.now < lane.busy_since.saturating_add(in_usec(SLOW)),
            Some(_) => false,
        })
    }

    /// The failure that keeps a GPU from giving a device of this profile now.
    pub(super) fn trouble_of(&self, gpu: &PoolGpu, profile: &DeviceProfile) -> Option<&Fault> {
        let lane = self.lanes.get(&gpu.gpu.address)?;
        let unread = lane.trouble.as_ref().filter(|_| lane.is_unreadable).map(|trouble| &trouble.fault);
        let of_mode = || self.clock.standing(&lane.mode_trouble).filter(|_| gpu.needs_idle_gpu(profile));
        self.clock.standing(&lane.trouble).or(unread).or_else(of_mode)
    }

    /// Whether a GPU that the saved choice or a lease names has never been read.
    pub(super) fn has_unseen_gpu(&self, at: &Situation) -> bool {
        let of_pools = at.choice.placements.keys().copied().filter(|_| at.choice.has_any_pool());
        (self.lanes.is_empty() && at.choice.has_any_pool())
            || of_pools
                .chain(self.ledger.devices().map(|device| device.address))
                .any(|it| !self.lanes.contains_key(&it))
    }

    /// Whether all GPUs are being read, or are about to be.
    pub(super) fn is_surveying(&self, at: &Situation) -> bool {
        self.survey.is_running || self.is_survey_due(at)
    }

    fn is_survey_due(&self, at: &Situation) -> bool {
        // The device filter needs one read of the GPUs, even before the first request.
        let is_first = at.scope == Scope::All && self.lanes.is_empty() && self.survey.trouble.is_none();
        let has_use = is_first || !self.requests.is_empty() || self.ledger.devices().next().is_some();
        self.survey.is_due
            || (has_use && self.has_unseen_gpu(at) && self.clock.standing(&self.survey.trouble).is_none())
    }

    /// Has those GPUs read again whose last read could give a new request a wrong answer.
    pub(super) fn look_again(&mut self, name: Option<&LeaseName>, at: &Situation) {
        let namesake = self.ledger.leases.iter().find(|lease| name.is_some() && lease.name.as_ref() == name);
        let has_pool = |lane: &&Lane| at.choice.has_pool(&lane.gpu);
        let is_all_trouble =
            self.lanes.values().filter(has_pool).all(|it| it.trouble.is_some() || it.mode_trouble.is_some());
        for (address, lane) in &mut self.lanes {
            let is_named = namesake.is_some_and(|lease| lease.devices.iter().any(|device| device.address == *address));
            lane.is_stale |=
                is_named || PoolGpu::of(&lane.gpu, at.choice, &self.ledger).is_some_and(|it| !it.is_as_saved);
            if is_named || is_all_trouble {
                lane.trouble.iter_mut().chain(&mut lane.mode_trouble).for_each(|trouble| trouble.retry.at_usec = 0);
            }
        }
        self.survey.is_due |= self.lanes.is_empty() && at.choice.has_any_pool() && !self.survey.is_running;
    }

    pub(super) fn see(&mut self, Sighting { observation, is_certain, changed, destroyed }: Sighting, at: &Situation) {
        let is_replaced = |(address, start): (PciAddress, u32)| {
            let instance = observation.gpu(address).and_then(|gpu| gpu.instance_at(start));
            destroyed.contains(&(address, start)) && instance.is_some_and(|instance| instance.lease.is_none())
        };
        self.strike_spares(|spare| is_replaced(spare.device.place()));
        if !at.choice.has_any_pool() && self.ledger.devices().next().is_none() {
            return self.lanes.retain(|_, lane| lane.task.is_some());
        }
        let Observation { gpus, lost_leases, .. } = observation;
        for (address, lane) in &mut self.lanes {
            lane.is_stale |= !lane.is_unreadable && gpus.iter().all(|gpu| gpu.address != *address);
        }
        let is_gone = |address: &PciAddress, lane: &Lane| {
            lane.is_unreadable && lane.task.is_none() && !at.choice.placements.contains_key(address)
        };
        self.lanes.retain(|address, lane| !is_gone(address, lane));
        for gpu in gpus {
            let mut lost =
                self.ledger.leases.iter().filter(|it| lost_leases.contains(&it.id)).flat_map(|it| &it.devices);
            let is_certain = is_certain || (changed.contains(&gpu.address) && at.claims.is_changing(&gpu, at.choice));
            match self.lanes.get_mut(&gpu.address) {
                Some(lane) if lane.task.is_some() || !is_certain => {
                    lane.is_stale |= differs(&lane.gpu, &gpu) || lost.any(|device| device.address == gpu.address);
                    if lane.is_unreadable {
                        lane.is_stale = true;
                        lane.trouble.iter_mut().for_each(|trouble| trouble.retry.at_usec = 0);
                    }
                }
                _ => self.take_in(gpu, at),
            }
        }
    }

    pub(super) fn finish_survey(&mut self, read: Result<Observation, Fault>, at: &Situation) {
        self.survey.is_running = false;
        let fault = match read {
            Ok(mut observation) => {
                let lost = observation.lost.first().map(ToString::to_string);
                observation.gpus.iter_mut().for_each(|gpu| view::mark(gpu, &self.ledger, at.choice));
                self.see(Sighting { observation, ..Sighting::default() }, at);
                let cause = lost.unwrap_or_else(|| "a GPU of the saved layout is gone; see `migctl status`".to_owned());
                self.has_unseen_gpu(at).then(|| Fault::new(FaultKind::Driver, cause))
            }
            Err(fault) => Some(fault),
        };
        match fault {
            Some(fault) => self.clock.note(&mut self.survey.trouble, fault),
            None => self.survey.trouble = None,
        }
    }

    pub(super) fn finish_gpu_task(
        &mut self,
        address: PciAddress,
        outcome: Outcome,
        read: Option<Result<Box<Gpu>, Fault>>,
        at: &Situation,
    ) {
        let Some(lane) = self.lanes.get_mut(&address) else { return };
        let (task, before) = (lane.task.take(), lane.gpu.clone());
        lane.tasks_done += u64::from(read.is_some());
        lane.is_stale |= read.is_none();
        let on_gpu = |fault: Fault| fault.within(format_args!("GPU {}", before.index)).on_gpu(address);
        if let Some(GpuTask::Make { devices, .. }) = &task {
            self.note_made(devices, &outcome, read.as_ref().and_then(|read| read.as_deref().ok()));
        }
        let unread = read.and_then(|read| read.map(|gpu| self.take_in(*gpu, at)).err());
        let Some(lane) = self.lanes.get_mut(&address) else { return };
        lane.is_unreadable = unread.is_some();
        match (task, outcome, unread) {
            (_, _, Some(fault)) => self.clock.note(&mut lane.trouble, on_gpu(fault)),
            (Some(GpuTask::Destroy(device)), outcome, _) => self.note_undestroyed(&device, outcome, at),
            (_, Outcome::NotStarted(fault), _) => self.clock.note(&mut lane.trouble, fault),
            (_, Outcome::Failed(fault), _) => self.clock.note(&mut lane.trouble, on_gpu(fault)),
            (_, Outcome::ModeRefused(fault), _) => self.clock.note(&mut lane.mode_trouble, on_gpu(fault)),
            (_, Outcome::Outdated, _) if !differs(&before, &lane.gpu) => {
                let fault = Fault::new(FaultKind::Driver, "a free place is taken; see `migctl status`");
                self.clock.note(&mut lane.trouble, on_gpu(fault));
            }
            (Some(GpuTask::Make { .. }), Outcome::Succeeded, _) => {
                lane.trouble = None;
                lane.mode_trouble
                    .take_if(|_| mig_of(&before).enabled != mig_of(&lane.gpu).enabled || !mig_of(&before).enabled);
            }
            _ => {}
        }
    }

    /// Takes a read as the truth about its GPU, and notes the devices that it shows to be gone.
    fn take_in(&mut self, mut gpu: Gpu, at: &Situation) {
        let (address, lane) = (gpu.address, self.lanes.get(&gpu.address));
        if let (Some(mig), Some(lane)) = (&mut gpu.mig, lane.filter(|lane| lane.gpu.uuid == gpu.uuid))
            && mig.profiles.is_empty()
        {
            mig.profiles.clone_from(&mig_of(&lane.gpu).profiles);
        }
        self.lease_ids().into_iter().for_each(|id| self.note_losses(id, &gpu));
        self.strike_spares(|spare| spare.device.address == address && view::spare_on(spare, &gpu, at.choice).is_none());
        if mig_of(&gpu).enabled && mig_of(&gpu).pending && !self.is_leased_whole(address) {
            self.ledger.mig_off.remove(&address);
        }
        view::unmark(&mut gpu);
        view::mark(&mut gpu, &self.ledger, at.choice);
        let gpu = Arc::new(gpu);
        let lane = self.lanes.entry(address).or_insert_with(|| Lane::new(gpu.clone()));
        if lane.is_unreadable {
            (lane.is_unreadable, lane.trouble) = (false, None);
        }
        lane.gpu = gpu;
    }

    fn note_losses(&mut self, id: u64, gpu: &Gpu) {
        let Some(lease) = self.lease_mut(id) else { return };
        let (shown, mig) = (lease.has_all_devices().then(|| view::lease(lease)), mig_of(gpu));
        for device in lease.devices.iter_mut().filter(|device| device.address == gpu.address) {
            device.gpu = gpu.index;
            if let DeviceProfile::Instance(profile) = &mut device.profile {
                *profile = mig.renamed(profile).unwrap_or_else(|| profile.clone());
                if !mig.profiles.is_empty() {
                    device.share = Share::of_instance(profile.slices, device.placement.size, mig.memory_slices());
                }
            }
            let is_intact =
                device.identity_on(gpu).is_some_and(|now| device.made().is_some_and(|it| it.uuid == now.uuid));
            device.stage = match device.instance_on(gpu) {
                _ if is_intact => Stage::Made,
                Some(_) => Stage::Partial,
                None => Stage::Absent,
            };
            if is_intact {
                // The minors can move with a driver load.
                device.identity = device.identity_on(gpu);
            }
        }
        if let Some(shown) = shown.filter(|_| lease.is_granted && !lease.has_all_devices()) {
            lease.problem = None;
            self.charge(id, false);
            self.actions.push(Action::Troubled(shown, "its instance is gone".to_owned()));
        }
    }

    fn is_leased_whole(&self, address: PciAddress) -> bool {
        self.leased_on(address).any(|device| device.profile == DeviceProfile::Whole)
    }

    /// Gives each idle GPU its next task.
    pub(super) fn start_gpu_tasks(&mut self, at: &Situation) {
        if at.scope == Scope::Nothing {
            return;
        }
        if at.foreign_job.is_some() && std::mem::replace(&mut self.survey.foreign_job, at.foreign_job) != at.foreign_job
        {
            self.lanes.values_mut().for_each(|lane| lane.is_stale = true);
            self.survey.is_due |= self.has_unseen_gpu(at);
        }
        if !self.survey.is_running && self.is_survey_due(at) {
            (self.survey.is_due, self.survey.is_running) = (false, true);
            self.start(Task::ReadAll);
        }
        let idle: Vec<Arc<Gpu>> = self.lanes.values().filter(|it| it.task.is_none()).map(|it| it.gpu.clone()).collect();
        for gpu in idle {
            let Some(task) = self.next_task(&gpu, at) else { continue };
            let Some(lane) = self.lanes.get_mut(&gpu.address) else { continue };
            (lane.task, lane.busy_since, lane.is_stale) = (Some(task.clone()), self.clock.now, false);
            self.start(Task::OnGpu(gpu.address, task));
        }
        for spare in &mut self.ledger.spares {
            let is_unseen = self.survey.trouble.is_some();
            spare.is_out_of_reach = self.lanes.get(&spare.device.address).map_or(is_unseen, |lane| lane.is_unreadable);
        }
    }

    fn next_task(&mut self, gpu: &Gpu, at: &Situation) -> Option<GpuTask> {
        let lane = self.lanes.get(&gpu.address)?;
        let has_devices = self.ledger.devices().any(|device| device.address == gpu.address);
        if lane.is_unreadable {
            let has_use = lane.is_stale || has_devices || (!self.requests.is_empty() && at.choice.has_pool(gpu));
            return (has_use && self.clock.standing(&lane.trouble).is_none()).then_some(GpuTask::Read);
        }
        let is_stale = lane.is_stale && (has_devices || at.choice.has_pool(gpu));
        (self.next_make(gpu, at).or_else(|| self.next_destroy(gpu, at)))
            .or_else(|| is_stale.then_some(GpuTask::Read))
            .or_else(|| self.mode_to_mend(gpu, at).filter(|_| !has_devices).map(GpuTask::SetMode))
    }

    /// The mode to give an empty GPU whose change of mode was cut short, or whose profiles cannot be read with MIG off.
    fn mode_to_mend(&self, gpu: &Gpu, at: &Situation) -> Option<bool> {
        let mig = gpu.mig.as_ref().filter(|it| it.enabled != it.pending || it.profiles.is_empty())?;
        let lane = self.lanes.get(&gpu.address).filter(|_| self.ledger.mig_off.contains(&gpu.address))?;
        let has_mig_pool = PoolGpu::of(gpu, at.choice, &self.ledger).is_some_and(|pool| pool.gives_instances);
        let is_free = at.scope == Scope::All && has_mig_pool && !at.claims.closes(gpu, at.choice);
        let is_due =
            is_free && self.clock.standing(&lane.trouble).or(self.clock.standing(&lane.mode_trouble)).is_none();
        is_due.then_some(mig.enabled || mig.profiles.is_empty())
    }
}

/// Whether two marked reads of a GPU differ in more than their leases.
fn differs(known: &Gpu, seen: &Gpu) -> bool {
    let outline = |gpu: &Gpu| {
        let (mig, fixed) = (mig_of(gpu), GuardedGpu::of(gpu, |instance| instance.lease.is_none()));
        (gpu.index, gpu.uuid.clone(), mig.enabled, mig.pending, mig.without_leases().placed(), fixed)
    };
    let profiles = &mig_of(seen).profiles;
    outline(known) != outline(seen) || (!profiles.is_empty() && *profiles != mig_of(known).profiles)
}
