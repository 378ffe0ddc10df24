//! Observe, plan, act, read back. An apply, a rollback, a boot and a crash recovery all run this.

use std::collections::{BTreeMap, BTreeSet};

use super::blockers::{in_use, present};
use super::events::id;
use super::job::Job;
use crate::gpu::DriverErrorKind;
use crate::model::{Fault, FaultKind, Gpu, Mig, Observation, PciAddress, Phase, PlacedInstance, Step, Want};
use crate::plan;

#[derive(Debug, Clone)]
pub struct Target {
    pub want: Want,
    pub hints: Vec<PlacedInstance>,
}

pub type Targets = BTreeMap<PciAddress, Target>;

/// Why a GPU is not at its target.
#[derive(Debug, Clone)]
pub enum Miss {
    Error(Fault),
    /// Every call succeeded and the mode is still wrong. A reboot may help.
    Mode(Fault),
    /// Every call succeeded and the instances are still wrong.
    Instances(Fault),
}

#[derive(Debug, Default)]
pub struct Misses(pub BTreeMap<PciAddress, Miss>);

impl Misses {
    pub fn any_error(&self) -> bool {
        self.0.values().any(|miss| matches!(miss, Miss::Error(_)))
    }

    pub fn wrong_modes(&self) -> BTreeSet<PciAddress> {
        self.0.iter().filter(|(_, miss)| matches!(miss, Miss::Mode(_))).map(|(address, _)| *address).collect()
    }

    pub fn faults(&self) -> impl Iterator<Item = &Fault> {
        self.0.values().map(|(Miss::Error(fault) | Miss::Mode(fault) | Miss::Instances(fault))| fault)
    }
}

/// Several faults as one, of the first one's kind.
pub fn combine<'a>(faults: impl IntoIterator<Item = &'a Fault>) -> Option<Fault> {
    faults.into_iter().fold(None, |all: Option<Fault>, fault| match all {
        Some(all) if all.message.contains(&fault.message) => Some(all),
        Some(all) => Some(Fault::new(all.kind, format!("{all}\n{fault}"))),
        None => Some(fault.clone()),
    })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// The first miss, or a cancel, ends it.
    AllOrNothing,
    /// One GPU's miss does not stop the others. Nor does a cancel: there is no good layout to go back to.
    EachGpu,
    /// Likewise, within the one phase.
    RollBack,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Mode,
    Instances,
}

/// A readback that disagrees with a reported success is tried once more.
const ATTEMPTS: usize = 2;

impl Job<'_> {
    /// Starts from `self.observation`, and leaves there the read that it judged by.
    pub fn converge(&mut self, targets: &Targets, manner: Manner, may_reset: bool) -> Misses {
        let mut run = Run { job: self, open: targets.clone(), misses: Misses::default(), manner };
        run.stage(Stage::Mode, Phase::SetMode);
        run.fail_pending_modes();
        let stuck = run.wrong_modes();
        let reset_note =
            if may_reset && !stuck.is_empty() { run.reset(&stuck) } else { "the reset was skipped".to_owned() };
        for address in run.wrong_modes() {
            let message = format!("the MIG mode has not changed, although the driver accepted it, and {reset_note}");
            let fault = Fault::new(FaultKind::Mismatch, message).within(label(&run.job.observation, address));
            run.misses.0.insert(address, Miss::Mode(fault));
            run.open.remove(&address);
        }
        if manner == Manner::AllOrNothing && !run.misses.0.is_empty() {
            return run.misses;
        }
        run.stage(Stage::Instances, Phase::SetInstances);
        run.verify();
        run.misses
    }
}

struct Run<'r, 'e> {
    job: &'r mut Job<'e>,
    /// The GPUs still being worked on.
    open: Targets,
    misses: Misses,
    manner: Manner,
}

impl Run<'_, '_> {
    fn enter(&mut self, phase: Phase) {
        if self.manner != Manner::RollBack && !self.open.is_empty() {
            self.job.enter(phase);
        }
    }

