//! The planner accepts exactly the sets that fit, and no plan does less harm than its own.

use std::collections::BTreeSet;

use fastrand::Rng;
use migd::model::{Counts, FaultKind, Gpu, GpuPlan, PlacedInstance, Step, Want};
use migd::plan::{differences, plan_gpu, room};

use crate::brute_force::{self, Arrangement, BruteForce};
use crate::support::{RTX, Sim, counts, mig_boards};

/// Every other board has the placements, limits and engines of one of these.
const SEVEN_SLICE_GEOMETRIES: [&str; 3] = ["A100-80GB", "H100-80GB", "GB200-186GB"];
const SMALL_GEOMETRIES: [&str; 3] = ["RTX-PRO-5000", "RTX-PRO-4500", "Thor"];

fn brute_force(board: &str, split: bool) -> BruteForce {
    BruteForce::new(&Sim::off(board).gpu().mig.unwrap().profiles, split)
}

fn check(oracle: &BruteForce, gpu: &Gpu, devices: &Counts, hints: &[PlacedInstance]) -> GpuPlan {
    let mig = gpu.mig.as_ref().unwrap();
    let want = Want::Devices(devices.clone());
    let case = || format!("{} holding {:#?}, wanted {devices:?}, hints {hints:?}", gpu.name, mig.instances);
    let plan = plan_gpu(gpu, &want, hints).unwrap_or_else(|fault| panic!("{fault}: {}", case()));

    let rank = |(after, room): &'_ (Arrangement, Vec<u32>)| {
        (brute_force::damage(&mig.instances, after, hints), std::cmp::Reverse(room.clone()), after.len())
    };
    let options = &oracle.by_devices[devices];
    let outcome = plan.outcome();
    let taken = options.iter().find(|(after, _)| *after == outcome).unwrap_or_else(|| panic!("no fit: {}", case()));
    assert_eq!(Some(rank(taken)), options.iter().map(rank).min(), "{}", case());

    // The steps do that much harm and no more.
    let ((busy, instances, compute, _), ..) = rank(taken);
    let count = |kind: fn(&Step) -> bool| plan.steps.iter().filter(|step| kind(step)).count();
    assert_eq!(plan.blockers.len(), busy, "{}", case());
    assert_eq!(count(|step| matches!(step, Step::DestroyInstance { .. })), instances, "{}", case());
    assert_eq!(count(|step| matches!(step, Step::DestroyCompute { .. })), compute, "{}", case());
    assert_eq!(plan.steps.is_empty(), differences(gpu, &want).is_empty(), "{}", case());
    plan
}

/// Plans from every arrangement to every set, and runs each plan on the simulator. Gives the number of plans.
fn every_pair(board: &str, split: bool) -> usize {
    let oracle = brute_force(board, split);
    let arrangements = oracle.arrangements();
    for before in &arrangements {
        let sim = Sim::holding(board, before);
        let (gpu, state) = (sim.gpu(), sim.steer(|machine| machine.clone()));
        for devices in oracle.by_devices.keys() {
            sim.steer(|machine| machine.clone_from(&state));
            sim.run(&check(&oracle, &gpu, devices, &[]), &Want::Devices(devices.clone()));
        }
    }
    let (from, to) = (arrangements.len(), oracle.by_devices.len());
    println!("{board}, split {split}: {from} arrangements x {to} sets = {} plans", from * to);
    from * to
}

/// The same from random starts with busy and bare instances, and with hints.
fn samples(board: &str, split: bool, cases: u64) {
    let oracle = brute_force(board, split);
    let arrangements = oracle.arrangements();
    for seed in 0..cases {
        let mut rng = Rng::with_seed(seed);
        let mut before = (*rng.choice(&arrangements).unwrap()).clone();
        before.iter_mut().filter(|_| rng.u8(..8) == 0).for_each(|instance| instance.compute.clear());
        let sim = Sim::holding(board, &before);
        for (instance, nth) in before.iter().flat_map(|it| (0..it.compute.len()).map(move |nth| (it, nth))) {
            if rng.u8(..3) == 0 {
                sim.occupy(instance.start, nth, 1000 + 10 * instance.start + nth as u32);
            }
        }
        // A target near the start is the hard case: much could be kept, but not all of it.
        let shared =
            |other: &&Arrangement| other.iter().filter(|it| before.iter().any(|old| old.profile == it.profile)).count();
        let draws = (0..rng.usize(1..6)).map(|_| arrangements[rng.usize(..arrangements.len())]);
        let devices = brute_force::devices(draws.max_by_key(shared).unwrap());
        let hints = match rng.u8(..3) {
            0 => Vec::new(),
            1 => rng.choice(&oracle.by_devices[&devices]).unwrap().0.clone(),
            _ => (*rng.choice(&arrangements).unwrap()).clone(),
        };
        sim.run(&check(&oracle, &sim.gpu(), &devices, &hints), &Want::Devices(devices));
    }
}

