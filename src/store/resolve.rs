//! Opens paths one component at a time, so that another user's symbolic link cannot redirect root's reads or writes.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{self, Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, fstat, mkdirat, openat, readlinkat};
use rustix::io::Errno;

/// The most links that one path may follow, which is the kernel's own limit.
const MOST_LINKS: usize = 40;
/// Flags that give a descriptor for a path without opening the file or following a link.
const NAME_ONLY: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// What to do about a folder that does not exist.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    Create,
    Fail,
}

pub fn folder(path: &Path, missing: Missing) -> io::Result<OwnedFd> {
    let names_of = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<OsString>>();
    let mut names = names_of(&path::absolute(path)?);
    let mut folder = openat(CWD, "/", NAME_ONLY, Mode::empty())?;
    let mut detours = 0;
    while let Some(name) = names.pop() {
        match openat(&folder, &name, NAME_ONLY | OFlags::DIRECTORY, Mode::empty()) {
            Ok(next) => {
                folder = next;
                continue;
            }
            Err(_) if detours == MOST_LINKS => return Err(Errno::LOOP.into()),
            Err(Errno::NOENT) if missing == Missing::Create => match mkdirat(&folder, &name, Mode::from(0o777)) {
                Ok(()) | Err(Errno::EXIST) => names.push(name),
                Err(error) => return Err(error.into()),
            },
            Err(Errno::NOTDIR) => {
                let found = openat(&folder, &name, NAME_ONLY, Mode::empty())?;
                names.extend(names_of(&link_target(&found, &name)?.ok_or(Errno::NOTDIR)?));
            }
            Err(error) => return Err(error.into()),
        }
        detours += 1;
    }
    Ok(folder)
}

/// The folder that holds `path`, and its last name.
pub fn parent(path: &Path) -> io::Result<(OwnedFd, &OsStr)> {
    let name = path.file_name().ok_or(Errno::ISDIR)?;
    Ok((folder(&path.with_file_name("."), Missing::Fail)?, name))
}

/// Opens a regular file for reading. A folder is `IsADirectory`, and anything else `InvalidData`.
pub fn regular_file(path: &Path) -> io::Result<File> {
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let (folder, name) = parent(&path)?;
        let found = openat(&folder, name, NAME_ONLY, Mode::empty())?;
        if let Some(target) = link_target(&found, name)? {
            path.set_file_name(target);
            continue;
        }
        match FileType::from_raw_mode(fstat(&found)?.st_mode) {
            FileType::RegularFile => {}
            FileType::Directory => return Err(Errno::ISDIR.into()),
            _ => return Err(io::Error::new(ErrorKind::InvalidData, "it is not a regular file")),
        }
        // The file may have been replaced by a link or a FIFO since it was checked.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        return Ok(openat(folder, name, flags, Mode::empty())?.into());
    }
    Err(Errno::LOOP.into())
}

/// The target of a symbolic link, or `None` if `found` is not one. It fails unless root or this user owns the link.
fn link_target(found: &OwnedFd, name: &OsStr) -> io::Result<Option<PathBuf>> {
    let stat = fstat(found)?;
    if FileType::from_raw_mode(stat.st_mode) != FileType::Symlink {
        return Ok(None);
    }
    if ![0, rustix::process::geteuid().as_raw()].contains(&stat.st_uid) {
        let cause =
            format!("{} is a link that uid {} owns, and migd follows only root's links", name.display(), stat.st_uid);
        return Err(io::Error::new(ErrorKind::InvalidData, cause));
    }
    Ok(Some(OsString::from_vec(readlinkat(found, "", Vec::new())?.into_bytes()).into()))
}
