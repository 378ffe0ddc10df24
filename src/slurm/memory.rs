//! What the steps remember from one run to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::commands::Variables;
use super::conf::devices::Device;
use super::conf::text_file::{failure, folder};
use crate::model::Fault;
use crate::store::{Format, Paths, RealDisk, Record, Store, StoreError};

pub const RUNTIME_FOLDER: &str = "/run/migd/slurm";
/// How long a step waits for the lock. It is longer than another step can take.
const LOCK_DEADLINE: Duration = Duration::from_secs(10 * 60);

/// What migd and the controller last agreed on. It outlasts a reboot.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Agreement {
    /// The devices that slurmd may register without a look at the controller first.
    pub devices: Vec<Device>,
    /// The reason of a drain that is not migd's, kept because Slurm may overwrite it.
    pub other_drain: Option<String>,
    /// The types that the node's `Gres=` has had, latest first, so that a device that comes back gets the site's name.
    #[serde(default)]
    pub types: Vec<String>,
}

/// The last start of slurmd in this boot.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// `None` if its files did not describe the GPUs.
    pub devices: Option<Vec<Device>>,
    /// In seconds since the Unix epoch.
    pub time: u64,
}

/// The devices of a running slurmd by their numbers, which it keeps whatever becomes of the GPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Numbering {
    pub slurmd_start: u64,
    pub files: Vec<String>,
}

/// What the hooks need on a node that makes instances for jobs. On any other there is none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub node: String,
    /// Where Slurm's commands and their configuration are. Slurm gives a prolog no `PATH`.
    pub variables: Variables,
    /// In the order in which Slurm numbers them.
    pub devices: Vec<Device>,
}

/// A marker: slurmd should run, and migd has stopped it or kept it from starting.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {}

/// A note that slurmd has to register once more, so that the controller gives up the jobs that a reboot has ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reminder {
    /// In seconds since the Unix epoch.
    pub due: u64,
}

/// A marker: migd itself is starting slurmd.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permit {}

/// The reason of a reboot that was pending when migd drained the node, which replaced that reason.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingReboot {
    pub reason: String,
}

/// A note that the controller did not survive the files for some devices, so that they are not tried again unasked.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejected {
    pub devices: Vec<Device>,
    pub message: String,
}

/// What `scontrol` can set on a node. It is stored from before a dynamic node is deleted until the new one has it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    /// By the keys of `scontrol update`.
    pub values: BTreeMap<String, String>,
    pub partitions: BTreeSet<String>,
}

/// Gives each type its file, in the runtime folder.
macro_rules! records {
    ($($record:ty: $file:literal),+) => {$(
        impl Format for $record {
            const FILE: &str = $file;
            const VERSION: u32 = 1;
        }

        impl Record for $record {}
    )+};
}

records! {
    Start: "slurm/start.json",
    Numbering: "slurm/numbering.json",
    Offer: "slurm/offer.json",
    Held: "slurm/held.json",
    Reminder: "slurm/reminder.json",
    PendingReboot: "slurm/pending-reboot.json",
    Rejected: "slurm/rejected.json",
    Permit: "slurm/permit.json"
}

impl Format for Agreement {
    const FILE: &str = "slurm.json";
    const VERSION: u32 = 1;
}

impl Record for Agreement {
    const OUTLASTS_BOOT: bool = true;
}

impl Format for Attributes {
    const FILE: &str = "slurm-node.json";
    const VERSION: u32 = 1;
}

impl Record for Attributes {
    const OUTLASTS_BOOT: bool = true;
}

/// A record in this host's store.
pub trait Remembered: Record {
    /// Reads it. A damaged file counts as absent, which for each record is the cautious reading.
    fn load() -> Option<Self> {
        store().record().ok()?
    }

    fn save(&self) -> Result<(), Fault> {
        Ok(store().save_record(self)?)
    }

