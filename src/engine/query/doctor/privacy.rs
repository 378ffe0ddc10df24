//! The doctor's findings about who can take a lease, and who can open one.

use crate::engine::context::Context;
use crate::model::{Finding, Gpu, GuardedGpu, Observation, Settings};
use crate::store::Choice;

/// A host without a pool has none.
pub fn privacy_findings(
    context: &Context,
    observation: &Observation,
    settings: &Settings,
    saved: &Choice,
) -> Vec<Finding> {
    let pools: Vec<&Gpu> = observation.gpus.iter().filter(|gpu| saved.has_pool(gpu)).collect();
    if pools.is_empty() {
        return Vec::new();
    }
    let mut findings = vec![privacy(context, &pools, settings)];
    if pools.iter().any(|gpu| !saved.serves_slurm(gpu)) && context.host.lacks_polkit() {
        let message = "polkit is not installed, so only root can take a lease";
        findings.push(Finding::warning("polkit", message, "install the package polkitd, or polkit"));
    }
    for name in settings.leases.users.keys().filter(|name| context.host.lacks_user(name)) {
        let message = format!("[leases.users] has limits for {name:?}, which is no account on this host");
        findings.push(Finding::warning("lease-users", message, "correct the name, or make the account"));
    }
    findings
}

/// Tests what is in force.
fn privacy(context: &Context, pools: &[&Gpu], settings: &Settings) -> Finding {
    if !settings.leases.private {
        return Finding::ok("privacy", "every user can open every lease, as `[leases] private = false` asks");
    }
    let pools: Vec<GuardedGpu> = pools.iter().filter_map(|gpu| GuardedGpu::of(gpu, |it| it.lease.is_none())).collect();
    match (context.driver)(settings).check_access(&pools) {
        Ok(()) => Finding::ok("privacy", "a user with no lease can open none of a pool's devices"),
        Err(fault) => {
            let (cause, next) = fault.message.split_once("; ").unwrap_or((&fault.message, "see `journalctl -u migd`"));
            Finding::error("privacy", cause, next)
        }
    }
}
