//! The `/dev/nvidia-caps` nodes, through which a container reaches its instance.

use std::cell::OnceCell;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use procfs::{Devices, FromRead};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::root::DriverRoot;
use crate::gpu::{DriverError, DriverErrorKind};
use crate::model::{ComputeInstance, Gpu, GpuInstance, Observation};

/// The driver's fixed table of minors, read when first needed.
pub struct Minors {
    file: PathBuf,
    table: OnceCell<String>,
}

impl Minors {
    pub fn new(root: &DriverRoot) -> Self {
        Self { file: Self::file(root), table: OnceCell::new() }
    }

    pub fn file(root: &DriverRoot) -> PathBuf {
        root.proc().join("driver/nvidia-caps/mig-minors")
    }

    /// The minor of an instance's node. `gpu` is the device minor, not the index.
    pub fn of(&self, gpu: u32, instance: u32, compute: Option<u32>) -> Option<u32> {
        // The table has thousands of lines and a new lease needs only two, so a search is quicker than parsing it.
        let table = self.table();
        let compute = compute.map(|id| format!("ci{id}/")).unwrap_or_default();
        let (_, rest) = table.split_once(&format!("\ngpu{gpu}/gi{instance}/{compute}access "))?;
        rest.lines().next()?.parse().ok()
    }

    /// Each instance that any GPU can have: the GPU's minor, the instance's folder under `mig/`, and its minor.
    pub fn rows(&self) -> impl Iterator<Item = (u32, &str, u32)> {
        self.table().lines().filter_map(|line| {
            let (gpu, rest) = line.strip_prefix("gpu")?.split_once('/')?;
            let (folder, minor) = rest.split_once("/access ")?;
            Some((gpu.parse().ok()?, folder, minor.parse().ok()?))
        })
    }

    fn table(&self) -> &str {
        self.table.get_or_init(|| format!("\n{}", fs::read_to_string(&self.file).unwrap_or_default()))
    }
}

/// A node, as the kernel module asks for it.
pub struct Node {
    minor: u32,
    mode: u32,
    /// False where the administrator manages the nodes, as with `NVreg_ModifyDeviceFiles=0`.
    modify: bool,
}

impl Node {
    /// Reads the instance's `access` file, as nvidia-modprobe does. The defaults are the driver's.
    fn new(minor: u32, folder: &Path) -> Self {
        let text = fs::read_to_string(folder.join("access")).unwrap_or_default();
        let value = |key| text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse::<u32>().ok());
        let mode = value("DeviceFileMode:").map_or(0o444, |mode| mode & 0o777);
        Self { minor, mode, modify: value("DeviceFileModify:").is_none_or(|modify| modify == 1) }
    }
}

/// The nodes of a GPU instance and of its compute instances.
pub fn nodes_of(proc: &Path, gpu: &Gpu, gi: &GpuInstance) -> Vec<Node> {
    let Some(minor) = gpu.minor else { return Vec::new() };
    let folder = instances_folder(proc, minor).join(format!("gi{}", gi.id));
    let of_compute = |ci: &ComputeInstance| Some(Node::new(ci.cap_minor?, &folder.join(format!("ci{}", ci.id))));
    gi.cap_minor
        .map(|minor| Node::new(minor, &folder))
        .into_iter()
        .chain(gi.compute.iter().filter_map(of_compute))
        .collect()
}

fn instances_folder(proc: &Path, gpu: u32) -> PathBuf {
    proc.join(format!("driver/nvidia/capabilities/gpu{gpu}/mig"))
}

pub fn create_nodes(root: &DriverRoot, observation: &Observation) -> Result<(), DriverError> {
    let (proc, mut nodes) = (root.proc(), Vec::new());
    for gpu in &observation.gpus {
        let instances = gpu.mig.iter().flat_map(|mig| &mig.instances);
        nodes.extend(instances.flat_map(|instance| nodes_of(&proc, gpu, instance)));
    }
    create_all(root, &nodes)
}

