//! Compares a driver with the planner and with the rules that the simulator infers.
//!
//! It knows only the driver's traits and the planner. It empties the GPUs that it is given and leaves them so, with
//! MIG on: stopping clients and putting the instances back are the job's.

mod compute;
mod instances;
mod modes;
mod rig;
mod slots;
mod timings;

use std::collections::BTreeMap;

use crate::gpu::Driver;
use crate::model::{Check, Fault, Gpu, Observation, PciAddress, SelfTest};
pub use rig::Watcher;
use rig::{Case, Rig, Stop};

/// The most failed cases that one check lists. A driver that fails everywhere would otherwise bury the other checks.
const MAX_FAILURES: usize = 10;

/// The other GPUs that have a pool, each with the starts of its fixed instances. Leases may change all else on them.
pub type Pools = BTreeMap<PciAddress, Vec<u32>>;

/// One check.
struct Rule {
    name: &'static str,
    /// What a pass shows.
    claim: &'static str,
    /// Lists the cases for an empty GPU with MIG on.
    cases: fn(&Gpu) -> Vec<Case>,
}

const INSTANCE_RULES: [Rule; 16] = [
    Rule {
        name: "profiles",
        claim: "the planner can use every listed profile and placement",
        cases: instances::profiles,
    },
    Rule {
        name: "placements",
        claim: "every profile is made and destroyed at every placement",
        cases: instances::placements,
    },
    Rule { name: "sets", claim: "the driver makes the sets that the planner accepts", cases: instances::sets },
    Rule { name: "starts", claim: "the driver refuses a start that it does not list", cases: instances::starts },
    Rule { name: "overlaps", claim: "the driver refuses instances that overlap", cases: instances::overlaps },
    Rule { name: "limits", claim: "the driver refuses what exceeds a limit or the engines", cases: instances::limits },
    Rule { name: "compute-sms", claim: "a whole compute instance gets every SM", cases: compute::sms },
    Rule {
        name: "compute-widths",
        claim: "the driver refuses the widths that the planner refuses",
        cases: compute::widths,
    },
    Rule {
        name: "compute-splits",
        claim: "the driver makes the splits that the planner accepts",
        cases: compute::splits,
    },
    Rule {
        name: "compute-limits",
        claim: "a full GPU instance refuses another compute instance",
        cases: compute::limits,
    },
    Rule {
        name: "compute-alignment",
        claim: "compute instances are aligned only after Ampere",
        cases: compute::alignment,
    },
    Rule {
        name: "compute-resplits",
        claim: "new compute instances fit beside those that stay",
        cases: compute::resplits,
    },
    Rule { name: "siblings", claim: "a change leaves the instance beside it alone", cases: instances::siblings },
    Rule { name: "uuids", claim: "an instance that is made again has the same UUID", cases: instances::uuids },
    Rule { name: "usage", claim: "an instance can be measured, and destroyed straight after", cases: instances::usage },
    Rule { name: "sessions", claim: "instances outlive the session that made them", cases: instances::sessions },
];

const MODE_RULES: [Rule; 4] = [
    Rule { name: "mode", claim: "MIG turns off and on", cases: modes::off_and_on },
    Rule {
        name: "mode-profiles",
        claim: "from R550, the same profiles are listed with MIG off",
        cases: modes::profiles,
    },
    Rule { name: "mode-instances", claim: "MIG stays on while an instance exists", cases: modes::with_instances },
    Rule {
        name: "mode-held",
        claim: "another client blocks a mode change only on Ampere, and it can be cancelled",
        cases: modes::held,
    },
];

/// Whether a test that is asked to turn MIG off and on does so on this GPU. On a passed-through Ampere GPU it does not,
/// because a mode that has once been pending there can leave the GPU unusable until a reboot.
pub fn tests_mode(gpu: &Gpu, is_asked: bool) -> bool {
    is_asked && !gpu.mode_may_need_reboot()
}

/// Tests each GPU in turn. Where [`tests_mode`] says so, or MIG is off, that includes changes of the mode.
///
/// The fault says why the test was cut short: the watcher ended it, a process came, or the driver went.
pub fn run(
    driver: &dyn Driver,
    gpus: &[PciAddress],
    pools: &Pools,
    test_mode: bool,
    watcher: Watcher<'_>,
) -> (SelfTest, Option<Fault>) {
    let mut rig = Rig::new(driver, watcher);
    let mut checks = Vec::new();
    let outcome = gpus.iter().enumerate().try_for_each(|(done, address)| {
        let before = rig.read_all()?;
        let gpu = rig.read_gpu(*address)?;
        let share = 1.0 / gpus.len() as f64;
        let mut test =
            GpuTest { rig: &mut rig, checks: &mut checks, pools, index: gpu.index, start: done as f64 * share, share };
        test.run(&gpu, test_mode, &before)
    });
    (SelfTest { checks, timings: rig.finish() }, outcome.err())
}

