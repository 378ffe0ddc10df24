//! What a job's request, or else the settings, say about a reboot.

use crate::host::{Host, Work, WorkKind};
use crate::model::{Holder, RebootPolicy, Request, Requester, Settings};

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

    /// Whether this work does not hold a reboot: it is the caller's own login, or a pod that the caller has judged.
    pub fn overlooks(&self, work: &Work) -> bool {
        match work.kind {
            WorkKind::Login(uid) => self.login == Some(uid),
            WorkKind::Pod => self.working_pods.is_some(),
            WorkKind::SlurmStep | WorkKind::Container => false,
        }
    }
}
