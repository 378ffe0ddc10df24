//! Observe, plan, act, read back. An apply, a rollback, a boot, a repair and a recovery all run this.

use std::collections::BTreeSet;
use std::time::Duration;

use super::gpu_failures::{GpuFailureKind, GpuFailures};
use super::state::Job;
use super::step::{StepsMade, execute, name_holders};
use crate::engine::kind::Strategy;
use crate::engine::processes::{fabric_manager_runs, in_use, open_handles};
use crate::engine::request::target::{Target, Targets, gpu_fault, present};
use crate::gpu::DriverErrorKind;
use crate::model::{Fault, FaultKind, Gpu, PciAddress, Phase, Remedy, Step, Want, join};

/// How often a stage runs at most: a readback that disagrees with a reported success is tried once more.
const ATTEMPTS: usize = 2;
/// The pauses before more tries at a GPU that something unseen holds. They are uneven, to miss a poller's beat.
const HELD_PAUSES_MS: [u64; 4] = [70, 230, 450, 830];

/// Brings GPUs to their targets. It starts from the job's latest read, and leaves there the read that it judged by.
pub fn converge(job: &mut Job<'_>, targets: &Targets, strategy: Strategy) -> GpuFailures {
    let mut pass = Pass { job, open: targets.clone(), held: BTreeSet::new(), failed: GpuFailures::default(), strategy };
    pass.job.gpus.prepare_mode_changes(&pass.wrong_modes());
    pass.set_modes();
    pass.job.gpus.end_mode_changes();
    if strategy != Strategy::AllOrNothing || pass.failed.is_empty() {
        pass.repeat(Stage::Instances);
        pass.verify();
    }
    pass.failed
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Mode,
    Instances,
}

struct Pass<'p, 'e> {
    job: &'p mut Job<'e>,
    /// The GPUs still being worked on.
    open: Targets,
    /// Those that the driver calls in use, with no process to be seen.
    held: BTreeSet<PciAddress>,
    failed: GpuFailures,
    strategy: Strategy,
}

impl Pass<'_, '_> {
    /// Sets each mode, and answers one that stays wrong with more tries and then a reset.
    fn set_modes(&mut self) {
        self.repeat(Stage::Mode);
        for pause in HELD_PAUSES_MS {
            let is_held = self.wrong_modes().iter().any(|address| self.held.contains(address));
            if !is_held || self.job.host().holding_module().is_some() {
                break;
            }
            std::thread::sleep(Duration::from_millis(pause));
            self.attempt(Stage::Mode);
        }
        self.fail_pending_modes();
        let stuck = self.wrong_modes();
        if stuck.is_empty() {
            return;
        }
        let reset = if self.job.record.permissions.reset { self.reset(&stuck) } else { "the reset was skipped".into() };
        for address in self.wrong_modes() {
            let (kind, fault) = self.wrong_mode(address, &reset);
            self.failed.add(address, kind, gpu_fault(self.job.observation(), address, fault));
            self.open.remove(&address);
        }
    }

    fn repeat(&mut self, stage: Stage) {
        for _ in 0..ATTEMPTS {
            if !self.attempt(stage) {
                break;
            }
        }
    }

    /// Plans, acts and reads back once. Says whether there was anything to do.
    fn attempt(&mut self, stage: Stage) -> bool {
        // Every GPU is planned before any is touched, which catches a misfit that the mode change revealed.
        let mut work = Vec::new();
        for (address, target) in self.open.clone() {
            match self.steps(address, &target, stage) {
                Ok(steps) if steps.is_empty() => {}
                Ok(steps) => work.push((address, steps)),
                Err(fault) => self.fail(address, fault),
            }
        }
        if work.is_empty() || self.open.is_empty() {
            return false;
        }
        self.enter(if stage == Stage::Mode { Phase::SetMode } else { Phase::SetInstances });
        for (address, steps) in work {
            if self.open.contains_key(&address) {
                match execute(self.job, address, &steps, self.strategy) {
                    Ok(StepsMade::All) => _ = self.held.remove(&address),
                    Ok(StepsMade::UntilHeld) => _ = self.held.insert(address),
                    Err(fault) => self.fail(address, fault),
                }
            }
        }
        if stage == Stage::Instances {
            self.enter(Phase::Verify);
        }
        if !self.open.is_empty() {
            self.observe();
        }
        true
    }

    fn steps(&self, address: PciAddress, target: &Target, stage: Stage) -> Result<Vec<Step>, Fault> {
        let gpu = self.gpu(address)?;
        if stage == Stage::Mode && !mode_is_wrong(&gpu, &target.want) {
            return Ok(Vec::new());
        }
        let mut plan = target.plan(&gpu)?;
        if self.job.holders.force || self.strategy == Strategy::RollBack {
            plan.blockers.retain(|blocker| !blocker.holder.is_scheduled());
        }
        if !plan.blockers.is_empty() {
            return Err(in_use(self.job.host(), &plan.blockers, &self.job.report.layout));
        }
        if stage == Stage::Mode {
            let mode = plan.steps.iter().position(|step| matches!(step, Step::SetMode { .. }));
            plan.steps.truncate(mode.map_or(0, |position| position + 1));
        }
        Ok(plan.steps)
    }