    /// Removes it, and says whether there was one.
    fn forget() -> bool {
        store().remove_record::<Self>() == Ok(true)
    }
}

impl<T: Record> Remembered for T {}

impl Agreement {
    /// Fails if a later release wrote the file. It may hold an administrator's drain reason, so no step may go on
    /// without it.
    pub fn refuse_later_version() -> Result<(), Fault> {
        store().record::<Self>().err().filter(StoreError::is_later_version).map_or(Ok(()), |later| Err(later.into()))
    }
}

impl Start {
    /// The devices with which slurmd last started in this boot, if its files described them.
    pub fn last_devices() -> Option<Vec<Device>> {
        Self::load()?.devices
    }

    /// Notes that slurmd is about to start.
    pub fn note(devices: Option<&[Device]>) -> Result<(), Fault> {
        Numbering::forget();
        Self { devices: devices.map(<[Device]>::to_vec), time: now().as_secs() }.save()
    }
}

/// The time since the Unix epoch.
pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn store() -> Store {
    Store::new(Arc::new(RealDisk), Paths::under(Path::new("/")))
}

/// Writes a file that another process reads: a step's answer to the daemon, or a job's devices.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), Fault> {
    let text = serde_json::to_string(value).map_err(|error| failure("write", path, error))?;
    Ok(store().publish(path, &text)?)
}

/// Lets one step at a time change the node, until the file is dropped.
pub async fn lock() -> Result<File, Fault> {
    let path = &Path::new(RUNTIME_FOLDER).join("lock");
    let opened = fs::create_dir_all(folder(path))
        .and_then(|()| File::options().append(true).create(true).mode(0o600).open(path));
    let file = opened.map_err(|error| failure("lock", path, error))?;
    let taken = async {
        while file.try_lock().is_err() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(LOCK_DEADLINE, taken).await.map_err(|_| failure("lock", path, "another step holds it"))?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fixture(name: &str) -> String {
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/formats/v1").join(name)).unwrap()
    }

    /// Reads a record's fixture, and checks that the same file of a later version is neither replaced nor removed.
    fn read_fixture<T: Record>() -> T {
        let root = tempfile::tempdir().unwrap();
        let store = Store::new(Arc::new(RealDisk), Paths::under(root.path()));
        let path = root.path().join(if T::OUTLASTS_BOOT { "var/lib/migd" } else { "run/migd" }).join(T::FILE);
        store.publish(&path, &fixture(T::FILE)).unwrap();
        let record: T = store.record().unwrap().unwrap();

        let later = r#"{"version": 2}"#;
        store.publish(&path, later).unwrap();
        assert!(store.save_record(&record).unwrap_err().is_later_version());
        assert!(store.remove_record::<T>().unwrap_err().is_later_version());
        assert_eq!(fs::read_to_string(path).unwrap(), later);
        record
    }

    #[test]
    fn each_record_of_version_1_is_read_and_one_of_a_later_version_is_kept() {
        let agreement: Agreement = read_fixture();
        assert_eq!(agreement.devices[0].type_name, "nvidia_a100_3g.40gb");
        assert_eq!(agreement.other_drain.as_deref(), Some("bad fan"));
        assert_eq!(read_fixture::<Start>(), Start { devices: Some(agreement.devices), time: 1_790_000_000 });
        assert_eq!(read_fixture::<Numbering>().files, ["/dev/nvidia0"]);
        assert_eq!(read_fixture::<Offer>().devices[0].shards.as_ref().map(|shards| shards.count), Some(2));
        assert_eq!(read_fixture::<Reminder>().due, 1_790_000_010);
        assert_eq!(read_fixture::<PendingReboot>().reason, "new kernel");
        assert_eq!(read_fixture::<Rejected>().devices[0].files, "/dev/nvidia0");
        assert_eq!(read_fixture::<Attributes>().values["Weight"], "7");
        assert_eq!((read_fixture(), read_fixture()), (Held {}, Permit {}));
    }
}
