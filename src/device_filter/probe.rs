//! Asks the kernel what is really in force.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

use rustix::fs::{Access, AtFlags, FileType, Mode, accessat, chmodat, makedev, mknodat};
use rustix::io::Errno;
use rustix::process::Uid;

use super::entries::Device;
use super::error::FilterError;
use super::root::Root;

/// A uid that is nobody's. The last one is not valid, and NFS has given the last but one to its anonymous user.
const STRANGER: u32 = u32::MAX - 2;

/// Whether one of migd's programs is on the root cgroup.
pub fn is_attached() -> Result<bool, FilterError> {
    Ok(!Root::open()?.programs.is_empty())
}

/// For each device, whether a user with no lease could open a world-readable node of it.
///
/// It asks with `access(2)`, which passes through the filter as an open does, and never reaches the driver.
pub fn open_to_strangers(devices: &[Device]) -> io::Result<Vec<bool>> {
    let outer = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()?;
    let inner = outer.path().join("nodes");
    fs::create_dir(&inner)?;
    fs::set_permissions(&inner, Permissions::from_mode(0o711))?;
    let folder = File::open(inner)?;
    let may_open = |(number, device): (usize, &Device)| {
        let name = number.to_string();
        mknodat(&folder, &name, FileType::CharacterDevice, Mode::empty(), makedev(device.major(), device.minor()))?;
        chmodat(&folder, &name, Mode::from_raw_mode(0o444), AtFlags::empty())?;
        match accessat(&folder, &name, Access::READ_OK, AtFlags::empty()) {
            Err(Errno::PERM) => Ok(false),
            answer => answer.map(|()| true),
        }
    };
    // Only this thread's real uid changes, and the thread then ends.
    let ask = || {
        rustix::thread::set_thread_res_uid(Uid::from_raw(STRANGER), None, None)?;
        devices.iter().enumerate().map(may_open).collect::<Result<Vec<bool>, Errno>>()
    };
    std::thread::scope(|scope| {
        let answers = std::thread::Builder::new().spawn_scoped(scope, ask)?.join();
        Ok(answers.map_err(|_| io::Error::other("its thread failed"))??)
    })
}
