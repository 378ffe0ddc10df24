//! The one word for how a host stands.

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr, VariantArray};

/// The state of a host. docs/reference/failures.md explains each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[derive(Serialize, Deserialize, Display, IntoStaticStr, VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum HostState {
    Unmanaged,
    Ready,
    Applying,
    Drifted,
    RebootRequired,
    NoDriver,
    Degraded,
    Failed,
    /// A word that a later release added.
    #[serde(other)]
    Unknown,
}

impl HostState {
    pub fn is_healthy(self) -> bool {
        matches!(self, Self::Ready | Self::Unmanaged)
    }
}
