//! What the engine asks of a scheduler, and what it answers.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;

use crate::host::{Host, RunningUnit};
use crate::model::{Allocations, Fault, Finding, Gpu, Holder, Observation, PciAddress, Request, Settings};
use crate::store::{Choice, Store};

/// The host that a scheduler is looked for on.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub host: &'a dyn Host,
    pub store: &'a Store,
    pub settings: &'a Settings,
}

/// Who asks a scheduler, and for what. A job's questions end early once its flag is set.
#[derive(Clone, Copy)]
pub enum Question<'a> {
    /// A reader asks how the node stands.
    Read,
    /// A job asks how the node stands.
    Check(&'a AtomicBool),
    /// A job has the scheduler start no new work on the node, and then asks the same.
    Close(&'a AtomicBool),
}

/// How a node stands with its scheduler.
#[derive(Debug, Clone, Default)]
pub struct Answer {
    pub allocated: Allocations,
    /// The GPUs whose new instances the scheduler would hand out.
    pub offered: BTreeSet<PciAddress>,
    /// Whether it may give a device away at any moment, so that this answer does not last.
    pub is_open: bool,
    /// Why no device may change unless the scheduler is steered.
    pub objection: Option<Fault>,
    /// What a change of devices leaves for the administrator to do, unless the scheduler is steered.
    pub chore: Option<String>,
    /// Why no device may change even if the scheduler is steered. It has then not closed the node.
    pub refusal: Option<Fault>,
    /// Why it could not serve a pool with `slurm-shard`.
    pub unready_for_shards: Option<Fault>,
    /// The name of its work on the node, where it knows of work that has no device and no process.
    pub running: Option<String>,
    /// The clients that must not be stopped under its work.
    pub keep_running: Vec<String>,
    pub warnings: Vec<String>,
    /// What `doctor` shows.
    pub findings: Vec<Finding>,
}

/// What a request would change.
pub struct Intent<'a> {
    pub layout: &'a str,
    pub observation: &'a Observation,
    pub saved: &'a Choice,
    /// The GPUs that would be left with something other than the saved choice.
    pub departing: Vec<&'a Gpu>,
}

/// The units through which migd steers a scheduler. A plan lists them.
pub struct SteeringUnits {
    pub close: String,
    pub update: String,
}

/// When a scheduler hears of the devices that a job has left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Update {
    /// The job waits for it.
    Now,
    /// The job does not wait, because no boot may depend on a controller.
    Later,
    /// The job has changed devices and may touch no unit.
    Withheld,
}

/// A scheduler. To steer it is to close the node before a change and to tell it of the new devices afterwards.
/// Without that, migd cannot keep the scheduler's list of devices true. Every method may block, and none for ever.
pub trait Scheduler: Send + Sync {
    fn name(&self) -> &'static str;

    /// Whether it really runs this node. This is asked at every change, so it must be cheap where it does not.
    fn is_here(&self, site: Site<'_>) -> bool;

    /// Asks it about the devices of `observation`.
    fn ask(&self, site: Site<'_>, question: Question<'_>, observation: &Observation) -> Result<Answer, Fault>;

    /// Whether another process reads the GPUs for an answer, so that a job must close its driver session meanwhile.
    fn reads_gpus(&self) -> bool {
        false
    }

    /// The units through which migd steers it, if the settings have it do so.
    fn steering_units(&self, _settings: &Settings) -> Option<SteeringUnits> {
        None
    }

    /// Whether the caller steers it, and names its holders in the request.
    fn is_steered_by(&self, _request: &Request) -> bool {
        false
    }

    /// Why a request is refused whoever holds a device, if it is.
    fn veto(&self, _site: Site<'_>, _intent: &Intent<'_>) -> Option<Fault> {
        None
    }

    /// How a job that stops `clients` would harm work whose devices do not change. Asked only if it is not steered.
    fn harm_to_all(&self, clients: &[RunningUnit]) -> Option<String>;

    /// Whether a holder is work that ends by itself on a closed node, so that a job waits for it unasked.
    fn drains(&self, _answer: &Answer, _holder: &Holder) -> bool {
        false
    }

    /// Tells it of the devices and reopens the node, where migd steers it. Returns warnings.
    fn update(&self, _site: Site<'_>, _when: Update) -> Vec<String> {
        Vec::new()
    }
}
