//! The settings and the stored files, as one query sees them.

use crate::engine::context::Context;
use crate::engine::leases;
use crate::engine::saved::SavedChoice;
use crate::model::{Fault, LeaseList, Settings};
use crate::store::{History, Loaded, Reboots, State, StoreError};

/// One load of each file, which the status and `doctor` then share.
pub struct Files {
    pub settings: Result<Settings, Fault>,
    pub choice: SavedChoice,
    pub state: Loaded<State>,
    pub history: Loaded<History>,
    /// Why `reboot-guard.json` cannot be read.
    pub reboots_error: Option<StoreError>,
    pub leases: Result<LeaseList, StoreError>,
    /// Why this boot's `ledger.json` was passed over.
    pub ledger_damage: Option<StoreError>,
}

impl Files {
    /// Loads the other files. `state` comes from the caller, who knows whether its running job still has a process.
    pub fn load(context: &Context, state: Loaded<State>) -> Self {
        let (ledger, ledger_damage) = context.store.ledger_with_damage(|| context.host.boot_id().unwrap_or_default());
        Self {
            settings: context.sources.settings(),
            choice: SavedChoice::load(&context.store),
            state,
            history: context.store.load(),
            reboots_error: context.store.load::<Reboots>().unreadable,
            leases: ledger.and_then(|ledger| leases::list_of(context, &ledger)),
            ledger_damage,
        }
    }
}
