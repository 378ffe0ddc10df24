//! Makes and destroys the devices of leases on one GPU, and verifies each change by a read.

use std::time::Duration;

use super::holders;
use super::session::OpenSession;
use crate::backoff::Backoff;
use crate::gpu::{DriverError, DriverErrorKind, Fabric};
use crate::lease::queue::{GpuTask, Outcome, Probe};
use crate::lease::site::Site;
use crate::model::{DeviceProfile, Fault, FaultKind, Gpu, GpuInstance, PciAddress, Step};
use crate::store::Device;

/// How long a GPU may take to register with the fabric once MIG is off. NVIDIA gives no figure.
const REGISTRATION: Duration = Duration::from_secs(30);

/// One GPU during a task.
struct Hands<'a> {
    site: &'a Site,
    session: &'a mut OpenSession,
    /// The latest read.
    gpu: Gpu,
    /// Whether a change has been tried since that read.
    is_changed: bool,
}

/// Returns the outcome, and the GPU as it is afterwards.
pub fn run(
    site: &Site,
    session: &mut OpenSession,
    address: PciAddress,
    task: &GpuTask,
) -> (Outcome, Result<Gpu, Fault>) {
    let gpu = match session.call(site, |session| session.observe_gpu(address)) {
        Ok(gpu) => gpu,
        Err(error) => {
            // A GPU that has hung stays lost for as long as its session.
            session.close();
            return (Outcome::NotStarted(error.clone().into()), Err(error.into()));
        }
    };
    let mut hands = Hands { site, session, gpu, is_changed: false };
    let outcome = match task {
        GpuTask::Read => Ok(Outcome::Succeeded),
        GpuTask::Make { devices, may_change_mode, is_new } => hands.make(devices, *may_change_mode, *is_new),
        GpuTask::Destroy(device) => hands.destroy(device),
        GpuTask::SetMode(enabled) => hands.set_mode(*enabled),
    };
    let read = hands.read_again().map(|()| hands.gpu).map_err(Fault::from);
    (outcome.unwrap_or_else(Outcome::Failed), read)
}