/// The test of one GPU.
struct GpuTest<'t, 'r> {
    rig: &'t mut Rig<'r>,
    checks: &'t mut Vec<Check>,
    pools: &'t Pools,
    index: u32,
    /// Its part of the whole test's progress.
    start: f64,
    share: f64,
}

impl GpuTest<'_, '_> {
    fn run(&mut self, gpu: &Gpu, test_mode: bool, before: &Observation) -> Result<(), Fault> {
        let is_on = gpu.mig.as_ref().is_some_and(|mig| mig.enabled);
        self.rig.select(gpu.address);
        self.rig.announce(format!("GPU {}: prepare", self.index), self.start);
        let empty = match self.rig.clear() {
            Ok(empty) => empty,
            Err(Stop::Halted(fault)) => return Err(fault),
            Err(Stop::Failed(why)) => {
                self.note(
                    if is_on { "cleanup" } else { "mode" },
                    false,
                    format!("{why}; the other checks were not run"),
                );
                return Ok(());
            }
        };
        let mode_rules: &[Rule] = if tests_mode(gpu, test_mode) || !is_on { &MODE_RULES } else { &[] };
        let rules = INSTANCE_RULES.iter().chain(mode_rules);
        let work: Vec<(&Rule, Vec<Case>)> = rules.map(|rule| (rule, (rule.cases)(&empty))).collect();
        self.share /= work.iter().map(|(_, cases)| cases.len()).sum::<usize>().max(1) as f64;
        for (rule, cases) in work {
            if !self.check(rule, cases)? {
                break;
            }
        }
        self.check_others(gpu.address, before)
    }

    /// Runs one check's cases. Says whether the GPU is empty again, so that the test can go on.
    fn check(&mut self, rule: &Rule, cases: Vec<Case>) -> Result<bool, Fault> {
        let (count, mut failures) = (cases.len(), 0);
        for Case { name, run } in cases {
            self.rig.announce(format!("GPU {}: {}: {name}", self.index, rule.name), self.start);
            self.start += self.share;
            if let Some(why) = Stop::failure(run(self.rig))? {
                failures += 1;
                if failures <= MAX_FAILURES {
                    self.note(rule.name, false, format!("{name}: {why}"));
                }
            }
            if let Some(why) = Stop::failure(self.rig.clear().map(drop))? {
                self.note("cleanup", false, format!("after {name}: {why}; the remaining checks were not run"));
                return Ok(false);
            }
        }
        match (failures, count) {
            (_, 0) => self.note(rule.name, true, "this board has no such case".to_owned()),
            (0, 1) => self.note(rule.name, true, rule.claim.to_owned()),
            (0, _) => self.note(rule.name, true, format!("{} ({count} cases)", rule.claim)),
            (..=MAX_FAILURES, _) => {}
            _ => self.note(rule.name, false, format!("and {} more of {count} cases", failures - MAX_FAILURES)),
        }
        Ok(true)
    }

    fn check_others(&mut self, tested: PciAddress, before: &Observation) -> Result<(), Fault> {
        let after = self.rig.read_all()?;
        let pools = self.pools;
        let held = |gpu: &Gpu| {
            let (mig, fixed) = (gpu.mig.as_ref()?, pools.get(&gpu.address));
            let mut instances = mig.placed();
            instances.retain(|instance| fixed.is_none_or(|starts| starts.contains(&instance.start)));
            Some((mig.enabled || fixed.is_some(), mig.pending || fixed.is_some(), instances))
        };
        let describe = |gpu: Option<&Gpu>| match gpu.map(held) {
            None => "cannot be read".to_owned(),
            Some(Some((true, _, instances))) => format!("holds {}", slots::spell(&instances)),
            Some(_) => "has MIG off".to_owned(),
        };
        let others = before.gpus.iter().filter(|gpu| gpu.address != tested);
        let changed: Vec<&Gpu> = others.filter(|gpu| after.gpu(gpu.address).map(held) != Some(held(gpu))).collect();
        for gpu in &changed {
            let (was, is) = (describe(Some(gpu)), describe(after.gpu(gpu.address)));
            self.note("other-gpus", false, format!("GPU {} changed. Before: it {was}. After: it {is}", gpu.index));
        }
        if changed.is_empty() {
            self.note("other-gpus", true, "no other GPU changed".to_owned());
        }
        Ok(())
    }

    fn note(&mut self, check: &str, passed: bool, detail: String) {
        self.checks.push(Check { check: check.to_owned(), gpu: self.index, passed, detail });
    }
}
