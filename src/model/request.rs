//! A request to plan or run a job.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{GpuRef, RebootPolicy, SelfTestOptions, SmallChange};

/// What a request asks for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    Layout(LayoutRequest),
    Small(SmallChange),
    /// Tests the GPUs, and puts them back as they were.
    SelfTest(SelfTestOptions),
    /// Stops the units of the GPUs, for this reason, and keeps them down.
    BeginMaintenance(String),
}

/// A layout to apply, and where to find it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LayoutRequest {
    /// A name or an inline layout. It may be empty if `document` holds one layout.
    pub name: String,
    /// The text of a layout file.
    pub document: Option<String>,
    /// That file's name, so that a refusal can say where in it the mistake is.
    pub document_name: Option<String>,
    pub mode_only: bool,
    /// With `mode_only`: the whole layout is saved, so the next boot makes its instances.
    pub defer_instances: bool,
}

impl LayoutRequest {
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

/// A change, with the options that every kind of job takes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    pub change: Change,
    /// If not empty, only these GPUs are selected.
    pub gpus: Vec<GpuRef>,
    /// `None` follows the `reboot` setting.
    pub reboot: Option<RebootPolicy>,
    pub skip_reset: bool,
    pub persist: bool,
    pub manage_clients: bool,
    pub expect_plan: Option<String>,
    pub wait_idle: Option<Duration>,
    /// Units that this job leaves running, although they are clients.
    pub keep_running: Vec<String>,
    /// From the UUID of a MIG device or a GPU to whoever holds it, even with no process on it.
    pub allocated: BTreeMap<String, String>,
    /// The pods that `if-idle` takes for work, where the caller can tell them from the node's own. `None` means all.
    pub working_pods: Option<Vec<String>>,
    /// The caller is the node agent: it closes the node and restarts the device plugin, and `allocated` has its pods.
    pub steered: bool,
    /// Overrides what a scheduler says. It never overrides a process, a lease or `allocated`.
    pub force: bool,
    /// For a plan that only compares a layout with the GPUs, so that no scheduler is asked. A job always asks.
    pub hardware_only: bool,
}

impl Request {
    /// A request for a named or inline layout, with the default options.
    pub fn new(layout: impl Into<String>) -> Self {
        LayoutRequest::new(layout).into()
    }

    pub fn small(change: SmallChange) -> Self {
        Change::Small(change).into()
    }

    /// The layout that it asks for, if it asks for one.
    pub fn layout(&self) -> Option<&LayoutRequest> {
        if let Change::Layout(layout) = &self.change { Some(layout) } else { None }
    }

    /// The text of its layout file, if it has one.
    pub fn document(&self) -> Option<&str> {
        self.layout()?.document.as_deref()
    }

    /// Whether it leaves it to migd to pick a device that nobody holds.
    pub fn picks_a_device(&self) -> bool {
        matches!(self.change, Change::Small(SmallChange::Remove(_)))
    }

    pub fn ends_maintenance(&self) -> bool {
        self.change == Change::Small(SmallChange::EndMaintenance)
    }

    pub fn is_mode_only(&self) -> bool {
        self.layout().is_some_and(|layout| layout.mode_only)
    }
}

impl From<Change> for Request {
    fn from(change: Change) -> Self {
        Self {
            change,
            gpus: Vec::new(),
            reboot: None,
            skip_reset: false,
            persist: true,
            manage_clients: true,
            expect_plan: None,
            wait_idle: None,
            keep_running: Vec::new(),
            allocated: BTreeMap::new(),
            working_pods: None,
            steered: false,
            force: false,
            hardware_only: false,
        }
    }
}

impl From<LayoutRequest> for Request {
    fn from(layout: LayoutRequest) -> Self {
        Change::Layout(layout).into()
    }
}
