//! What every part of the engine works with: the driver, the host, the files, and what its threads share.

use std::sync::Arc;

use super::events::Event;
use super::live::Live;
use super::sources::Sources;
use crate::gpu::Driver;
use crate::host::Host;
use crate::lease::Inventory;
use crate::model::{RebootPolicy, Settings};
use crate::store::Store;

/// Makes a driver. `driver-root` and the timeouts can change between jobs.
pub type DriverFactory = Box<dyn Fn(&Settings) -> Arc<dyn Driver> + Send + Sync>;
/// Hears of each event, on the job's own thread.
pub type Observer = Box<dyn Fn(Event) + Send + Sync>;

/// What an engine is made of.
pub struct Parts {
    pub driver: DriverFactory,
    pub host: Arc<dyn Host>,
    pub store: Store,
    pub sources: Box<dyn Sources>,
}

/// The engine's parts, and the state that its threads share.
pub struct Context {
    pub driver: DriverFactory,
    pub host: Arc<dyn Host>,
    pub store: Store,
    pub sources: Box<dyn Sources>,
    pub observer: Observer,
    pub live: Live,
    pub inventory: Inventory,
}

impl Context {
    pub fn new(Parts { driver, host, store, sources }: Parts, observer: Observer) -> Self {
        Self { driver, host, store, sources, observer, live: Live::default(), inventory: Inventory::default() }
    }

    /// The settings, or as much of them as is sound. A typo must not cost the saved layout, nor bring another
    /// layout or a reboot.
    pub fn usable_settings(&self) -> Settings {
        let cautious = |_| Settings { layout: None, reboot: RebootPolicy::Never, ..self.sources.salvaged_settings() };
        self.sources.settings().unwrap_or_else(cautious)
    }
}
