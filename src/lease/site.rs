//! What leases work with: the files, the host and the driver, and what the engine knows of jobs.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::inventory::Inventory;
use crate::gpu::Driver;
use crate::host::Host;
use crate::model::{Gpu, LeaseSettings, PciAddress, Process, ProcessId, Viewer, join};
use crate::store::Store;

/// The most processes that one message names.
const MOST_NAMED: usize = 3;

/// The GPUs that a job has for itself.
pub enum Claimed {
    These(BTreeSet<PciAddress>),
    All,
}

impl Claimed {
    pub fn contains(&self, address: PciAddress) -> bool {
        match self {
            Self::These(gpus) => gpus.contains(&address),
            Self::All => true,
        }
    }
}

pub struct Site<'a> {
    pub store: &'a Store,
    pub host: &'a dyn Host,
    pub driver: Arc<dyn Driver>,
    pub settings: LeaseSettings,
    pub inventory: &'a Inventory,
    pub claimed: Claimed,
    /// Finds the processes that have a GPU open and will not let go by themselves.
    pub holders: fn(&dyn Host, &Gpu) -> Vec<u32>,
}

impl Site<'_> {
    /// `None` once the process has exited.
    pub(super) fn identify(&self, pid: u32) -> Option<ProcessId> {
        Some(ProcessId { pid, start_time: self.host.start_time(pid)? })
    }

    pub(super) fn is_running(&self, process: ProcessId) -> bool {
        self.identify(process.pid) == Some(process)
    }

    /// Processes in words that any user may read.
    pub(super) fn describe(&self, pids: &[u32]) -> String {
        let (named, rest) = pids.split_at(pids.len().min(MOST_NAMED));
        let hidden = self.host.hidden_from(&Viewer::Anyone, named.iter().copied().collect());
        let describe = |pid: &u32| if hidden.contains(pid) { Process::new(*pid) } else { self.host.describe(*pid) };
        let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        join(named.iter().map(describe), ", ") + &more
    }
}
