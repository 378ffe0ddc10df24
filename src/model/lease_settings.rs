//! The `[leases]` table of the settings.

use std::collections::BTreeMap;
use std::time::Duration;

use humantime_serde::Serde;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use strum::{Display, EnumString, VariantNames};

use super::{LeaseName, MONITOR_UNITS, ParseError};

/// The word that lifts a limit.
pub const NO_LIMIT: &str = "none";

/// The rules of leases.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct LeaseSettings {
    /// The largest share of one user, in sevenths of a GPU.
    #[serde(deserialize_with = "unless_empty")]
    pub max_slices_per_user: Option<Limit<u32>>,
    /// The longest lease, and the length of one that names none.
    #[serde(deserialize_with = "unless_empty")]
    pub max_time: Option<Limit<Serde<Duration>>>,
    pub on_overdue: OnOverdue,
    /// The time from SIGTERM to SIGKILL.
    #[serde(with = "humantime_serde")]
    pub grace: Duration,
    /// Whether only its owner may open a lease's devices.
    pub private: bool,
    /// The monitors that may be restarted when they keep an ended lease's instance.
    pub restart: Vec<String>,
    /// The exceptions, by user name.
    pub users: BTreeMap<String, UserSettings>,
}

/// One user's exceptions to [`LeaseSettings`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct UserSettings {
    #[serde(deserialize_with = "unless_empty")]
    pub max_slices_per_user: Option<Limit<u32>>,
    #[serde(deserialize_with = "unless_empty")]
    pub max_time: Option<Limit<Serde<Duration>>>,
    pub on_overdue: Option<OnOverdue>,
    /// The lease names that nobody else may take.
    pub names: Vec<LeaseName>,
}

/// What becomes of the work of a lease whose time is up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[derive(SerializeDisplay, DeserializeFromStr, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
#[strum(parse_err_ty = ParseError, parse_err_fn = ParseError::not_one_of::<Self>)]
pub enum OnOverdue {
    Keep,
    /// It is stopped once a request waits for its room.
    Stop,
}

/// A limit as the settings give it. [`NO_LIMIT`] is `Limit(None)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limit<T>(pub Option<T>);

/// The limits that hold for one user.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UserLimits {
    pub max_slices: Option<u32>,
    pub max_time: Option<Duration>,
    pub on_overdue: OnOverdue,
}

impl LeaseSettings {
    /// A user's own limits, or else the general ones. Root has only its own.
    pub fn limits(&self, uid: u32, user: &str) -> UserLimits {
        let (own, general) = (self.users.get(user), (uid != 0).then_some(self));
        let max_slices = own.and_then(|it| it.max_slices_per_user).or(general.and_then(|it| it.max_slices_per_user));
        let max_time = own.and_then(|it| it.max_time).or(general.and_then(|it| it.max_time));
        UserLimits {
            max_slices: max_slices.and_then(|limit| limit.0),
            max_time: max_time.and_then(|limit| limit.0).map(Serde::into_inner),
            on_overdue: own.and_then(|it| it.on_overdue).or(general.map(|it| it.on_overdue)).unwrap_or(OnOverdue::Keep),
        }
    }

    /// The users for whom a lease name is kept.
    pub fn keepers_of(&self, name: &LeaseName) -> Vec<&str> {
        self.users.iter().filter(|(_, own)| own.names.contains(name)).map(|(user, _)| user.as_str()).collect()
    }
}

impl Default for LeaseSettings {
    fn default() -> Self {
        Self {
            max_slices_per_user: None,
            max_time: None,
            on_overdue: OnOverdue::Keep,
            grace: Duration::from_secs(5 * 60),
            private: true,
            restart: MONITOR_UNITS.map(String::from).to_vec(),
            users: BTreeMap::new(),
        }
    }
}

impl<T> Limit<T> {
    /// The setting for a limit of this value.
    pub fn set(value: impl Into<T>) -> Option<Self> {
        Some(Self(Some(value.into())))
    }
}

impl<T: Serialize> Serialize for Limit<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(value) => value.serialize(serializer),
            None => serializer.serialize_str(NO_LIMIT),
        }
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Limit<T> {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        unless_word(value, NO_LIMIT).map(Self)
    }
}

/// Reads a value that a later file may unset with an empty string.
fn unless_empty<'de, D: Deserializer<'de>, T: DeserializeOwned>(value: D) -> Result<Option<T>, D::Error> {
    unless_word(value, "")
}

fn unless_word<'de, D: Deserializer<'de>, T: DeserializeOwned>(value: D, word: &str) -> Result<Option<T>, D::Error> {
    match serde_json::Value::deserialize(value)? {
        value if value == word => Ok(None),
        value => serde_json::from_value(value).map_err(serde::de::Error::custom),
    }
}