    /// Fails the GPUs on which only the pending mode is wrong: a reset or a reboot would bring that about.
    fn fail_pending_modes(&mut self) {
        for address in self.wrong_modes() {
            let has_mode =
                |gpu: Gpu, want: &Want| gpu.mig.as_ref().is_some_and(|it| it.enabled == want.enabled_on(&gpu));
            if self.gpu(address).ok().zip(self.open.get(&address)).is_some_and(|(gpu, it)| has_mode(gpu, &it.want)) {
                let message =
                    "the driver will not cancel a pending change of MIG mode; see `nvidia-smi -q` and `dmesg`";
                self.fail(address, gpu_fault(self.job.observation(), address, Fault::new(FaultKind::Driver, message)));
            }
        }
    }

    /// Resets GPUs. Returns what to say of the reset where the mode is still wrong.
    fn reset(&mut self, stuck: &[PciAddress]) -> String {
        self.job.announce(format!("reset {}", join(stuck, ", ")));
        let outcome = self.job.gpus.reset(stuck);
        self.observe();
        let Err(error) = outcome else { return "a reset did not help".to_owned() };
        let (host, still) = (self.job.host(), self.wrong_modes());
        let gpus: Vec<&Gpu> = still.iter().filter_map(|address| self.job.observation().gpu(*address)).collect();
        // nvidia-smi words its refusals in many ways, and a process on the GPU must never cause a reboot.
        let in_the_way =
            if error.kind == DriverErrorKind::Unsupported { Vec::new() } else { open_handles(host, &gpus) };
        if !in_the_way.is_empty() || error.kind == DriverErrorKind::NoPermission {
            let kind = if in_the_way.is_empty() { FaultKind::NoPermission } else { FaultKind::InUse };
            let fault = Fault::new(kind, format!("cannot reset {}: {error}", join(&still, ", ")));
            let fault = name_holders(self.job, fault, &in_the_way);
            still.into_iter().for_each(|address| self.fail(address, fault.clone()));
        } else if host.has_nvswitch() && !fabric_manager_runs(host) {
            return format!(
                "the reset failed ({error}); without Fabric Manager, GPUs on an NVSwitch can only be reset together"
            );
        } else if error.kind == DriverErrorKind::InUse {
            self.held.extend(still);
        }
        format!("the reset failed ({error})")
    }

    fn wrong_mode(&self, address: PciAddress, reset: &str) -> (GpuFailureKind, Fault) {
        let mismatch =
            |cause: &str| Fault::new(FaultKind::Mismatch, format!("the MIG mode has not changed{cause}, and {reset}"));
        if !self.held.contains(&address) {
            return (GpuFailureKind::Mode, mismatch(", although the driver accepted it"));
        }
        match self.job.host().holding_module() {
            Some(module) => {
                let fault = mismatch(&format!(", because the {module} module holds the GPU"));
                let remedy = Remedy::UnloadModule { module };
                (GpuFailureKind::Mode, fault.and(format!("to avoid a reboot, {remedy}")).with_remedy(remedy))
            }
            None => {
                let hint = "it may be a kernel module, a monitor that polls, or a daemon that belongs in \
                            clients.extend-stop-for-mode";
                (
                    GpuFailureKind::HeldUnseen,
                    mismatch(", because something that migd cannot see holds the GPU").and(hint),
                )
            }
        }
    }

    fn verify(&mut self) {
        self.enter(Phase::Verify);
        for (address, target) in self.open.clone() {
            let gpu = match self.gpu(address) {
                Ok(gpu) => gpu,
                Err(fault) => {
                    self.fail(address, fault);
                    continue;
                }
            };
            target.renames(&gpu).warnings().for_each(|warning| self.job.warn(warning));
            let differences = target.differences(&gpu);
            if !differences.is_empty() {
                let message = format!("the driver reported success twice, but {}", differences.join("; "));
                let fault = gpu_fault(self.job.observation(), address, Fault::new(FaultKind::Mismatch, message));
                self.failed.add(address, GpuFailureKind::Instances, fault);
            }
        }
    }

    fn enter(&mut self, phase: Phase) {
        if self.strategy != Strategy::RollBack && !self.open.is_empty() {
            self.job.enter(phase);
        }
    }

    fn fail(&mut self, address: PciAddress, fault: Fault) {
        self.failed.add(address, GpuFailureKind::Error, fault);
        self.open.remove(&address);
        if self.strategy == Strategy::AllOrNothing {
            self.open.clear();
        }
    }

    fn observe(&mut self) {
        if let Err(fault) = self.job.observe_again() {
            self.open.clone().into_keys().for_each(|address| self.fail(address, fault.clone()));
        }
    }

    fn gpu(&self, address: PciAddress) -> Result<Gpu, Fault> {
        let mut gpu = present(self.job.observation(), address)?.clone();
        self.job.overlook_pending(&mut gpu);
        Ok(gpu)
    }

    fn wrong_modes(&self) -> Vec<PciAddress> {
        let is_wrong = |address: PciAddress, want| self.gpu(address).is_ok_and(|gpu| mode_is_wrong(&gpu, want));
        self.open
            .iter()
            .filter(|(address, target)| is_wrong(**address, &target.want))
            .map(|(address, _)| *address)
            .collect()
    }
}

fn mode_is_wrong(gpu: &Gpu, want: &Want) -> bool {
    gpu.mig.as_ref().is_some_and(|mig| mig.enabled != want.enabled_on(gpu) || mig.pending != want.enabled_on(gpu))
}
