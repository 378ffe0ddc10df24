//! The agent's request together with the daemon's plan for it. The request keeps kubelet running, and marks the pods'
//! devices as held.

use super::allocations::Allocations;
use super::daemon::Daemon;
use crate::model::{Fault, Plan, Request};

/// What the agent would apply, and what that would do.
pub struct Proposal {
    pub request: Request,
    pub plan: Plan,
    pub allocations: Allocations,
}

impl Proposal {
    pub async fn new(
        daemon: &mut Daemon<'_>,
        plain: Request,
        kubelet_unit: &str,
        allocations: Allocations,
    ) -> Result<Self, Fault> {
        let (keep_running, allocated) = (vec![kubelet_unit.to_owned()], allocations.for_request());
        let request = Request { keep_running, allocated, steered: true, ..plain };
        Ok(Self { plan: daemon.plan(&request).await?, request, allocations })
    }
}
