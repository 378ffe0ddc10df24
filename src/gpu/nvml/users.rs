//! Finds the processes on a GPU in `/proc`, where the driver's lists cannot tell.
//!
//! A CUDA process holds `/dev/nvidia-uvm`, which a monitor does not. The kernel module also keeps a descriptor of the
//! compute instance's `/dev/nvidia-caps` node in every process that uses one.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use procfs::process::all_processes_with_root;

use crate::gpu::{DriverError, DriverErrorKind};
use crate::host::processes::open_paths;
use crate::model::{Gpu, Process};

/// A CUDA process, and the names below `/dev/nvidia` that it has open.
struct User {
    pid: u32,
    nodes: BTreeSet<String>,
}

/// Adds the users that `/proc` shows. They replace the driver's where `replace` is set, since the driver's PIDs then
/// count in another namespace.
pub fn add<'a>(proc: &Path, replace: bool, gpus: impl IntoIterator<Item = &'a mut Gpu>) -> Result<(), DriverError> {
    let mut gpus = gpus.into_iter().peekable();
    if gpus.peek().is_none() {
        return Ok(());
    }
    let users = scan(proc).map_err(|error| DriverError {
        kind: DriverErrorKind::Other,
        message: format!("cannot list the processes in {}: {error}; mount the host's /proc there", proc.display()),
    })?;
    let add = |listed: &mut Vec<Process>, node: Option<String>| {
        let holding = users.iter().filter(|user| node.as_ref().is_some_and(|node| user.nodes.contains(node)));
        if replace {
            listed.clear();
        }
        let known = listed.iter().map(|process| process.pid);
        *listed =
            known.chain(holding.map(|user| user.pid)).collect::<BTreeSet<_>>().into_iter().map(Process::new).collect();
    };
    for gpu in gpus {
        let mig = gpu.mig.as_mut().filter(|mig| mig.enabled);
        let whole = if mig.is_none() { gpu.minor.map(|minor| minor.to_string()) } else { None };
        add(&mut gpu.users, whole);
        for compute in mig.into_iter().flat_map(|mig| &mut mig.instances).flat_map(|instance| &mut instance.compute) {
            // Without the driver's table of minors, the process may be on any instance of the GPU.
            let node = compute.cap_minor.map(|minor| format!("-caps/nvidia-cap{minor}"));
            add(&mut compute.users, node.or(gpu.minor.map(|minor| minor.to_string())));
        }
    }
    Ok(())
}

/// The CUDA processes. Processes come and go, so one that cannot be read is passed over.
fn scan(proc: &Path) -> io::Result<Vec<User>> {
    let user = |process: procfs::process::Process| {
        // A container has its own `dev` folder, so only the end of the path counts.
        let nodes = open_paths(&process).filter_map(|path| Some(path.rsplit_once("/dev/nvidia")?.1.to_owned()));
        Some(User { pid: process.pid.unsigned_abs(), nodes: nodes.collect() })
            .filter(|user| user.nodes.contains("-uvm"))
    };
    Ok(all_processes_with_root(proc).map_err(io::Error::other)?.flatten().filter_map(user).collect())
}
