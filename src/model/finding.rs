//! What `migctl doctor` finds.

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

/// How much a finding matters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum Severity {
    Ok,
    Warning,
    Error,
    /// A word that a later release added.
    #[serde(other)]
    Unknown,
}

/// One result of `migctl doctor`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub severity: Severity,
    pub message: String,
    pub remedy: Option<String>,
}

impl Finding {
    pub fn ok(check: &str, message: impl Into<String>) -> Self {
        Self { check: check.to_owned(), severity: Severity::Ok, message: message.into(), remedy: None }
    }

    pub fn warning(check: &str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, remedy: Some(remedy.into()), ..Self::ok(check, message) }
    }

    pub fn error(check: &str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { severity: Severity::Error, ..Self::warning(check, message, remedy) }
    }
}