    fn fail(&mut self, address: PciAddress, fault: Fault) {
        self.misses.0.insert(address, Miss::Error(fault));
        self.open.retain(|other, _| *other != address && self.manner != Manner::AllOrNothing);
    }

    fn observe(&mut self) {
        if let Err(fault) = self.job.observe_again() {
            self.open.clone().into_keys().for_each(|address| self.fail(address, fault.clone()));
        }
    }

    fn stage(&mut self, stage: Stage, phase: Phase) {
        for _ in 0..ATTEMPTS {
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
                return;
            }
            self.enter(phase);
            for (address, steps) in work {
                if self.open.contains_key(&address)
                    && let Err(fault) = self.execute(address, &steps)
                {
                    self.fail(address, fault);
                }
            }
            if stage == Stage::Instances {
                self.enter(Phase::Verify);
            }
            if !self.open.is_empty() {
                self.observe();
            }
        }
    }

    fn gpu(&self, address: PciAddress) -> Result<Gpu, Fault> {
        let mut gpu = present(&self.job.observation, address)?.clone();
        self.job.overlook_pending(&mut gpu);
        Ok(gpu)
    }

    fn steps(&self, address: PciAddress, target: &Target, stage: Stage) -> Result<Vec<Step>, Fault> {
        let gpu = self.gpu(address)?;
        if stage == Stage::Mode && !mode_is_wrong(&gpu, &target.want) {
            return Ok(Vec::new());
        }
        let mut plan = plan::plan_gpu(&gpu, &target.want, &target.hints)?;
        if !plan.blockers.is_empty() {
            return Err(in_use(&plan.blockers, &self.job.report.layout));
        }
        if stage == Stage::Mode {
            let mode = plan.steps.iter().position(|step| matches!(step, Step::SetMode { .. }));
            plan.steps.truncate(mode.map_or(0, |position| position + 1));
        }
        Ok(plan.steps)
    }

    fn execute(&mut self, address: PciAddress, steps: &[Step]) -> Result<(), Fault> {
        let place = label(&self.job.observation, address);
        for (done, step) in steps.iter().enumerate() {
            self.job.check_deadline()?;
            if self.manner == Manner::AllOrNothing {
                self.job.check_cancel()?;
            }
            self.job.announce(format!("{place}: {step}"));
            let Err(error) = self.job.change(address, step) else {
                let job = self.job.report.id;
                tracing::info!(message_id = id::GPU_CHANGED, migd_job = job, migd_gpu = %address, "{place}: {step}");
                continue;
            };
            // A step can fail because an earlier one only claimed to work. That is a readback to retry.
            let earlier = steps.get(..done).unwrap_or_default();
            if error.kind != DriverErrorKind::SessionLost && !earlier.is_empty() && self.job.observe().is_ok() {
                let mig = self.job.observation.gpu(address).and_then(|gpu| gpu.mig.as_ref());
                if mig.is_some_and(|mig| had_no_effect(earlier, mig)) {
                    return Ok(());
                }
            }
            let fault = Fault::from(error).within(&place);
            return Err(self.explain(fault, &[address], matches!(step, Step::SetMode { .. })));
        }
        Ok(())
    }

    fn explain(&mut self, fault: Fault, addresses: &[PciAddress], for_reset: bool) -> Fault {
        if fault.kind != FaultKind::InUse {
            return fault;
        }
        let gpus: Vec<&Gpu> = addresses.iter().filter_map(|address| self.job.observation.gpu(*address)).collect();
        let (fault, holders) = self.job.engine.explain_in_use(fault, &gpus, for_reset, &self.job.report.layout);
        self.job.report.blockers = holders;
        fault
    }

    fn wrong_modes(&self) -> Vec<PciAddress> {
        let is_wrong = |address, want| self.gpu(address).is_ok_and(|gpu| mode_is_wrong(&gpu, want));
        self.open
            .iter()
            .filter(|(address, target)| is_wrong(**address, &target.want))
            .map(|(address, _)| *address)
            .collect()
    }

    /// Where only the pending mode is wrong, a reset or a reboot would bring that about.
    fn fail_pending_modes(&mut self) {
        for address in self.wrong_modes() {
            let enabled = self.gpu(address).ok().and_then(|gpu| gpu.mig).map(|mig| mig.enabled);
            if self.open.get(&address).is_some_and(|target| enabled == Some(target.want.enabled())) {
                let message =
                    "the driver will not cancel a pending change of MIG mode; see `nvidia-smi -q` and `dmesg`";
                let fault = Fault::new(FaultKind::Driver, message).within(label(&self.job.observation, address));
                self.fail(address, fault);
            }
        }
    }

    /// Returns what to say of the reset if the mode is still wrong.
    fn reset(&mut self, stuck: &[PciAddress]) -> String {
        self.job.announce(format!("reset {}", super::join(stuck, ", ")));
        let outcome = self.job.reset(stuck);
        self.observe();
        let Err(error) = outcome else { return "a reset did not help".to_owned() };
        let still = self.wrong_modes();
        let gpus: Vec<&Gpu> = still.iter().filter_map(|address| self.job.observation.gpu(*address)).collect();
        // nvidia-smi words its refusals in many ways, and a GPU that is merely held must never cause a reboot.
        let is_held = error.kind == DriverErrorKind::InUse
            || (error.kind != DriverErrorKind::Unsupported
                && self
                    .job
                    .engine
                    .holders(&gpus)
                    .iter()
                    .any(|holder| !super::blockers::is_cooperative(&holder.process)));
        if is_held || error.kind == DriverErrorKind::NoPermission {
            let kind = if is_held { FaultKind::InUse } else { FaultKind::NoPermission };
            let fault = Fault::new(kind, format!("cannot reset {}: {error}", super::join(&still, ", ")));
            let fault = self.explain(fault, &still, true);
            still.into_iter().for_each(|address| self.fail(address, fault.clone()));
        }
        format!("the reset failed ({error})")
    }

    fn verify(&mut self) {
        self.enter(Phase::Verify);
        for (address, target) in self.open.clone() {
            match self.gpu(address).map(|gpu| plan::differences(&gpu, &target.want)) {
                Ok(differences) if differences.is_empty() => {}
                Ok(differences) => {
                    let message = format!("the driver reported success twice, but {}", differences.join("; "));
                    let fault = Fault::new(FaultKind::Mismatch, message).within(label(&self.job.observation, address));
                    self.misses.0.insert(address, Miss::Instances(fault));
                }
                Err(fault) => self.fail(address, fault),
            }
        }
    }
}

