//! The root cgroup, which holds every process of the host, and migd's programs on it.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use super::error::FilterError;
use super::sys::{Map, Program};

/// Where systemd mounts cgroup2 alone, where it does beside cgroup v1, and where an administrator may if it does neither.
const MOUNTS: [&str; 3] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/run/cgroup2"];
/// How the name of a program of any release starts.
const ANY_RELEASE: &str = "migd";
/// How it starts if the program's map has the entries of this release.
const THIS_FORMAT: &str = "migd1_";

pub struct Root {
    pub path: &'static Path,
    pub folder: OwnedFd,
    pub programs: Vec<Program>,
}

impl Root {
    pub fn open() -> Result<Self, FilterError> {
        let path = MOUNTS.map(Path::new).into_iter().find(|path| path.join("cgroup.controllers").exists());
        let path = path.ok_or(FilterError::NoHierarchy)?;
        // Only the kernel's own root lacks that file. The root of a container with a systemd of its own will do too.
        if path.join("cgroup.events").exists() && !path.join("init.scope").exists() {
            return Err(FilterError::NotTheHost);
        }
        let folder = File::open(path).map_err(FilterError::kernel("open the root cgroup"))?.into();
        let mut programs = Program::attached(&folder).map_err(FilterError::kernel("list the device filters"))?;
        programs.retain(|program| program.name.starts_with(ANY_RELEASE));
        Ok(Self { path, folder, programs })
    }

    /// The name of the program with this digest. The kernel keeps 15 characters.
    pub fn name_for(digest: &str) -> String {
        format!("{THIS_FORMAT}{digest:.9}")
    }

    /// The map that is in force, if any is.
    pub fn map(&self) -> io::Result<Option<Map>> {
        self.programs.iter().find(|program| program.name.starts_with(THIS_FORMAT)).map(Program::map).transpose()
    }
}