/// Makes a node world-readable again if an earlier release gave it to `owner`, and told the module to leave it so.
pub fn undo_file_mode(root: &DriverRoot, minor: u32, owner: u32) -> Result<(), DriverError> {
    let found = fs::symlink_metadata(root.dev().join(node_name(minor)));
    if !found.is_ok_and(|node| (node.mode() & 0o777, node.uid()) == (0o400, owner)) {
        return Ok(());
    }
    let table = Minors::new(root);
    let Some((gpu, folder, _)) = table.rows().find(|row| row.2 == minor) else { return Ok(()) };
    let folder = instances_folder(&root.proc(), gpu).join(folder);
    if !Node::new(minor, &folder).modify {
        let access = folder.join("access");
        fs::write(&access, "DeviceFileModify: 1\n").map_err(|error| DriverError {
            kind: DriverErrorKind::Other,
            message: format!("cannot write {}: {error}; give migd a writable /proc", access.display()),
        })?;
    }
    create_all(root, &[Node::new(minor, &folder)])
}

fn node_name(minor: u32) -> String {
    format!("nvidia-caps/nvidia-cap{minor}")
}

pub fn create_all(root: &DriverRoot, nodes: &[Node]) -> Result<(), DriverError> {
    if nodes.is_empty() {
        return Ok(());
    }
    let dev = root.dev();
    let made = major(root).and_then(|major| nodes.iter().try_for_each(|node| create_linked(&dev, major, node)));
    made.map_err(|error| DriverError {
        kind: match error.kind() {
            io::ErrorKind::PermissionDenied => DriverErrorKind::NoPermission,
            _ => DriverErrorKind::Other,
        },
        message: format!(
            "cannot create the device nodes in {}: {error}; give migd CAP_MKNOD and a writable /dev, or run \
             `nvidia-smi -L` as root",
            dev.join("nvidia-caps").display()
        ),
    })
}

pub fn major(root: &DriverRoot) -> io::Result<u32> {
    let devices = root.proc().join("devices");
    let drivers = Devices::from_file(&devices).map_err(io::Error::other)?.char_devices;
    let driver = drivers.iter().find(|driver| driver.name == "nvidia-caps");
    Ok(driver.ok_or_else(|| io::Error::other(format!("{} lacks nvidia-caps", devices.display())))?.major)
}

fn create_linked(dev: &Path, major: u32, node: &Node) -> io::Result<()> {
    let name = node_name(node.minor);
    if node.modify {
        create_folder(&dev.join("nvidia-caps"))?;
        create(&dev.join(&name), makedev(major, node.minor), node.mode)?;
    }
    // With systemd's cgroup driver, runc grants a device by this name, and a reload of systemd revokes any other.
    let (link, target) = (dev.join(format!("char/{major}:{}", node.minor)), Path::new("..").join(&name));
    if dev.join(&name).exists() && fs::read_link(&link).ok().as_ref() != Some(&target) {
        create_folder(&dev.join("char"))?;
        let _ = fs::remove_file(&link);
        unless_made(symlink(target, link))?;
    }
    Ok(())
}

fn create_folder(folder: &Path) -> io::Result<()> {
    if folder.exists() {
        return Ok(());
    }
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))
}

fn create(node: &Path, device: u64, mode: u32) -> io::Result<()> {
    let found = fs::symlink_metadata(node).ok();
    let right =
        found.as_ref().filter(|found| found.file_type().is_char_device() && (found.rdev(), found.uid()) == (device, 0));
    if right.is_none() {
        // The major number can change when the driver is loaded again, and an earlier owner may have left an ACL.
        if found.is_some() {
            fs::remove_file(node)?;
        }
        unless_made(mknodat(CWD, node, FileType::CharacterDevice, Mode::empty(), device).map_err(io::Error::from))?;
    }
    match right {
        Some(found) if found.mode() & 0o777 == mode => Ok(()),
        _ => fs::set_permissions(node, Permissions::from_mode(mode)),
    }
}

/// Takes "already exists" for success. Any NVML client that runs as root makes these files too.
fn unless_made(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
