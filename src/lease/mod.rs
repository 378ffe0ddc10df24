//! Leases and their queue. docs/reference/leases.md has the promises, and docs/development/leases.md the design.
//!
//! [`queue`] decides everything, with no I/O. The [`Keeper`] stores what it has decided and answers the callers. `tasks`
//! make the calls to the driver and the host, outside the keeper's lock.

mod files;
mod inbox;
mod journal;
mod keeper;
pub mod queue;
mod records;
mod site;
mod tasks;
pub mod usage;
pub mod view;

pub use inbox::Receipt;
pub use keeper::{Jobs, Keeper, Outlook, Work};
pub use site::Site;
