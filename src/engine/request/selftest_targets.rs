//! What a self-test amounts to for the clients, and for the processes on its GPUs.

use super::target::{Target, Targets, gpu_fault, label, present};
use crate::model::{Entry, Fault, FaultKind, GpuRef, Layout, Observation, Remedy, Selector, SelfTestOptions, Want};
use crate::plan;
use crate::selftest::tests_mode;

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
        let gpu = present(observation, address)?;
        let Some(mig) = &gpu.mig else { continue };
        if mig.pending != mig.enabled {
            let fault = Fault::new(FaultKind::Busy, "a change of its MIG mode is pending").advise(Remedy::Reboot);
            return Err(gpu_fault(observation, address, fault));
        }
        if !mig.enabled && gpu.mode_may_need_reboot() {
            let message = "MIG is off, and on a passed-through GPU turning it on may take a reboot; before the test";
            let remedy = Remedy::Apply { layout: "all-enabled".to_owned(), gpu: gpu.index };
            let fault = Fault::new(FaultKind::InvalidArgs, format!("{message}, {remedy}")).with_remedy(remedy);
            return Err(gpu_fault(observation, address, fault));
        }
        let want = match plan::room(mig).into_keys().next() {
            _ if mig.enabled && tests_mode(gpu, options.mode) => Want::Disabled,
            Some(profile) if mig.enabled && mig.instances.is_empty() => Want::Fill(profile),
            _ => Want::Placed(Vec::new()),
        };
        targets.insert(address, Target::stored(want));
    }
    Ok(targets)
}

/// A warning for each GPU of `targets` on which the checks of the mode were asked for, and are left out.
pub fn left_out(observation: &Observation, targets: &Targets, options: SelfTestOptions) -> Vec<String> {
    let tested = observation.gpus.iter().filter(|gpu| targets.contains_key(&gpu.address));
    let spared = tested.filter(|gpu| options.mode && !tests_mode(gpu, true));
    let reason = "it is passed through, and a change of its MIG mode could leave it needing a reboot";
    spared.map(|gpu| format!("the mode checks are left out on {}: {reason}", label(observation, gpu.address))).collect()
}
