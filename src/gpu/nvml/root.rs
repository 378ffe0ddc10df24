//! Where the driver's files are.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use crate::gpu::{DriverError, DriverErrorKind};

const LIBRARY: &str = "libnvidia-ml.so.1";

/// The `driver-root` setting. Under any root but `/`, the host's own library and tools are never used.
#[derive(Debug, Clone)]
pub struct DriverRoot(pub PathBuf);

impl DriverRoot {
    pub fn is_host(&self) -> bool {
        self.0 == Path::new("/")
    }

    /// The path of NVML. On the host it is a bare name for the loader to find.
    pub fn library(&self) -> Result<PathBuf, DriverError> {
        if self.is_host() {
            return Ok(LIBRARY.into());
        }
        let (usr_debian, debian) = (format!("usr/lib/{ARCH}-linux-gnu"), format!("lib/{ARCH}-linux-gnu"));
        // The last two are where Talos extensions put it.
        let folders =
            ["usr/lib64", &usr_debian, "usr/lib", "lib64", &debian, "lib", "usr/local/lib", "usr/local/glibc/usr/lib"];
        self.find(&folders, LIBRARY).ok_or_else(|| DriverError {
            kind: DriverErrorKind::NotLoaded,
            message: format!(
                "there is no {LIBRARY} under {}; install the NVIDIA driver there, or correct driver-root",
                self.0.display()
            ),
        })
    }

    /// Where one of NVIDIA's programs is.
    pub fn tool(&self, name: &str) -> Option<PathBuf> {
        let path = if self.is_host() { std::env::var_os("PATH") } else { None };
        let mut on_path = path.iter().flat_map(std::env::split_paths).map(|folder| folder.join(name));
        let on_path = on_path.find(|file| file.is_absolute() && file.is_file());
        on_path.or_else(|| self.find(&["usr/bin", "usr/sbin", "bin", "sbin", "usr/local/bin"], name))
    }

    pub fn nvidia_smi(&self) -> Result<PathBuf, DriverError> {
        self.tool("nvidia-smi").ok_or_else(|| DriverError {
            kind: DriverErrorKind::Unsupported,
            message: format!(
                "there is no nvidia-smi under {} to reset a GPU with; install the driver's utilities, or reboot",
                self.0.display()
            ),
        })
    }

    /// The root's own `proc` if one is mounted there, else the host's.
    pub fn proc(&self) -> PathBuf {
        let own = self.0.join("proc");
        if own.join("devices").exists() { own } else { "/proc".into() }
    }

    pub fn dev(&self) -> PathBuf {
        let own = self.0.join("dev");
        if own.is_dir() { own } else { "/dev".into() }
    }

    fn find(&self, folders: &[&str], name: &str) -> Option<PathBuf> {
        folders.iter().map(|folder| self.0.join(folder).join(name)).find(|file| file.is_file())
    }
}
