//! The `/dev/nvidia-caps` nodes, through which a container reaches its instance.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use procfs::{Devices, FromRead};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::root::DriverRoot;
use crate::gpu::{DriverError, DriverErrorKind};
use crate::model::Observation;

/// The driver's fixed table of minors, read when first needed.
pub struct Minors {
    file: PathBuf,
    table: OnceCell<HashMap<String, u32>>,
}

impl Minors {
    pub fn new(root: &DriverRoot) -> Self {
        Self { file: root.proc().join("driver/nvidia-caps/mig-minors"), table: OnceCell::new() }
    }

    /// `gpu` is the device minor, not the index.
    pub fn of(&self, gpu: u32, instance: u32, compute: Option<u32>) -> Option<u32> {
        let table = self.table.get_or_init(|| {
            let entry =
                |line: &str| line.split_once(' ').and_then(|(path, n)| Some((path.to_owned(), n.parse().ok()?)));
            fs::read_to_string(&self.file).unwrap_or_default().lines().filter_map(entry).collect()
        });
        let compute = compute.map(|id| format!("ci{id}/")).unwrap_or_default();
        table.get(&format!("gpu{gpu}/gi{instance}/{compute}access")).copied()
    }
}

pub fn create_nodes(root: &DriverRoot, observation: &Observation) -> Result<(), DriverError> {
    let instances = observation.gpus.iter().flat_map(|gpu| &gpu.mig).flat_map(|mig| &mig.instances);
    let minors: Vec<u32> =
        instances.flat_map(|gi| gi.compute.iter().map(|ci| ci.cap_minor).chain([gi.cap_minor])).flatten().collect();
    if minors.is_empty() {
        return Ok(());
    }
    let folder = root.dev().join("nvidia-caps");
    create_all(&root.proc().join("devices"), &folder, &minors).map_err(|error| DriverError {
        kind: match error.kind() {
            io::ErrorKind::PermissionDenied => DriverErrorKind::NoPermission,
            _ => DriverErrorKind::Other,
        },
        message: format!(
            "cannot create the device nodes in {}: {error}; give migd CAP_MKNOD and a writable /dev, or run \
             `nvidia-smi -L` as root",
            folder.display()
        ),
    })
}

fn create_all(devices: &Path, folder: &Path, minors: &[u32]) -> io::Result<()> {
    let drivers = Devices::from_file(devices).map_err(io::Error::other)?.char_devices;
    let driver = drivers.iter().find(|driver| driver.name == "nvidia-caps");
    let major = driver.ok_or_else(|| io::Error::other(format!("{} lacks nvidia-caps", devices.display())))?.major;
    if !folder.exists() {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    minors.iter().try_for_each(|minor| create(&folder.join(format!("nvidia-cap{minor}")), makedev(major, *minor)))
}

fn create(node: &Path, device: u64) -> io::Result<()> {
    match fs::symlink_metadata(node) {
        Ok(found) if found.file_type().is_char_device() && found.rdev() == device => return Ok(()),
        // The major number can change when the driver is loaded again.
        Ok(_) => fs::remove_file(node)?,
        Err(_) => (),
    }
    match mknodat(CWD, node, FileType::CharacterDevice, Mode::empty(), device) {
        // Any NVML client that runs as root makes these nodes too.
        Err(rustix::io::Errno::EXIST) => Ok(()),
        // The driver's default mode for an instance's node, whatever the umask.
        made => made.map_err(io::Error::from).and_then(|()| fs::set_permissions(node, Permissions::from_mode(0o444))),
    }
}
