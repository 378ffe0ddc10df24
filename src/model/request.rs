//! A request to plan or apply.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{GpuRef, RebootPolicy, SelfTestOptions, SmallChange};

/// What to plan or apply, and how.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    /// A name or an inline layout. May be empty if `document` holds one layout.
    pub layout: String,
    /// The text of a layout file.
    pub document: Option<String>,
    /// That file's name, so that a refusal can say where in it the mistake is.
    pub document_name: Option<String>,
    /// A change to what the host has, in place of a named layout.
    pub small_change: Option<SmallChange>,
    /// Tests `gpus` and puts them back as they were, in place of a named layout.
    pub selftest: Option<SelfTestOptions>,
    /// If not empty, only these GPUs are selected.
    pub gpus: Vec<GpuRef>,
    /// `None` follows the `reboot` setting.
    pub reboot: Option<RebootPolicy>,
    pub mode_only: bool,
    /// With `mode_only`: the whole layout is saved, so the next boot makes its instances.
    pub defer_instances: bool,
    pub skip_reset: bool,
    pub persist: bool,
    pub manage_clients: bool,
    pub expect_plan: Option<String>,
    pub wait_idle: Option<Duration>,
    /// Units that this job leaves running, although they are clients.
    pub keep_running: Vec<String>,
    /// From the UUID of a MIG device or a GPU to whom a scheduler has given it. It is busy even with no process on it.
    pub allocated: BTreeMap<String, String>,
}

impl Request {
    pub fn new(layout: impl Into<String>) -> Self {
        Self {
            layout: layout.into(),
            document: None,
            document_name: None,
            small_change: None,
            selftest: None,
            gpus: Vec::new(),
            reboot: None,
            mode_only: false,
            defer_instances: false,
            skip_reset: false,
            persist: true,
            manage_clients: true,
            expect_plan: None,
            wait_idle: None,
            keep_running: Vec::new(),
            allocated: BTreeMap::new(),
        }
    }

    /// A request that names no layout.
    pub fn small(change: SmallChange) -> Self {
        Self { small_change: Some(change), ..Self::new("") }
    }
}
