//! The kernel module's `access` files, and the device nodes that NVIDIA's tools make from them.
//!
//! Both exist only under a driver root that `simctl caps` has prepared. A caller that may not write there leaves them.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::machine::Gpu;

/// Set aside for local use and never handed out by the kernel, so that the nodes lead to no real device.
pub const MAJOR: u32 = 60;
const MODE: u32 = 0o444;

/// A GPU instance, or one of its compute instances.
pub struct Capability {
    folder: PathBuf,
    minor: u32,
    node: PathBuf,
}

impl Capability {
    pub fn new(root: &Path, gpu_minor: u32, gi: u32, ci: Option<u32>) -> Option<Self> {
        let compute = ci.map(|id| format!("ci{id}")).unwrap_or_default();
        let folder = root.join(format!("proc/driver/nvidia/capabilities/gpu{gpu_minor}/mig/gi{gi}/{compute}"));
        let minor = Gpu::cap_minor(gpu_minor, gi, ci)?;
        let is_prepared = root != Path::new("/") && root.join("proc/devices").exists();
        is_prepared.then(|| Self { folder, minor, node: root.join(format!("dev/nvidia-caps/nvidia-cap{minor}")) })
    }

    /// A new instance starts with the module's defaults, whatever was asked for the last one with its ids.
    pub fn create(&self) {
        self.destroy();
        let text = format!("DeviceFileMinor: {}\nDeviceFileMode: {MODE}\nDeviceFileModify: 1\n", self.minor);
        let _ = fs::create_dir_all(&self.folder).and_then(|()| fs::write(self.folder.join("access"), text));
    }

    /// Its node stays, as on a real host.
    pub fn destroy(&self) {
        let _ = fs::remove_dir_all(&self.folder);
    }

    /// Makes the node root's and world-readable, as nvidia-modprobe does unless `DeviceFileModify` is 0.
    pub fn reset_node(&self) {
        if fs::read_to_string(self.folder.join("access")).is_ok_and(|text| text.contains("DeviceFileModify: 0")) {
            return;
        }
        let Ok(path) = CString::new(self.node.as_os_str().as_bytes()) else { return };
        let _ = (self.node.parent().map(fs::create_dir_all), fs::remove_file(&self.node));
        // SAFETY: `path` is a C string that outlives the call.
        unsafe { libc::mknod(path.as_ptr(), libc::S_IFCHR, libc::makedev(MAJOR, self.minor)) };
        let _ = fs::set_permissions(&self.node, Permissions::from_mode(MODE));
    }
}
