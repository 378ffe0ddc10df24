//! What every JSON file in the state folder has in common: a name, and a format version of its own.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A JSON file in the state folder. Its version rises whenever an earlier migd would misread it.
pub trait Format: Serialize + DeserializeOwned + Default + Clone + PartialEq {
    const FILE: &str;
    const VERSION: u32;

    /// Reads the text of this version or an earlier one.
    fn parse(text: &str, _version: u32) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }
}
