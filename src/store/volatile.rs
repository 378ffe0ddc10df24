//! Tells whether a folder is kept only in memory, as on a diskless node, so that a reboot empties it.

use std::io::{self, Write};
use std::path::Path;

use procfs::FromRead;
use procfs::process::Io;

// The values of `f_type` in statfs(2).
const TMPFS: u32 = 0x0102_1994;
const RAMFS: u32 = 0x8584_58f6;
const OVERLAYFS: u32 = 0x794c_7630;

/// Whether `folder` is in memory. One that does not exist yet is judged by the folder in which it would be made.
pub fn is_in_memory(folder: &Path) -> io::Result<bool> {
    let folder = folder.ancestors().find(|folder| folder.exists()).unwrap_or(folder);
    match rustix::fs::statfs(folder)?.f_type as u32 {
        TMPFS | RAMFS => Ok(true),
        OVERLAYFS => Ok(!write_reaches_storage(folder)?),
        _ => Ok(false),
    }
}

/// Writes a file with no name, and asks the kernel whether it counted that write as bound for a storage device.
/// The mount table cannot answer this for an overlay, whose upper folder is often hidden once the initramfs has gone.
fn write_reaches_storage(folder: &Path) -> io::Result<bool> {
    let written = || Io::from_file("/proc/thread-self/io").map(|io| io.write_bytes).map_err(io::Error::other);
    let mut file = tempfile::tempfile_in(folder)?;
    let before = written()?;
    file.write_all(&[1; 4096])?;
    Ok(written()? > before)
}