fn mode_is_wrong(gpu: &Gpu, want: &Want) -> bool {
    gpu.mig.as_ref().is_some_and(|mig| mig.enabled != want.enabled() || mig.pending != want.enabled())
}

fn had_no_effect(done: &[Step], mig: &Mig) -> bool {
    let at = |start: u32| mig.instances.iter().find(|instance| instance.placement.start == start);
    done.iter().any(|step| match step {
        Step::CreateInstance { placement, .. } => at(placement.start).is_none(),
        Step::DestroyInstance { profile, start } => at(*start).is_some_and(|instance| instance.profile == *profile),
        // Ids are reused, but no plan creates the width that it destroys.
        Step::DestroyCompute { profile, start, id } => at(*start).is_some_and(|instance| {
            instance.profile == profile.gpu_instance()
                && instance.compute.iter().any(|compute| compute.id == *id && compute.slices == profile.width())
        }),
        Step::SetMode { .. } | Step::CreateCompute { .. } => false,
    })
}

pub fn label(observation: &Observation, address: PciAddress) -> String {
    match observation.gpu(address) {
        Some(gpu) => format!("GPU {} ({address})", gpu.index),
        None => format!("GPU {address}"),
    }
}

/// What these GPUs hold now, exactly.
pub fn snapshot(
    observation: &Observation,
    addresses: impl IntoIterator<Item = PciAddress>,
) -> BTreeMap<PciAddress, Want> {
    let held = |mig: &Mig| if mig.enabled { Want::Placed(mig.placed()) } else { Want::Disabled };
    addresses.into_iter().filter_map(|address| Some((address, held(observation.gpu(address)?.mig.as_ref()?)))).collect()
}
