//! `maintenance.json`: the GPUs that are in maintenance, and the units that wait for its end.

use serde::{Deserialize, Serialize};

use super::error::StoreError;
use super::files::{Marker, Store};
use super::format::Format;
use super::record::Record;
use crate::model::Maintenance;

/// The content of `maintenance.json`. The file exists only during maintenance.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MaintenanceRecord {
    #[serde(flatten)]
    pub terms: Maintenance,
    /// The clients to start at its end.
    pub clients: Vec<String>,
    /// The services to start at its end, with their dependents and triggers.
    pub services: Vec<String>,
}

impl Format for MaintenanceRecord {
    const FILE: &str = "maintenance.json";
    const VERSION: u32 = 1;
}

impl Record for MaintenanceRecord {
    const OUTLASTS_BOOT: bool = true;
}

impl Store {
    /// The maintenance that is under way. A file that cannot be read stands for all GPUs, with its fault as the reason.
    pub fn maintenance(&self) -> Option<MaintenanceRecord> {
        self.record().unwrap_or_else(|error| {
            let terms = Maintenance { reason: error.to_string(), ..Maintenance::default() };
            Some(MaintenanceRecord { terms, ..MaintenanceRecord::default() })
        })
    }

    /// Sets the marker that keeps the clients from starting if the whole host is in maintenance, and clears it if not.
    pub fn mark_maintenance(&self) -> Result<(), StoreError> {
        let is_due = self.maintenance().is_some_and(|record| record.terms.is_for_whole_host());
        if is_due { self.mark(Marker::Maintenance) } else { self.unmark(Marker::Maintenance) }
    }
}
