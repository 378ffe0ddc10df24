//! A request that spares kubelet and the pods' devices, with the daemon's plan for it.

use super::allocations::Allocations;
use super::daemon::Daemon;
use super::older_daemon;
use crate::kube::cluster::pods::summary;
use crate::model::{Fault, FaultKind, Plan, Request, Status};

/// What the agent would apply, and what that would do.
pub struct Proposal {
    pub request: Request,
    pub plan: Plan,
    pub allocations: Allocations,
    /// The daemon cannot be told to leave kubelet running.
    stops_kubelet: bool,
}

impl Proposal {
    pub async fn new(
        daemon: &mut Daemon<'_>,
        plain: Request,
        kubelet_unit: &str,
        allocations: Allocations,
        status: &Status,
    ) -> Result<Self, Fault> {
        let (keep_running, allocated) = (vec![kubelet_unit.to_owned()], allocations.for_request());
        let request = Request { keep_running, allocated, ..plain.clone() };
        let planned = daemon.plan(&request).await;
        // Release 0.1.0 knows neither option. Any other cause is refused a second time.
        daemon.is_older = planned.as_ref().is_err_and(|fault| fault.kind == FaultKind::InvalidArgs);
        if !daemon.is_older {
            return Ok(Self { request, plan: planned?, allocations, stops_kubelet: false });
        }
        let mut request = plain;
        let plan = older_daemon::plan(daemon, &mut request, kubelet_unit, &allocations, status).await?;
        let stops_kubelet = older_daemon::stops_kubelet(&request, &plan, kubelet_unit);
        Ok(Self { request, plan, allocations, stops_kubelet })
    }

    /// The pods that kubelet may end if the job restarts it while the device plugin is paused.
    pub fn harmed_by_kubelet_stop(&self) -> Option<String> {
        summary(self.allocations.pods().filter(|_| self.stops_kubelet).cloned())
    }
}
