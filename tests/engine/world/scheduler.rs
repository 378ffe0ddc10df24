//! A scheduler, as far as the engine can tell. The tests of kubelet and of Slurm use the real ones.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use migd::host::RunningUnit;
use migd::model::{Fault, FaultKind, Holder, Observation, Request, Settings};
use migd::scheduler::{Answer, Question, Scheduler, Site, SteeringUnits, Update};

use super::trace::Trace;

/// How a scheduler behaves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// As kubelet: a restart of its unit harms every pod.
    Pods,
    /// As Slurm with the integration off: it objects while it is in service, and any change harms every job.
    Jobs,
    /// As Slurm with the integration on.
    SteeredJobs,
}

#[derive(Default)]
pub struct SchedulerState {
    /// `None` where no scheduler runs the node.
    pub manner: Option<Manner>,
    /// From a device's UUID to its holder's name.
    pub given: BTreeMap<String, String>,
    pub is_down: bool,
    pub is_drained: bool,
}

#[derive(Clone)]
pub struct FakeScheduler {
    trace: Arc<Trace>,
    state: Arc<Mutex<SchedulerState>>,
}

impl FakeScheduler {
    pub fn new(trace: Arc<Trace>) -> Self {
        Self { trace, state: Arc::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, SchedulerState> {
        self.state.lock().unwrap()
    }

    fn is(&self, manner: Manner) -> bool {
        self.state().manner == Some(manner)
    }
}

impl Scheduler for FakeScheduler {
    fn name(&self) -> &'static str {
        "the scheduler"
    }

    fn is_here(&self, _site: Site<'_>) -> bool {
        self.state().manner.is_some()
    }

    fn ask(&self, _site: Site<'_>, question: Question<'_>, observation: &Observation) -> Result<Answer, Fault> {
        let closes = matches!(question, Question::Close(_));
        self.trace.record(if closes { "ask to close" } else { "ask" }.to_owned());
        let mut state = self.state();
        if state.is_down {
            return Err(Fault::new(FaultKind::Vetoed, "it is down"));
        }
        state.is_drained |= closes;
        let has_pods = state.manner == Some(Manner::Pods);
        let holder = if has_pods { Holder::Pod } else { Holder::SlurmJob };
        Ok(Answer {
            allocated: state.given.iter().map(|(uuid, name)| (uuid.clone(), vec![holder(name.clone())])).collect(),
            offered: observation.gpus.iter().map(|gpu| gpu.address).collect(),
            is_open: !state.is_drained,
            objection: (!has_pods && !state.is_drained).then(|| Fault::new(FaultKind::Vetoed, "it is in service")),
            ..Answer::default()
        })
    }

    fn reads_gpus(&self) -> bool {
        !self.is(Manner::Pods)
    }

    fn steering_units(&self, _settings: &Settings) -> Option<SteeringUnits> {
        self.is(Manner::SteeredJobs).then(|| SteeringUnits { close: "close".into(), update: "update".into() })
    }

    fn is_steered_by(&self, request: &Request) -> bool {
        request.steered && self.is(Manner::Pods)
    }

    fn harm_to_all(&self, clients: &[RunningUnit]) -> Option<String> {
        let harms = !self.is(Manner::Pods) || clients.iter().any(|unit| unit.name == "kubelet.service");
        harms.then(|| "the job would upset its scheduler".to_owned())
    }

    fn drains(&self, _answer: &Answer, holder: &Holder) -> bool {
        holder.is_scheduled()
    }

    fn update(&self, _site: Site<'_>, when: Update) -> Vec<String> {
        self.trace.record(format!("update {when:?}"));
        self.state().is_drained &= when == Update::Withheld;
        Vec::new()
    }
}
