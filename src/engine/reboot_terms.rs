//! What a job's request, or else the settings, say about a reboot, and what holds one.

use super::context::Context;
use super::processes::redact;
use crate::host::{Host, Work, WorkKind};
use crate::model::{Gpu, Holder, Observation, Process, RebootPolicy, Request, Requester, Settings, Viewer, join};
use crate::scheduler::Answer;

/// When a job may reboot, and which of the host's work does not count against that.
#[derive(Debug, Clone)]
pub struct RebootTerms {
    pub policy: RebootPolicy,
    /// The pods that the caller says are work. If there is such a list, no other pod is, unless it holds a device.
    pub working_pods: Option<Vec<String>>,
    /// Whoever the request says has a device.
    pub named_holders: Vec<Holder>,
    /// The user who asked, if they did so from a login.
    login: Option<u32>,
}

impl RebootTerms {
    /// The terms of a job that migd began by itself.
    pub fn of_settings(settings: &Settings) -> Self {
        Self { policy: settings.reboot, working_pods: None, named_holders: Vec::new(), login: None }
    }

    /// The terms of a requested job. Call it at once, because the caller's process need not wait for the job.
    pub fn of_request(host: &dyn Host, settings: &Settings, request: &Request, by: &Requester) -> Self {
        Self {
            policy: request.reboot.unwrap_or(settings.reboot),
            working_pods: request.working_pods.clone(),
            named_holders: request.allocated.values().cloned().map(Holder::Named).collect(),
            login: by.pid.and_then(|pid| host.login_of(pid)),
        }
    }

    /// The terms that a request would have on a node with no pods left. Only a request that judges the pods, and that
    /// allows a reboot, has them.
    pub fn after_drain(settings: &Settings, request: &Request) -> Option<Self> {
        let policy = request.reboot.unwrap_or(settings.reboot);
        (request.working_pods.is_some() && policy != RebootPolicy::Never).then(|| Self {
            policy,
            working_pods: Some(Vec::new()),
            ..Self::of_settings(settings)
        })
    }

    /// What on the host holds a reboot, if anything does. `gpu_user` is any process that will still be on a GPU.
    pub fn obstacle(
        &self,
        context: &Context,
        observation: &Observation,
        gpu_user: Option<Process>,
        answers: &[&Answer],
    ) -> Option<String> {
        if self.policy != RebootPolicy::Always
            && let Some(work) = self.running_work(&*context.host, observation, gpu_user, answers)
        {
            return Some(format!("work is running: {work}"));
        }
        if let Some(reason) = context.guard_would_be_lost() {
            return Some(reason);
        }
        match context.host.inhibitors() {
            Ok(inhibitors) if inhibitors.is_empty() => None,
            Ok(inhibitors) => Some(format!("shutdown is inhibited by {}", join(inhibitors, ", "))),
            Err(fault) => Some(fault.message),
        }
    }

    /// Names one piece of work that a reboot would end, if there is any.
    fn running_work(
        &self,
        host: &dyn Host,
        observation: &Observation,
        gpu_user: Option<Process>,
        answers: &[&Answer],
    ) -> Option<String> {
        let name = |mut process: Process| {
            redact(host, &Viewer::Anyone, [&mut process]);
            process.to_string()
        };
        if let Some(lease) = observation.gpus.iter().flat_map(Gpu::leases).find(|lease| lease.pid.is_some()) {
            return Some(lease.to_string());
        }
        if let Some(process) = gpu_user {
            return Some(name(process));
        }
        let scheduled = answers.iter().flat_map(|answer| answer.allocated.values().flatten());
        if let Some(holder) = scheduled.chain(&self.named_holders).next() {
            return Some(format!("{holder}, which holds a device"));
        }
        if let Some(work) = answers.iter().find_map(|answer| answer.running.clone()) {
            return Some(work);
        }
        if let Some(pod) = self.working_pods.iter().flatten().next() {
            return Some(format!("pod {}; drain the node", pod.escape_debug()));
        }
        let Work { process, kind } = host.work().into_iter().find(|work| !self.overlooks(work))?;
        Some(match kind {
            WorkKind::Login(uid) => format!("{}, from a login of uid {uid}", name(process)),
            _ => name(process),
        })
    }

    /// Whether this work does not hold a reboot: it is the caller's own login, or a pod that the caller has judged.
    fn overlooks(&self, work: &Work) -> bool {
        match work.kind {
            WorkKind::Login(uid) => self.login == Some(uid),
            WorkKind::Pod => self.working_pods.is_some(),
            WorkKind::SlurmStep | WorkKind::Container => false,
        }
    }
}
