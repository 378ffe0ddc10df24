//! The saved choice as one operation sees it. It is loaded once, so that every step works from the same.

use crate::model::Fault;
use crate::store::{Choice, Store};

/// The content of `selected.toml`, or why it cannot be read.
#[derive(Debug, Clone)]
pub struct SavedChoice {
    /// Empty if nothing is saved, or if the file cannot be read.
    choice: Choice,
    exists: Result<bool, Fault>,
}

impl SavedChoice {
    pub fn load(store: &Store) -> Self {
        match store.choice() {
            Ok(choice) => Self::of(choice),
            Err(error) => Self { choice: Choice::default(), exists: Err(error.into()) },
        }
    }

    pub fn of(choice: Option<Choice>) -> Self {
        Self { exists: Ok(choice.is_some()), choice: choice.unwrap_or_default() }
    }

    /// The choice, `None` if nothing is saved, or why the file cannot be read.
    pub fn get(&self) -> Result<Option<&Choice>, Fault> {
        self.exists.clone().map(|exists| exists.then_some(&self.choice))
    }

    /// The choice, or one that manages no GPU. It is for steps that must go on although the file is damaged.
    pub fn or_empty(&self) -> &Choice {
        &self.choice
    }
}
