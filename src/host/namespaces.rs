//! Who made the namespaces that a process runs in.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;

/// The uid of whoever started a container: root if it shares the host's user namespace, and otherwise the maker of its
/// outermost one. The uid of its processes says nothing, since a container can run as any user.
pub fn starter(mut namespace: File, hosts: &File) -> io::Result<u32> {
    let mut uid = 0;
    // The kernel nests at most 32, and refuses to go above the caller's own.
    while namespace.metadata()?.ino() != hosts.metadata()?.ino() {
        (uid, namespace) = owner_and_parent(&namespace)?;
    }
    Ok(uid)
}

/// The kernel tells these only through ioctl_ns(2).
#[allow(unsafe_code)]
fn owner_and_parent(namespace: &File) -> io::Result<(u32, File)> {
    let checked = |result| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) };
    let mut owner: libc::uid_t = 0;
    // SAFETY: the call writes one uid_t, to a variable of that type.
    checked(unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_OWNER_UID, &raw mut owner) })?;
    // SAFETY: the call takes no argument.
    let parent = checked(unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_PARENT) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok((owner, unsafe { File::from_raw_fd(parent) }))
}
