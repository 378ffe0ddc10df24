//! What every part of the engine works with: the driver, the host, the files, and what its threads share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::events::Event;
use super::live::Live;
use super::sources::{self, Sources};
use crate::gpu::Driver;
use crate::host::Host;
use crate::lease::Keeper;
use crate::model::{Settings, Status};
use crate::scheduler::Scheduler;
use crate::store::Store;

/// Makes a driver. `driver-root` and the timeouts can change between jobs.
pub type DriverFactory = Box<dyn Fn(&Settings) -> Arc<dyn Driver> + Send + Sync>;
/// Hears of each event, on the job's own thread.
pub type Observer = Box<dyn Fn(Event) + Send + Sync>;

/// What an engine is made of.
pub struct Parts {
    pub driver: DriverFactory,
    pub host: Arc<dyn Host>,
    pub schedulers: Vec<Box<dyn Scheduler>>,
    pub store: Store,
    pub sources: Box<dyn Sources>,
}

/// The engine's parts, and the state that its threads share.
pub struct Context {
    pub driver: DriverFactory,
    pub host: Arc<dyn Host>,
    pub schedulers: Vec<Box<dyn Scheduler>>,
    pub store: Store,
    pub sources: Box<dyn Sources>,
    pub observer: Observer,
    pub live: Live,
    pub keeper: Keeper,
    /// The files of `[publish]` whose last write failed, and why.
    pub unpublished: Mutex<BTreeMap<PathBuf, String>>,
    /// The status in the metrics file, and the id of the last job that had ended by then. Writers hold its lock.
    pub in_metrics: Mutex<Option<(Status, Option<u64>)>>,
}

impl Context {
    pub fn new(Parts { driver, host, schedulers, store, sources }: Parts, observer: Observer) -> Self {
        Self {
            driver,
            host,
            schedulers,
            store,
            sources,
            observer,
            live: Live::default(),
            keeper: Keeper::default(),
            unpublished: Mutex::default(),
            in_metrics: Mutex::default(),
        }
    }

    /// The settings in force. While they have a mistake, each has its last good value.
    pub fn usable_settings(&self) -> Settings {
        sources::in_force(self.sources.loaded_settings())
    }

    /// Why `reboot` counts as "never" whatever the settings say, in words that follow "because".
    pub fn reboot_ban(&self) -> Option<String> {
        sources::reboot_ban(&self.sources.loaded_settings())
    }

    /// Why the reboot guard may not outlast a reboot. Without it, a layout that fails would reboot the host at every boot.
    pub fn guard_would_be_lost(&self) -> Option<String> {
        let folder = self.store.paths().state.display();
        match self.store.is_state_in_memory() {
            Ok(false) => None,
            Ok(true) => Some(format!("{folder} is in memory, so migd would forget the reboot, and could loop")),
            Err(error) => Some(error.to_string()),
        }
    }
}