/// Any set that does not fit holds one of these: a set that fits, and one device more. Gives their number.
fn just_too_much(board: &str, split: bool, every_nth: usize) -> usize {
    let oracle = brute_force(board, split);
    let gpu = Sim::with(board, "").gpu();
    let kinds: BTreeSet<_> = oracle.by_devices.keys().flat_map(Counts::keys).collect();
    let mut misfits = BTreeSet::new();
    for (fitting, kind) in oracle.by_devices.keys().flat_map(|set| kinds.iter().map(move |kind| (set, *kind))) {
        let mut set = fitting.clone();
        *set.entry(kind.clone()).or_default() += 1;
        misfits.extend((!oracle.by_devices.contains_key(&set)).then_some(set));
    }
    for set in misfits.iter().step_by(every_nth) {
        let fault = plan_gpu(&gpu, &Want::Devices(set.clone()), &[]).expect_err("it does not fit");
        assert_eq!(fault.kind, FaultKind::DoesNotFit, "{fault}");
        let (_, suggestions) = fault.message.split_once("Nearest that fit: ").unwrap();
        assert!(suggestions.split("; or ").all(|set| oracle.by_devices.contains_key(&counts(set))), "{fault}");
    }
    misfits.len().div_ceil(every_nth)
}

#[test]
fn a30_from_every_arrangement_to_every_set() {
    assert!(every_pair("A30", false) > 1000);
}

#[test]
fn samples_with_busy_instances_compute_instances_and_hints() {
    for board in ["A30", "A100-40GB", "H100", RTX] {
        samples(board, false, 150);
    }
    samples("A30", true, 300);
    samples("H100", true, 400);
}

#[test]
fn sets_that_do_not_fit_are_refused_with_sets_that_do() {
    for (board, split, every_nth) in [("A30", true, 1), ("A100-40GB", false, 1), ("GB200", false, 1), (RTX, false, 7)] {
        assert!(just_too_much(board, split, every_nth) > 50, "{board}");
    }
}

#[test]
fn hints_are_reproduced_exactly_on_an_empty_gpu() {
    for (board, split, every_nth) in [("A30", true, 1), ("H100", false, 3)] {
        let gpu = Sim::off(board).gpu();
        for hints in brute_force(board, split).arrangements().into_iter().step_by(every_nth) {
            let plan = plan_gpu(&gpu, &Want::Devices(brute_force::devices(hints)), hints).unwrap();
            assert_eq!(plan.outcome(), *hints);
        }
    }
}

#[test]
fn room_is_the_most_that_still_fits() {
    for (board, every_nth) in [("A30", 1), ("A100-80GB", 5), (RTX, 5)] {
        let oracle = brute_force(board, false);
        for (arrangement, most) in oracle.by_devices.values().flatten().step_by(every_nth) {
            let names = oracle.profiles.iter().map(|profile| profile.name.clone());
            let expected: Counts = names.zip(most.iter().copied()).filter(|(_, count)| *count > 0).collect();
            assert_eq!(room(&Sim::holding(board, arrangement).gpu().mig.unwrap()), expected, "{arrangement:?}");
        }
    }
}

#[test]
fn every_pair_on_the_boards_of_two_and_three_slices() {
    assert_eq!(SMALL_GEOMETRIES.map(|board| every_pair(board, true)), [748, 468, 1600]);
}

#[test]
fn the_proven_geometries_cover_every_board() {
    let geometry = |board: &str| -> BTreeSet<_> {
        let profiles = Sim::off(board).gpu().mig.unwrap().profiles.into_iter();
        profiles
            .map(|it| (it.index, it.max_instances, it.placements, [it.decoders, it.encoders, it.jpeg, it.ofa]))
            .collect()
    };
    let proven: Vec<_> =
        SEVEN_SLICE_GEOMETRIES.into_iter().chain(["A30", RTX]).chain(SMALL_GEOMETRIES).map(geometry).collect();
    mig_boards().for_each(|board| assert!(proven.contains(&geometry(board)), "{board}"));
}

#[test]
#[ignore = "takes minutes even when optimised; docs/development/planner.md has the command"]
fn exhaustive() {
    const SAMPLES: u64 = 20_000;
    every_pair("A30", true);
    for board in SEVEN_SLICE_GEOMETRIES.into_iter().chain([RTX]) {
        every_pair(board, false);
    }
    for board in SEVEN_SLICE_GEOMETRIES.into_iter().chain(["A30", RTX]) {
        samples(board, false, SAMPLES);
        samples(board, true, SAMPLES);
        println!("{board}: {} samples, {} refusals", 2 * SAMPLES, just_too_much(board, true, 1));
    }
}
