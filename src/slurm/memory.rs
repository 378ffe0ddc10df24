//! What the steps remember from one run to the next.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::Fault;
use crate::slurm::conf::devices::Device;
use crate::slurm::conf::text_file::{failure, folder, replace};

const VERSION: u32 = 1;
const LOCK: &str = "/run/migd/slurm/lock";
/// Longer than a step can take.
const LOCK_DEADLINE: Duration = Duration::from_secs(10 * 60);

/// What outlives a reboot.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Agreement {
    /// The devices that slurmd may register without a look at the controller first.
    pub devices: Vec<Device>,
    /// The reason of a drain that is not migd's, kept because Slurm may overwrite it.
    pub other_drain: Option<String>,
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

/// slurmd should run, and migd has stopped it or kept it from starting.
#[derive(Serialize, Deserialize)]
pub struct Held {}

/// slurmd has to register once more, so that the controller gives up the jobs that a reboot has ended.
#[derive(Serialize, Deserialize)]
pub struct Reminder {
    /// In seconds since the Unix epoch.
    pub due: u64,
}

/// migd itself is starting slurmd.
#[derive(Serialize, Deserialize)]
pub struct Permit {}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

/// A value with a file of its own.
pub trait Remembered: Serialize + DeserializeOwned {
    const PATH: &str;

    /// `None` also for a damaged file: each has a cautious meaning when absent.
    fn load() -> Option<Self> {
        decode(&fs::read(Self::PATH).ok()?)
    }

    fn save(&self) -> Result<(), Fault> {
        write_json(Path::new(Self::PATH), &Versioned { version: VERSION, body: self })
    }

    /// Says whether there was one.
    fn forget() -> bool {
        fs::remove_file(Self::PATH).is_ok()
    }
}

impl Remembered for Agreement {
    const PATH: &str = "/var/lib/migd/slurm.json";
}

impl Remembered for Start {
    const PATH: &str = "/run/migd/slurm/start.json";
}

impl Remembered for Numbering {
    const PATH: &str = "/run/migd/slurm/numbering.json";
}

impl Remembered for Held {
    const PATH: &str = "/run/migd/slurm/held.json";
}

impl Remembered for Reminder {
    const PATH: &str = "/run/migd/slurm/reminder.json";
}

impl Remembered for Permit {
    const PATH: &str = "/run/migd/slurm/permit.json";
}

impl Start {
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

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    serde_json::from_slice::<Versioned<T>>(bytes).ok().filter(|file| file.version == VERSION).map(|file| file.body)
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), Fault> {
    let text = serde_json::to_vec_pretty(value).map_err(|error| failure("write", path, error))?;
    fs::create_dir_all(folder(path)).map_err(|error| failure("write", path, error))?;
    replace(path, &text)
}

/// Lets one step at a time change the node, until the file is dropped.
pub async fn lock() -> Result<File, Fault> {
    let path = Path::new(LOCK);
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

    #[test]
    fn version_1_opens_whole() {
        let stored: Agreement = decode(include_bytes!("../../tests/fixtures/formats/v1/slurm.json")).unwrap();
        assert_eq!(
            (stored.devices[0].type_name.as_str(), stored.other_drain.as_deref()),
            ("nvidia_a100_3g.40gb", Some("bad fan"))
        );
    }
}
