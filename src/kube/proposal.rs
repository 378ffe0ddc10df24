//! A request that spares kubelet and the pods' devices, with the daemon's plan for it.

use super::allocations::Allocations;
use super::daemon::Daemon;
use super::devices::Devices;
use super::pods::summary;
use crate::model::{Fault, FaultKind, Plan, Request};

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
        devices: &Devices,
    ) -> Result<Self, Fault> {
        let (keep_running, allocated) = (vec![kubelet_unit.to_owned()], allocations.for_request());
        let request = Request { keep_running, allocated, ..plain.clone() };
        match daemon.plan(&request).await {
            Ok(plan) => Ok(Self { request, plan, allocations, stops_kubelet: false }),
            // Release 0.1.0 knows neither option. Any other cause is refused a second time.
            Err(fault) if fault.kind == FaultKind::InvalidArgs => {
                Self::for_older_daemon(daemon, plain, kubelet_unit, allocations, devices).await
            }
            Err(fault) => Err(fault),
        }
    }

    /// Does in the agent what the two options would have the daemon do, as far as that is possible.
    async fn for_older_daemon(
        daemon: &mut Daemon<'_>,
        mut request: Request,
        kubelet_unit: &str,
        allocations: Allocations,
        devices: &Devices,
    ) -> Result<Self, Fault> {
        let mut plan = daemon.plan(&request).await?;
        let is_kubelet = |unit: &String| unit.trim_end_matches(".service") == kubelet_unit.trim_end_matches(".service");
        let units = &plan.units;
        let mut involved = units.before.iter().chain(&units.stop).chain(&units.refresh).chain(&units.after);
        request.manage_clients = !involved.all(is_kubelet);
        let stops_kubelet = request.manage_clients && units.stop.iter().any(is_kubelet);

        plan.blockers.extend(allocations.blockers(&plan, devices));
        // Only these steps have been checked against the pods' devices.
        request.expect_plan = Some(plan.digest.clone());
        Ok(Self { request, plan, allocations, stops_kubelet })
    }

    /// The pods that kubelet may end if the job restarts it while the device plugin is paused.
    pub fn harmed_by_kubelet_stop(&self) -> Option<String> {
        summary(self.allocations.pods().filter(|_| self.stops_kubelet).cloned())
    }
}