impl Hands<'_> {
    fn make(&mut self, devices: &[Device], may_change_mode: bool, is_new: bool) -> Result<Outcome, Fault> {
        let wants_mig = devices.iter().any(|device| device.profile != DeviceProfile::Whole);
        if devices.iter().any(|device| self.is_taken(device)) || (!self.has_mode(wants_mig) && !may_change_mode) {
            return Ok(Outcome::Outdated);
        }
        let on_spares = devices.iter().filter_map(|device| device.instance_on(&self.gpu)).flat_map(GpuInstance::users);
        let on_gpu = self.gpu.users.iter().filter(|_| !wants_mig);
        let users: Vec<u32> = on_spares.chain(on_gpu).filter(|_| is_new).map(|process| process.pid).collect();
        if !users.is_empty() {
            let message = format!("{} is on it without a lease; end that process", self.site.describe(&users));
            let fault = Fault::new(FaultKind::InUse, message);
            return if wants_mig { Err(fault) } else { Ok(Outcome::ModeRefused(fault)) };
        }
        let changes_mode = !self.has_mode(wants_mig);
        if let refused @ Outcome::ModeRefused(_) = self.set_mode(wants_mig)? {
            return Ok(refused);
        }
        // A lease that comes back does not wait, because Fabric Manager may start after the boot job.
        if is_new && !wants_mig && !self.await_fabric(changes_mode)? {
            let message = "it has not registered with the NVLink fabric; see `systemctl status nvidia-fabricmanager`";
            return Ok(Outcome::ModeRefused(Fault::new(FaultKind::Driver, message)));
        }
        let steps: Vec<Step> = devices.iter().flat_map(|device| missing_steps(device, &self.gpu)).collect();
        self.change(&steps)?;
        self.read_again()?;
        for device in devices.iter().map(Device::begun) {
            let absent = "the driver reported success, and has no such device; look for NVRM lines in `dmesg`";
            device.identity_on(&self.gpu).ok_or_else(|| Fault::new(FaultKind::Driver, absent))?;
            let instance = device.instance_on(&self.gpu);
            instance.map_or(Ok(()), |instance| self.site.driver.create_instance_nodes(&self.gpu, instance))?;
        }
        Ok(Outcome::Succeeded)
    }

    /// Whether CUDA can start on the whole GPU. Only a change of mode is waited out here: the queue tries again later.
    fn await_fabric(&mut self, has_changed_mode: bool) -> Result<bool, DriverError> {
        let limit = REGISTRATION.min(self.site.settings.timeouts.driver_call);
        let mut pauses = Backoff::new(if has_changed_mode { limit } else { Duration::ZERO });
        loop {
            match self.session.call(self.site, |session| session.fabric(self.gpu.address))? {
                Fabric::Absent | Fabric::Registered => return Ok(true),
                Fabric::Failed(code) => {
                    let gpu = self.gpu.index;
                    tracing::warn!("GPU {gpu} has no NVLink, since its fabric registration failed with code {code}");
                    return Ok(true);
                }
                Fabric::Registering => match pauses.next_pause() {
                    Some(pause) => std::thread::sleep(pause),
                    None => return Ok(false),
                },
            }
        }
    }

    /// Whether an instance that is not the device's own lies in its place.
    fn is_taken(&self, device: &Device) -> bool {
        let own = device.instance_on(&self.gpu).map(|instance| instance.id);
        let mut instances = self.gpu.mig.iter().flat_map(|mig| &mig.instances);
        instances.any(|instance| instance.placement.overlaps(&device.placement) && Some(instance.id) != own)
    }

    fn has_mode(&self, enabled: bool) -> bool {
        self.gpu.mig.as_ref().is_some_and(|mig| mig.enabled) == enabled
    }

    /// Turns MIG on or off, and stops no unit for that. A change that the driver leaves pending is cancelled.
    fn set_mode(&mut self, enabled: bool) -> Result<Outcome, Fault> {
        let is_pending = |gpu: &Gpu| gpu.mig.as_ref().is_some_and(|mig| mig.pending != mig.enabled);
        let was_right = self.has_mode(enabled);
        if was_right && !is_pending(&self.gpu) {
            return Ok(Outcome::Succeeded);
        }
        let changed = self.change(&[Step::SetMode { enabled }]);
        self.read_again()?;
        if self.has_mode(enabled) && !is_pending(&self.gpu) {
            return Ok(Outcome::Succeeded);
        }
        if !was_right && is_pending(&self.gpu) {
            // If this fails too, the read that ends the task has the queue try again.
            let _ = self.change(&[Step::SetMode { enabled: !enabled }]);
        }
        let cause = changed.err().map_or("the change would take a reset".to_owned(), |error| error.message);
        let message = format!("MIG cannot be turned {} now: {cause}", if enabled { "on" } else { "off" });
        Ok(Outcome::ModeRefused(Fault::new(FaultKind::InUse, message)))
    }

    fn destroy(&mut self, device: &Device) -> Result<Outcome, Fault> {
        let Some(instance) = device.instance_on(&self.gpu).cloned() else { return Ok(Outcome::Succeeded) };
        let (profile, start) = (&instance.profile, instance.placement.start);
        let computes = instance.compute.iter();
        let computes =
            computes.map(|it| Step::DestroyCompute { profile: profile.with_compute(it.slices), start, id: it.id });
        match self.change(&Vec::from_iter(computes.chain([Step::DestroyInstance { profile: profile.clone(), start }])))
        {
            Err(error) if error.kind == DriverErrorKind::InUse => {
                Ok(holders::of_spare(self.site, &self.gpu, &instance))
            }
            changed => Ok(changed.map(|()| Outcome::Succeeded)?),
        }
    }

    fn change(&mut self, steps: &[Step]) -> Result<(), DriverError> {
        self.is_changed |= !steps.is_empty();
        steps.iter().try_for_each(|step| self.session.call(self.site, |session| session.change(self.gpu.address, step)))
    }

    fn read_again(&mut self) -> Result<(), DriverError> {
        if self.is_changed {
            self.gpu = self.session.call(self.site, |session| session.observe_gpu(self.gpu.address))?;
            self.is_changed = false;
        }
        Ok(())
    }
}

fn missing_steps(device: &Device, gpu: &Gpu) -> Vec<Step> {
    let (Some(profile), placement) = (device.profile.instance(), device.placement) else { return Vec::new() };
    let compute = Step::CreateCompute { profile: profile.clone(), start: placement.start, compute_profile: None };
    match device.instance_on(gpu) {
        Some(instance) if instance.compute.is_empty() => vec![compute],
        Some(_) => Vec::new(),
        None => {
            let offer = gpu.mig.iter().flat_map(|mig| &mig.profiles).find(|offer| offer.name == *profile);
            let instance =
                offer.map(|it| Step::CreateInstance { profile: profile.clone(), profile_id: it.id, placement });
            instance.into_iter().chain([compute]).collect()
        }
    }
}
