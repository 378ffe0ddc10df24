//! Where a card sits.

use std::fmt;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::ParseError;

/// A PCI address. Unlike an index, it stays put when another card goes missing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        f.pad(&format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
    }
}

impl FromStr for PciAddress {
    type Err = ParseError;

    /// Takes the forms that lspci (`65:00.0`), sysfs and nvidia-smi (`00000000:65:00.0`) print.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parse = || {
            let (slot, function) = text.trim().split_once('.')?;
            let mut parts = slot.rsplitn(3, ':');
            Some(Self {
                function: hex(function, 7)? as u8,
                device: hex(parts.next()?, 0x1f)? as u8,
                bus: hex(parts.next()?, 0xff)? as u8,
                domain: parts.next().map_or(Some(0), |domain| hex(domain, u32::MAX))?,
            })
        };
        parse().ok_or_else(|| ParseError::new(text, "a PCI address such as 0000:65:00.0"))
    }
}

/// Hexadecimal digits with no sign, up to `max`.
pub(super) fn hex(digits: &str, max: u32) -> Option<u32> {
    let unsigned = digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    u32::from_str_radix(digits, 16).ok().filter(|value| unsigned && *value <= max)
}
