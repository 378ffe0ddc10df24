//! What leases work with: the files, the host, the driver and the settings.

use std::sync::Arc;

use super::queue::Probe;
use crate::gpu::Driver;
use crate::host::Host;
use crate::model::{Process, Settings, Viewer, join};
use crate::store::Store;

/// The most processes that one message names.
const MOST_NAMED: usize = 3;

/// The surroundings of the leases. A task takes a clone to its thread.
#[derive(Clone)]
pub struct Site {
    pub store: Store,
    pub host: Arc<dyn Host>,
    pub driver: Arc<dyn Driver>,
    pub settings: Arc<Settings>,
}

impl Probe for Site {
    fn start_time(&self, pid: u32) -> Option<u64> {
        self.host.start_time(pid)
    }

    fn is_stopped(&self, pid: u32) -> bool {
        self.host.is_stopped(pid)
    }

    fn describe(&self, pids: &[u32]) -> String {
        let (named, rest) = pids.split_at(pids.len().min(MOST_NAMED));
        let hidden = self.host.hidden_from(&Viewer::Anyone, named.iter().copied().collect());
        let describe = |pid: &u32| if hidden.contains(pid) { Process::new(*pid) } else { self.host.describe(*pid) };
        let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        join(named.iter().map(describe), ", ") + &more
    }

    fn is_layout_name(&self, name: &str) -> bool {
        self.store.is_layout_name(name)
    }
}
