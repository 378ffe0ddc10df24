//! What every stored JSON file has: a name, and its own format version.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A stored JSON file. Its version rises whenever an earlier migd would misread it.
pub trait Format: Serialize + DeserializeOwned + Default + Clone + PartialEq {
    const FILE: &str;
    const VERSION: u32;

    /// Reads the text of this version or an earlier one.
    fn parse(text: &str, _version: u32) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }
}
