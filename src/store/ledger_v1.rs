//! Reads version 1 of `ledger.json` and `leases.json`, in which a lease has one instance and the ledger has the queue.

use serde::Deserialize;

use super::lease_record::{Device, Identity, LeaseRecord, Lifetime, Owner, Spare, Stage, Waiter};
use crate::model::{Demand, DeviceProfile, GpuRef, LeaseName, PciAddress, Placement, ProcessId, ProfileName, Share};

/// The memory slices of most boards. The first read of a lease's GPU corrects its share.
const USUAL_MEMORY_SLICES: u32 = 8;

/// Either file.
#[derive(Deserialize)]
pub struct OldFile {
    #[serde(default)]
    pub boot_id: String,
    last_id: u64,
    leases: Vec<OldLease>,
    #[serde(default)]
    waiting: Vec<OldWaiter>,
}

#[derive(Deserialize)]
struct OldLease {
    id: u64,
    name: Option<LeaseName>,
    #[serde(flatten)]
    owner: Owner,
    address: PciAddress,
    gpu: u32,
    profile: ProfileName,
    placement: Placement,
    since_usec: u64,
    expires_usec: Option<u64>,
    process: Option<ProcessId>,
    stage: Option<OldStage>,
    device: Option<OldDevice>,
    problem: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum OldStage {
    Creating,
    Made,
    Absent,
    Restoring,
    Destroying,
}

#[derive(Deserialize)]
struct OldDevice {
    uuid: Option<String>,
    gpu_minor: Option<u32>,
    cap_minors: Vec<u32>,
}

#[derive(Deserialize)]
struct OldWaiter {
    profile: Demand,
    name: Option<LeaseName>,
    gpus: Vec<GpuRef>,
    #[serde(flatten)]
    owner: Owner,
    pid: Option<u32>,
    since_usec: u64,
    until_usec: u64,
    overtaken: u32,
}

impl OldFile {
    /// The last id, once each waiting request has been given one.
    pub fn last_id(&self) -> u64 {
        self.last_id.saturating_add(self.waiting.len() as u64)
    }

    pub fn leases(self) -> (Vec<LeaseRecord>, Vec<Spare>) {
        let (mut leases, mut spares) = (Vec::new(), Vec::new());
        for old in self.leases {
            let OldLease { id, owner, since_usec, placement, problem, .. } = old;
            let stage = match old.stage {
                None | Some(OldStage::Absent) => Stage::Absent,
                Some(OldStage::Made) => Stage::Made,
                Some(_) => Stage::Partial,
            };
            let identity =
                |it: OldDevice| Some(Identity { uuid: it.uuid?, gpu_minor: it.gpu_minor, cap_minors: it.cap_minors });
            let device = Device {
                address: old.address,
                gpu: old.gpu,
                share: Share::of_instance(old.profile.slices, placement.size, USUAL_MEMORY_SLICES),
                profile: DeviceProfile::Instance(old.profile),
                placement,
                stage,
                identity: old.device.and_then(identity),
            };
            if matches!(old.stage, Some(OldStage::Creating | OldStage::Destroying)) {
                spares.push(Spare { device, lease: id, owner, since_usec, problem, is_out_of_reach: false });
            } else {
                let lifetime = old.process.map_or(Lifetime::UntilReleased, Lifetime::Process);
                let new = LeaseRecord::new(id, owner, lifetime, since_usec, vec![device]);
                let charged_usec = new.has_all_devices().then_some(since_usec);
                leases.push(LeaseRecord {
                    name: old.name,
                    expires_usec: old.expires_usec,
                    charged_usec,
                    problem,
                    ..new
                });
            }
        }
        (leases, spares)
    }

    /// The requests that wait. This version has no start time for their processes, so that is 0.
    pub fn waiting(self) -> Vec<Waiter> {
        let waiter = |(old, number): (OldWaiter, u64)| Waiter {
            job: None,
            id: self.last_id.saturating_add(number),
            asker: old.pid.map(|pid| ProcessId { pid, start_time: 0 }),
            owner: old.owner,
            demand: old.profile,
            name: old.name,
            gpus: old.gpus,
            share: Share::default(),
            since_usec: old.since_usec,
            until_usec: Some(old.until_usec),
            overtaken: old.overtaken,
        };
        self.waiting.into_iter().zip(1..).map(waiter).collect()
    }
}
