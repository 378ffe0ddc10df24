//! Prints the longest time that planning one GPU takes, for each geometry.
//!
//! It climbs through every set of devices that fits, and times each of them and each that is one device too many.

use std::collections::BTreeSet;
use std::hint::black_box;
use std::time::{Duration, Instant};

use migd::gpu::Driver;
use migd::gpu::sim::SimDriver;
use migd::model::{Counts, Gpu, ProfileName, Want};
use migd::plan::plan_gpu;

/// A case counts with the least of this many runs, which leaves out the scheduler's interruptions.
const RUNS: usize = 5;

fn main() {
    println!("{:<14} {:>6} {:>11} {:>9} {:>14}", "board", "plans", "worst plan", "refusals", "worst refusal");
    for board in ["A30-24GB", "A100-80GB", "H100-80GB", "GB200-186GB", "RTX-PRO-6000"] {
        let gpus = [gpu(board, &Want::Keep), gpu(board, &Want::Balanced)];
        let kinds = kinds(&gpus[0]);
        let (mut plans, mut refusals) = (Worst::default(), Worst::default());
        let mut sets = BTreeSet::from([Counts::new()]);
        while !sets.is_empty() {
            sets = sets.iter().flat_map(|set| kinds.iter().map(|kind| one_more(set, kind))).collect();
            sets.retain(|set| {
                let want = Want::Devices(set.clone());
                let fits = plan_gpu(&gpus[0], &want, &[]).is_ok();
                gpus.iter().for_each(|gpu| if fits { plans.time(gpu, &want) } else { refusals.time(gpu, &want) });
                fits
            });
        }
        let absurd = Want::Devices(kinds.iter().map(|kind| (kind.clone(), u32::MAX)).collect());
        refusals.time(&gpus[0], &absurd);
        let (plan, refusal) = (plans.longest.as_micros(), refusals.longest.as_micros());
        println!("{board:<14} {:>6} {plan:>8} µs {:>9} {refusal:>11} µs", plans.cases, refusals.cases);
    }
}

#[derive(Default)]
struct Worst {
    cases: usize,
    longest: Duration,
}

impl Worst {
    fn time(&mut self, gpu: &Gpu, want: &Want) {
        let runs = (0..RUNS).map(|_| {
            let started = Instant::now();
            let _ = black_box(plan_gpu(black_box(gpu), want, &[]));
            started.elapsed()
        });
        let mut least = Duration::MAX;
        for run in runs {
            least = least.min(run);
            if least <= self.longest {
                break;
            }
        }
        self.longest = self.longest.max(least);
        self.cases += 1;
    }
}

fn gpu(board: &str, want: &Want) -> Gpu {
    let mut session = SimDriver::in_memory(board).unwrap().open().unwrap();
    let gpu = session.observe().unwrap().gpus.remove(0);
    for step in plan_gpu(&gpu, want, &[]).unwrap().steps {
        session.change(gpu.address, &step).unwrap();
    }
    session.observe().unwrap().gpus.remove(0)
}

/// Every kind of MIG device that the GPU offers, compute instances included.
fn kinds(gpu: &Gpu) -> Vec<ProfileName> {
    let profiles = gpu.mig.iter().flat_map(|mig| &mig.profiles);
    let names = profiles.flat_map(|it| (1..=it.name.slices).map(|width| it.name.with_compute(width)));
    names.filter(|name| plan_gpu(gpu, &Want::Fill(name.clone()), &[]).is_ok()).collect()
}

fn one_more(set: &Counts, kind: &ProfileName) -> Counts {
    let mut set = set.clone();
    *set.entry(kind.clone()).or_default() += 1;
    set
}
