//! Ways to name a GPU.

use std::fmt;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::pci_address::hex;
use super::{ParseError, PciAddress};

/// One GPU, as a user names it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub enum GpuRef {
    /// The position among all GPUs of the host, in PCI order.
    Index(u32),
    Address(PciAddress),
    Uuid(String),
}

impl fmt::Display for GpuRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::Address(address) => address.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
        }
    }
}

impl FromStr for GpuRef {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let word = text.trim().to_ascii_lowercase();
        let is_uuid = |id: &&str| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        if let Some(id) = word.strip_prefix("gpu-").filter(is_uuid) {
            return Ok(Self::Uuid(format!("GPU-{id}")));
        }
        if word.starts_with("mig-") {
            return Err(ParseError::new(text, "a GPU but a MIG device; give its GPU's UUID (GPU-...)"));
        }
        word.parse().map(Self::Index).or_else(|_| word.parse().map(Self::Address)).map_err(|_| {
            ParseError::new(
                text,
                "a GPU index (0), PCI address (0000:65:00.0) or UUID (GPU-...); `migctl status` lists them",
            )
        })
    }
}

/// A kind of GPU.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub enum Filter {
    /// PCI ids as NVML packs them: the device in the high half, the vendor in the low.
    PciId { device: u32, subsystem: Option<u32> },
    /// Part of a product name, in any case.
    Product(String),
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PciId { device, subsystem: None } => write!(f, "0x{device:08X}"),
            Self::PciId { device, subsystem: Some(id) } => write!(f, "0x{device:08X}:0x{id:08X}"),
            Self::Product(part) => part.fmt(f),
        }
    }
}

impl FromStr for Filter {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let word = text.trim().to_ascii_lowercase();
        if let Some(device) = unprefixed_id(&word) {
            return Ok(Self::PciId { device, subsystem: None });
        }
        if word.contains(char::is_alphanumeric) && !word.starts_with("0x") && !word.contains(char::is_control) {
            return Ok(Self::Product(text.trim().to_owned()));
        }
        let id = |part: &str| {
            hex(part.strip_prefix("0x").unwrap_or(part), u32::MAX)
                .ok_or_else(|| ParseError::new(text, "a PCI id such as 0x20B210DE, or part of a product name"))
        };
        let (device, subsystem) = match word.split_once(':') {
            Some((device, subsystem)) => (id(device)?, Some(id(subsystem)?)),
            None => (id(&word)?, None),
        };
        if device <= 0xffff {
            return Err(ParseError::new(text, format!("a whole PCI id; did you mean 0x{device:04X}{NVIDIA:04X}?")));
        }
        if device & 0xffff != NVIDIA {
            return Err(ParseError::new(text, format!("an NVIDIA PCI id, which ends in {NVIDIA:04X}")));
        }
        if subsystem.is_some_and(|id| (1..=0xffff).contains(&id)) {
            return Err(ParseError::new(text, "a PCI id with a whole subsystem id, such as 0x20B210DE:0x146310DE"));
        }
        Ok(Self::PciId { device, subsystem })
    }
}

const NVIDIA: u32 = 0x10de;

/// An NVIDIA id as lspci prints it (`10de:20b2`), without its `0x`, or turned into decimal by a YAML tool.
fn unprefixed_id(word: &str) -> Option<u32> {
    let is_whole = |id: &u32| id & 0xffff == NVIDIA && *id > 0xffff;
    match word.strip_prefix("10de:") {
        Some(device) => hex(device, 0xffff).map(|device| device << 16 | NVIDIA).filter(is_whole),
        None => word.parse().ok().filter(is_whole).or_else(|| hex(word, u32::MAX).filter(is_whole)),
    }
}
