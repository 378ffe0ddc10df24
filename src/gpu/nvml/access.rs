//! Turns who may open which instance into the filter's rules, with the loaded driver's device numbers.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, PoisonError};

use super::caps::{self, Minors};
use super::root::DriverRoot;
use crate::device_filter::{self, Device, FilterError, LeaseRule, Rules};
use crate::host::accounts::LocalAccounts;
use crate::model::{Access, Fault, FaultKind, GuardedGpu, Opening};

/// The major of `/dev/nvidiaN`, which the kernel sets aside for NVIDIA.
const GPU_MAJOR: u32 = 195;

/// The capability minors of each GPU, by the GPU's minor.
type Table = BTreeMap<u32, Vec<u32>>;
/// The inode and the time of a file, which change when the module is loaded again.
type Stamp = (u64, i64, i64);

/// The keeper of the host's filter.
#[derive(Debug, Default)]
pub struct Guard {
    /// The driver's table has thousands of lines, and a lease must not wait for them.
    table: Mutex<Option<(Stamp, Arc<Table>)>>,
    /// What the last call put in force, so that a call that changes nothing costs nothing.
    in_force: Mutex<Option<(Access, Numbers)>>,
}

/// The device numbers of the loaded driver.
#[derive(Debug, Default, PartialEq)]
struct Numbers {
    /// `None` while no driver is loaded, when its last major may become another driver's.
    caps_major: Option<u32>,
    table: Arc<Table>,
}

impl Guard {
    pub fn enforce(&self, root: &DriverRoot, access: &Access) -> Result<(), Fault> {
        let mut in_force = self.in_force.lock().unwrap_or_else(PoisonError::into_inner);
        let numbers = if access.pools.is_empty() { Numbers::default() } else { self.numbers(root)? };
        if in_force.as_ref().is_some_and(|(last, last_numbers)| last == access && *last_numbers == numbers) {
            return Ok(());
        }
        let known = in_force.take().map(|(last, _)| last.openings).unwrap_or_default();
        if access.pools.is_empty() {
            device_filter::remove()?;
        } else {
            device_filter::install(&numbers.rules(access))?;
            access.openings.iter().filter(|it| !known.contains(it)).for_each(|it| undo_file_modes(root, it));
        }
        *in_force = Some((access.clone(), numbers));
        Ok(())
    }

    pub fn check(&self, root: &DriverRoot, pools: &[GuardedGpu]) -> Result<(), Fault> {
        let numbers = self.numbers(root)?;
        let wrong = |what: &str| Fault::new(FaultKind::Mismatch, format!("{what}; run `systemctl restart migd`"));
        if !device_filter::is_attached()? {
            return Err(wrong("no device filter is in force, so every user can open every lease"));
        }
        let guarded = pools.iter().flat_map(|pool| numbers.guarded(pool));
        let fixed: Vec<Device> = pools.iter().flat_map(|pool| numbers.caps(&pool.open_cap_minors)).collect();
        let devices: Vec<Device> = guarded.chain(fixed.iter().copied()).collect();
        let answers = device_filter::open_to_strangers(&devices).map_err(|error| {
            let next = "give migd CAP_SETUID, CAP_MKNOD and a writable /tmp";
            Fault::new(FaultKind::NoPermission, format!("cannot test the device filter: {error}; {next}"))
        })?;
        match devices.iter().zip(answers).find(|(device, is_open)| *is_open != fixed.contains(device)) {
            Some((device, true)) => Err(wrong(&format!("every user can open {}, which is a pool's", path(*device)))),
            Some((device, false)) => Err(wrong(&format!("only root can open {}, which is not leased", path(*device)))),
            None => Ok(()),
        }
    }

    fn numbers(&self, root: &DriverRoot) -> Result<Numbers, FilterError> {
        let (caps_major, file) = (caps::major(root).ok(), fs::metadata(Minors::file(root)).ok());
        let (Some(file), Some(_)) = (file, caps_major) else {
            let is_loaded = root.proc().join("driver/nvidia/gpus").exists();
            return if is_loaded { Err(FilterError::NoCapabilities) } else { Ok(Numbers::default()) };
        };
        let stamp = (file.ino(), file.mtime(), file.mtime_nsec());
        let mut kept = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        kept.take_if(|(own, table)| *own != stamp || table.is_empty());
        let read = || {
            let mut table = Table::new();
            Minors::new(root).rows().for_each(|(gpu, _, minor)| table.entry(gpu).or_default().push(minor));
            (stamp, Arc::new(table))
        };
        let table = kept.get_or_insert_with(read).1.clone();
        if table.is_empty() { Err(FilterError::NoCapabilities) } else { Ok(Numbers { caps_major, table }) }
    }
}

impl Numbers {
    fn rules(&self, access: &Access) -> Rules {
        let accounts = LocalAccounts::read();
        let rule = |opening: &Opening| LeaseRule {
            id: opening.lease,
            job: opening.job,
            uids: accounts.uids_of(opening.uid, &opening.user),
            devices: self.caps(&opening.cap_minors).chain(opening.gpu_minors.iter().copied().map(gpu)).collect(),
        };
        let leases: Vec<LeaseRule> = access.openings.iter().map(rule).collect();
        let leased = leases.iter().flat_map(|lease| lease.devices.iter().copied());
        let guarded = access.pools.iter().flat_map(|pool| self.guarded(pool)).chain(leased).collect();
        Rules { guarded, trusted: accounts.nvidias().chain([0]).collect(), leases }
    }

    fn caps<'m>(&self, minors: impl IntoIterator<Item = &'m u32>) -> impl Iterator<Item = Device> {
        minors.into_iter().filter_map(|minor| Some(Device::new(self.caps_major?, *minor)))
    }

    fn guarded(&self, pool: &GuardedGpu) -> impl Iterator<Item = Device> {
        let minors = self.table.get(&pool.gpu_minor).into_iter().flatten();
        let closed = minors.filter(|minor| !pool.open_cap_minors.contains(minor));
        self.caps(closed).chain(pool.is_whole.then(|| gpu(pool.gpu_minor)))
    }
}

/// Takes over a lease, if a release without the filter has granted it.
fn undo_file_modes(root: &DriverRoot, opening: &Opening) {
    let undone = opening.cap_minors.iter().try_for_each(|minor| caps::undo_file_mode(root, *minor, opening.uid));
    undone.unwrap_or_else(|error| tracing::warn!("{error}"));
}

fn gpu(minor: u32) -> Device {
    Device::new(GPU_MAJOR, minor)
}

fn path(device: Device) -> String {
    let name = if device.major() == GPU_MAJOR { "nvidia" } else { "nvidia-caps/nvidia-cap" };
    format!("/dev/{name}{}", device.minor())
}
