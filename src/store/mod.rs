//! The stored formats and their migrations, synced atomic files, and the lock.
//!
//! Anyone may read through a [`Store`]. Only a [`StateGuard`] changes the state.

mod atomic;
mod choice;
mod choice_file;
mod disk;
mod error;
mod files;
mod followed_label;
mod format;
mod guard;
mod history;
mod job_record;
mod last_answer;
mod last_change;
mod lease_record;
mod ledger;
mod ledger_v1;
mod maintenance;
mod names;
mod owned;
mod reboots;
mod record;
mod resolve;
mod selftest;
mod state;
mod state_format;
mod usage;
mod volatile;
mod watched_clients;

pub use atomic::replace_file;
pub use choice::{Choice, Configured, SavedEntry, Wants};
pub use disk::{Disk, Lock, RealDisk};
pub use error::StoreError;
pub use files::{Loaded, LockKind, Marker, Paths, Store};
pub use followed_label::FollowedLabel;
pub use format::Format;
pub use guard::StateGuard;
pub use history::History;
pub use job_record::{DueServices, JobRecord, JobState, Permissions, add_units};
pub use last_answer::{LastAnswer, LastAnswers};
pub use last_change::LastChange;
pub use lease_record::{Device, Ending, Identity, LeaseRecord, Lifetime, Owner, Spare, Stage, Stop, Waiter};
pub use ledger::{Lasting, Ledger, LedgerLock, Waiting};
pub use maintenance::MaintenanceRecord;
pub use names::{NamePart, NameRecord};
pub use reboots::Reboots;
pub use record::Record;
pub use state::{Failure, FailureCause, PendingUnits, State};
pub use usage::{Charge, UsageDay, UsageFile};
