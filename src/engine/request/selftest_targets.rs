//! What a self-test amounts to for the clients, and for the processes on its GPUs.

use super::target::{Target, Targets, gpu_fault, present};
use crate::model::{Entry, Fault, FaultKind, GpuRef, Layout, Observation, Remedy, Selector, SelfTestOptions, Want};
use crate::plan;

/// What stands in the place of a layout's name.
pub const NAME: &str = "(selftest)";

/// Targets that disturb as much as the test will, so that their plan finds its clients and its blockers: each
/// destroys every instance, and changes the mode if the test does.
pub fn stand_ins(observation: &Observation, gpus: &[GpuRef], options: SelfTestOptions) -> Result<Targets, Fault> {
    if gpus.is_empty() {
        return Err(Fault::new(FaultKind::InvalidArgs, "name at least one GPU to test").advise(Remedy::ListGpus));
    }
    let any =
        Layout { name: NAME.to_owned(), entries: vec![Entry { selector: Selector::default(), want: Want::Keep }] };
    let mut targets = Targets::new();
    for address in plan::select(&any, gpus, observation)?.wants.into_keys() {
        let Some(mig) = &present(observation, address)?.mig else { continue };
        if mig.pending != mig.enabled {
            let fault = Fault::new(FaultKind::Busy, "a change of its MIG mode is pending").advise(Remedy::Reboot);
            return Err(gpu_fault(observation, address, fault));
        }
        let want = match plan::room(mig).into_keys().next() {
            _ if mig.enabled && options.mode => Want::Disabled,
            Some(profile) if mig.enabled && mig.instances.is_empty() => Want::Fill(profile),
            _ => Want::Placed(Vec::new()),
        };
        targets.insert(address, Target::stored(want));
    }
    Ok(targets)
}
