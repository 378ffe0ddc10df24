//! Processes that use a GPU.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A process on a GPU. The driver gives the PID and the host fills in the rest.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub command: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    /// The name of `uid`. A job leaves it out, since the lookup may wait for the network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    pub unit: Option<String>,
    pub container: Option<String>,
    /// The UID of its Kubernetes pod.
    pub pod: Option<String>,
}

/// A process, told apart from any later one of this boot that has its PID.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// In clock ticks since the boot.
    pub start_time: u64,
}

impl Process {
    pub fn new(pid: u32) -> Self {
        Self { pid, ..Self::default() }
    }

    /// Whether it runs in a container that is no pod's.
    pub fn is_plain_container(&self) -> bool {
        self.container.is_some() && self.pod.is_none()
    }

    /// Whom it runs as, if that is known.
    pub fn owner(&self) -> Option<String> {
        self.user.clone().or(self.uid.map(|uid| format!("uid {uid}")))
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labelled =
            [("", &self.command), ("unit ", &self.unit), ("container ", &self.container), ("pod ", &self.pod)];
        // A process chooses its own name, so it must not reach a terminal unescaped.
        let details: Vec<String> = labelled
            .iter()
            .filter_map(|(label, value)| Some(format!("{label}{}", value.as_ref()?.escape_debug())))
            .collect();
        write!(f, "PID {}", self.pid)?;
        if details.is_empty() { Ok(()) } else { write!(f, " ({})", details.join(", ")) }
    }
}
