//! Values that are words in files, JSON and D-Bus.

use serde::de::{Deserialize, DeserializeOwned, Deserializer};
use strum::VariantNames;

/// Text that is not the value it should be.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct ParseError {
    pub text: String,
    /// What was expected, with an example or a suggestion.
    pub expected: String,
}

impl ParseError {
    pub fn new(text: &str, expected: impl Into<String>) -> Self {
        Self { text: text.to_owned(), expected: expected.into() }
    }

    /// The error for a word that an enum lacks.
    pub fn not_one_of<T: VariantNames>(text: &str) -> Self {
        Self::new(text, format!("one of {}", T::VARIANTS.join(", ")))
    }
}

/// Reads a list without the items that only a later release understands.
pub(super) fn known_items<'de, D: Deserializer<'de>, T: DeserializeOwned>(list: D) -> Result<Vec<T>, D::Error> {
    let items = Vec::<serde_json::Value>::deserialize(list)?;
    Ok(items.into_iter().filter_map(|item| serde_json::from_value(item).ok()).collect())
}

/// A truth value in the words of YAML 1.1 or of Go, which are what nvidia-mig-parted takes.
pub(crate) fn parse_boolean(text: &str) -> Result<bool, ParseError> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "off" | "0" => Ok(false),
        _ => Err(ParseError::new(text, "true or false")),
    }
}
