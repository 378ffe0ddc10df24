//! Changes that start from what the host has, and so name no layout.

use std::fmt;
use std::str::FromStr;

use super::{Binding, MemorySize, ParseError, ProfileName, check_instance_name};

/// What a request asks for in place of a layout.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SmallChange {
    /// Brings each GPU back to its own saved choice.
    Reapply,
    /// Returns to the instances and the saved choice from before the last change.
    Undo,
    /// Adds one MIG device, with a name if there is one.
    Add(NewDevice, Option<Binding>),
    /// Removes one.
    Remove(InstanceName),
    /// Gives the instance of this name another profile.
    Resize(String, NewDevice),
    /// Reapplies, and starts what maintenance has stopped.
    EndMaintenance,
}

/// The kind of MIG device to add.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NewDevice {
    Profile(ProfileName),
    Memory(MemorySize),
}

impl FromStr for NewDevice {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        MemorySize::parse(text).map_or_else(|| text.parse().map(Self::Profile), |size| size.map(Self::Memory))
    }
}

impl fmt::Display for NewDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Profile(profile) => profile.fmt(f),
            Self::Memory(size) => size.fmt(f),
        }
    }
}

/// A MIG device as a user names it: by its UUID, by its name in the layout, or as any of a profile.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum InstanceName {
    Uuid(String),
    Name(String),
    Profile(ProfileName),
}

impl FromStr for InstanceName {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let is_id = |id: &str| id.len() >= 32 && id.bytes().all(|byte| byte.is_ascii_graphic());
        match text.trim().split_once('-') {
            Some((prefix, id)) if prefix.eq_ignore_ascii_case("MIG") && is_id(id) => {
                Ok(Self::Uuid(format!("MIG-{id}")))
            }
            _ if check_instance_name(text).is_ok() => Ok(Self::Name(text.to_owned())),
            _ => text.parse().map(Self::Profile).map_err(|ParseError { expected, .. }| {
                ParseError::new(text, format!("a name, a whole UUID that starts with MIG-, or {expected}"))
            }),
        }
    }
}

impl fmt::Display for InstanceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uuid(text) | Self::Name(text) => f.write_str(text),
            Self::Profile(profile) => profile.fmt(f),
        }
    }
}
