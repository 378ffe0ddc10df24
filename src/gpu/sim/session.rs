//! A session on the simulated machine.

use super::failures::{cause, explain};
use super::machine::{self, Call, Change, Client, Failure, Instance, Machine, code};
use super::view;
use crate::gpu::answer::{Code, failed_to, fails_every_gpu, session_lost, unreadable};
use crate::gpu::policy::{self, ComputeOffer};
use crate::gpu::{DriverError, DriverErrorKind, Fabric, Measurements, Session};
use crate::model::{Gpu, LostGpu, Observation, PciAddress, Step};

pub struct SimSession {
    /// `None` after a hang or a crash.
    client: Option<Client>,
}

impl SimSession {
    pub fn new(client: Client) -> Self {
        Self { client: Some(client) }
    }

    fn run<T>(&mut self, work: impl FnOnce(&Client) -> Result<T, DriverError>) -> Result<T, DriverError> {
        let client = self.client.as_ref().ok_or_else(|| session_lost("call the driver", "the session has ended"))?;
        let result = work(client);
        if result.as_ref().is_err_and(|error| error.kind == DriverErrorKind::SessionLost) {
            self.client = None;
        }
        result
    }

    fn look<T>(&mut self, gpu: PciAddress, at: fn(&Machine, &machine::Gpu) -> T) -> Result<T, DriverError> {
        self.run(|client| {
            let found =
                slot_of(client, gpu).and_then(|slot| client.read_users(slot, |all| Ok(at(all, all.gpu(slot)?))));
            found.map_err(|failure| explain(failure, &format!("measure GPU {gpu}")))
        })
    }
}

impl Session for SimSession {
    fn observe(&mut self) -> Result<Observation, DriverError> {
        self.run(observe)
    }

    fn observe_gpu(&mut self, address: PciAddress) -> Result<Gpu, DriverError> {
        self.run(|client| {
            let gpu = slot_of(client, address).and_then(|slot| read_gpu(client, slot));
            gpu.map_err(|failure| unreadable(address, cause(failure, DriverErrorKind::GpuLost)))
        })
    }

    fn sample(&mut self, gpu: PciAddress) -> Result<bool, DriverError> {
        self.look(gpu, Machine::has_counters)
    }

    fn measure(&mut self, gpu: PciAddress) -> Result<Measurements, DriverError> {
        self.look(gpu, view::measurements)
    }

    fn fabric(&mut self, gpu: PciAddress) -> Result<Fabric, DriverError> {
        self.look(gpu, |machine, gpu| match machine.is_registered(gpu) {
            None => Fabric::Absent,
            Some(false) => Fabric::Registering,
            Some(true) => Fabric::Registered,
        })
    }

    fn change(&mut self, gpu: PciAddress, step: &Step) -> Result<(), DriverError> {
        self.run(|client| change(client, gpu, step).map_err(|failure| explain(failure, &step.to_string())))
    }
}

fn observe(client: &Client) -> Result<Observation, DriverError> {
    let (driver_version, slots) = client
        .read(|machine| Ok((machine.host.version.clone(), machine.gpus.iter().map(|gpu| gpu.slot).collect::<Vec<_>>())))
        .map_err(|failure| explain(failure, "count the GPUs"))?;
    let mut observation = Observation { driver_version, ..Observation::default() };
    for (index, slot) in (0..).zip(slots) {
        match read_gpu(client, slot).map_err(|failure| cause(failure, DriverErrorKind::GpuLost)) {
            Ok(gpu) => observation.gpus.push(gpu),
            Err(cause) if fails_every_gpu(&cause) => return Err(failed_to(format!("read GPU {index}"), cause)),
            Err(cause) => {
                let address = client.read(|machine| Ok(machine.gpus[machine.index_of(slot)?].address.parse().ok()));
                observation.lost.push(LostGpu { index, address: address.ok().flatten(), error: cause.message });
            }
        }
    }
    Ok(observation)
}

fn slot_of(client: &Client, address: PciAddress) -> Result<u32, Failure> {
    client.read(|machine| Ok(machine.find(&address.to_string()).ok_or(code::GPU_IS_LOST)?.slot))
}

fn read_gpu(client: &Client, slot: u32) -> Result<Gpu, Failure> {
    client.pass(Call::GetHandle, Some(slot))?;
    let view =
        |machine: &Machine| view::gpu(machine, machine.gpu(slot)?, machine.index_of(slot)? as u32).ok_or(code::UNKNOWN);
    let gpu = client.read_users(slot, view)?;
    client.pass(Call::GetMode, Some(slot))?;
    if gpu.mig.as_ref().is_some_and(|mig| !mig.profiles.is_empty()) {
        client.list(slot, |_, _| Ok(()))?;
    }
    Ok(gpu)
}

fn change(client: &Client, address: PciAddress, step: &Step) -> Result<(), Failure> {
    let slot = slot_of(client, address)?;
    let instance_at = |name, start| {
        let is_meant = |it: &&Instance| it.profile.parse().is_ok_and(|found| policy::means(name, &found));
        client.list(slot, |_, gpu| Ok(gpu.instance_at(start).filter(is_meant).ok_or(code::NOT_FOUND)?.id))
    };
    // The policies speak in codes, so anything worse is set aside and ends them.
    let mut worse = None;
    let mut attempt = |change| {
        client.change(slot, change).map_err(|failure| match failure {
            Failure::Code(code) => Code(code),
            failure => {
                worse = Some(failure);
                Code::UNKNOWN
            }
        })
    };
    let result = match step {
        Step::SetMode { enabled } => attempt(Change::SetMode(*enabled)).and_then(|status| {
            let read = || client.read(|machine| machine.gpu(slot).map(|gpu| (gpu.enabled, gpu.pending))).ok();
            policy::check_activation(status, *enabled, read)
        }),
        Step::CreateInstance { profile_id, placement, .. } => {
            attempt(Change::CreateGi { profile_id: *profile_id, placement: Some((placement.start, placement.size)) })
                .map(drop)
        }
        Step::DestroyInstance { profile, start } => {
            let gi = instance_at(profile, *start)?;
            policy::destroy_instance(|| attempt(Change::DestroyGi { gi }).map(drop), |_| ())
        }
        Step::DestroyCompute { profile, start, id } => {
            let gi = instance_at(profile, *start)?;
            client.list(slot, |_, gpu| {
                gpu.instance(gi)?.compute.iter().find(|it| it.id == *id).map(drop).ok_or(code::NOT_FOUND)
            })?;
            attempt(Change::DestroyCi { gi, ci: *id }).map(drop)
        }
        Step::CreateCompute { profile, start, compute_profile } => {
            let gi = instance_at(profile, *start)?;
            let offers: Vec<ComputeOffer> =
                client.list(slot, |machine, gpu| Ok(view::offers(machine, gpu.compute_profiles(gi)?)))?;
            policy::create_compute(&offers, profile.width(), *compute_profile, |profile_id| {
                attempt(Change::CreateCi { gi, profile_id }).map(drop)
            })
        }
    };
    result.map_err(|Code(code)| worse.unwrap_or(Failure::Code(code)))
}
