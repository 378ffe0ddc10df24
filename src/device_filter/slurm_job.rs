//! Keeps the tasks of one Slurm job off the devices of its user's other jobs.

use std::fs;
use std::io;

use super::container::forget_ended;
use super::entries::{Entry, value};
use super::root::Root;
use super::sys::{MOST_ENTRIES, cgroup_id};
use crate::model::slurm_job_cgroup;

/// Confines the cgroup of this process to the job that it lies in. That opens nothing, so anyone may ask for it.
pub fn confine(pid: u32) -> io::Result<()> {
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
    let (Some((job, folder)), Ok(root)) = (slurm_job_cgroup(&cgroups), Root::open()) else { return Ok(()) };
    let Some(map) = root.map()? else { return Ok(()) };
    // A user can make cgroups of any name under their own systemd, and must not fill the map with them.
    let has_room = || Ok::<_, io::Error>(map.keys()?.len() < MOST_ENTRIES / 2);
    if !has_room()? {
        forget_ended(&map, root.path)?;
    }
    if !has_room()? {
        return Err(io::Error::other("the device filter's map is full"));
    }
    let cgroup = cgroup_id(&root.path.join(folder))?;
    map.set(&Entry::Confined { cgroup }.key(), &value(0, Some(job), &[]))
}
