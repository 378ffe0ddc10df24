//! A job as it is stored: enough to undo or finish it without the process that began it.

use serde::{Deserialize, Serialize};

use super::choice::{Choice, Wants};
use crate::model::JobKind;

/// The state of a stored job. docs/development/jobs.md has the diagram.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum JobState {
    /// The `before` units run, or the job waits. No client has stopped and no GPU has changed.
    Preparing,
    /// Clients may be down, and the GPUs may be anywhere between `old` and `target`. Saving the choice commits it.
    Changing,
    /// The target is verified, and its services start. Saving the choice commits it.
    StartingServices,
    /// The target is verified. Only a job that saves no choice needs this to commit.
    Verified,
    /// The GPUs are on their way back to `old`.
    RollingBack,
    /// migd has asked for a reboot, and the next boot finishes the job.
    Rebooting,
    /// The old instances are back, and a pending mode waits for someone to reboot.
    Parked,
}

impl JobState {
    /// Whether a job may go from this state to `next`: the arrows of the diagram.
    pub(super) fn leads_to(self, next: Self) -> bool {
        use JobState::*;
        matches!(
            (self, next),
            (Preparing, Changing)
                | (Changing, Changing | StartingServices | Verified | RollingBack | Rebooting | Parked)
                | (StartingServices, Verified | RollingBack)
                | (Rebooting, Changing | RollingBack)
                | (RollingBack, RollingBack | Parked)
        )
    }
}

/// A job in `intent.json`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: u64,
    pub kind: JobKind,
    pub state: JobState,
    pub layout: String,
    pub requested_by: String,
    pub started_usec: u64,
    pub boot_id: String,
    /// What the selected GPUs held before.
    pub old: Wants,
    pub target: Wants,
    /// What to save once the target is verified.
    pub choice: Option<Choice>,
    /// What was saved before, in a job that `undo` may reverse. It has no entries if nothing was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaces: Option<Choice>,
    /// What is left of an earlier job that waits for a reboot, once this one has taken effect.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub still_parked: Option<Box<JobRecord>>,
    pub permissions: Permissions,
    /// The clients to start again.
    pub stopped: Vec<String>,
    /// The `after` units that have yet to run.
    pub after: Vec<String>,
    #[serde(default, skip_serializing_if = "DueServices::is_empty")]
    pub services: DueServices,
}

/// The services that a job has to start once their instances are there.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DueServices {
    /// Those that it has stopped, with their dependents and triggers. They start again after a rollback too.
    pub stopped: Vec<String>,
    /// The enabled ones that did not run, and get a new instance.
    pub new: Vec<String>,
}

impl DueServices {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn all(&self) -> impl Iterator<Item = &String> {
        self.stopped.iter().chain(self.new.iter().filter(|unit| !self.stopped.contains(unit)))
    }

    pub fn add(&mut self, more: Self) {
        add_units(&mut self.stopped, more.stopped);
        add_units(&mut self.new, more.new);
    }
}

/// Adds to a list the units that it does not have yet.
pub fn add_units(units: &mut Vec<String>, more: impl IntoIterator<Item = String>) {
    for unit in more {
        if !units.contains(&unit) {
            units.push(unit);
        }
    }
}

impl JobRecord {
    /// The job with no unit left to start or run.
    pub fn without_units(self) -> Self {
        Self { stopped: Vec::new(), after: Vec::new(), services: DueServices::default(), ..self }
    }

    /// The job as it waits for a reboot, joined with what is left of an earlier one: one boot finishes both.
    pub fn into_parked(mut self) -> Self {
        if let Some(earlier) = self.still_parked.take() {
            if earlier.layout != self.layout {
                self.layout = format!("{}; {}", earlier.layout, self.layout);
            }
            self.old.extend(earlier.old);
            self.target.extend(earlier.target);
            // The earlier job's choice was rebuilt on this one's, and so holds both.
            self.choice = earlier.choice.or(self.choice);
        }
        Self { state: JobState::Parked, ..self }
    }
}

/// What a job is allowed to do. The same limits apply to its rollback and its recovery.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permissions {
    pub manage_clients: bool,
    pub reset: bool,
    /// Clients that it may not stop.
    pub keep_running: Vec<String>,
}

impl Default for Permissions {
    fn default() -> Self {
        Self { manage_clients: true, reset: true, keep_running: Vec::new() }
    }
}
