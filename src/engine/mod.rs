//! The job: its phases, rollback and recovery. Everything here blocks, and nothing knows D-Bus.

mod apply;
mod blockers;
mod boot;
mod choice;
mod converge;
mod doctor;
mod events;
mod job;
mod live;
mod proposal;
mod publish;
mod reboot;
mod recover;
mod repair;
mod setting;
mod sources;
mod status;
mod unattended;
mod upkeep;

use std::sync::Arc;

use crate::gpu::Driver;
use crate::host::Host;
use crate::model::{Fault, RebootPolicy, Settings, digest, join};
use crate::store::Store;
pub use events::Event;
use live::Live;
pub use live::busy;
pub use sources::{ConfigFolder, Sources};
pub use status::Reading;

pub type DriverFactory = Box<dyn Fn(&Settings) -> Arc<dyn Driver> + Send + Sync>;
pub type Observer = Box<dyn Fn(Event) + Send + Sync>;

/// What an engine is made of.
pub struct Parts {
    /// A factory, because `driver-root` and the timeouts can change between jobs.
    pub driver: DriverFactory,
    pub host: Arc<dyn Host>,
    pub store: Store,
    pub sources: Box<dyn Sources>,
}

/// Keeps nothing in memory that a restart would miss: the truth is the hardware and the store.
pub struct Engine {
    driver: DriverFactory,
    host: Arc<dyn Host>,
    store: Store,
    sources: Box<dyn Sources>,
    observer: Observer,
    live: Live,
}

impl Engine {
    pub fn new(Parts { driver, host, store, sources }: Parts, observer: Observer) -> Self {
        Self { driver, host, store, sources, observer, live: Live::default() }
    }

    pub fn check_settings(&self) -> Result<(), Fault> {
        self.sources.settings().map(drop)
    }

    /// A typo in the settings must not cost the saved layout, nor bring another layout or a reboot.
    pub fn usable_settings(&self) -> Settings {
        let cautious = |_| Settings { layout: None, reboot: RebootPolicy::Never, ..self.sources.salvaged_settings() };
        self.sources.settings().unwrap_or_else(cautious)
    }
}
