//! The self-test's checks: green on an honest driver, and red on each way in which one can lie or differ.

use std::collections::BTreeSet;

use migd::gpu::sim::machine::{BOARDS, Call, ComputeRule, Effect, Machine, Passthrough, Quirk, Reset, Trap, UserKind};
use migd::model::{Fault, FaultKind, SelfTest};
use migd::selftest::{self, Pools};

use super::*;

fn run(driver: &dyn Driver, test_mode: bool) -> SelfTest {
    let (found, halt) = selftest::run(driver, &[GPU0], &Pools::new(), test_mode, &mut |_, _| Ok(()));
    assert_eq!(halt, None);
    found
}

fn machine(spec: &str, edit: impl FnOnce(&mut Machine)) -> SimDriver {
    let driver = SimDriver::in_memory(spec).unwrap();
    driver.steer(edit).unwrap();
    driver
}

fn red(found: &SelfTest) -> BTreeSet<&str> {
    found.checks.iter().filter(|check| !check.passed).map(|check| check.check.as_str()).collect()
}

/// Exactly these checks fail, and the first of them says `words`.
#[track_caller]
fn assert_red(spec: &str, edit: impl FnOnce(&mut Machine), checks: &str, words: &str) {
    let found = run(&machine(spec, edit), true);
    let failed: Vec<_> = found.checks.iter().filter(|check| !check.passed).collect();
    assert_eq!(red(&found), checks.split(' ').collect(), "{failed:#?}");
    let first = checks.split(' ').next().unwrap();
    assert!(failed.iter().any(|it| it.check == first && it.detail.contains(words)), "{words:?} is not in {failed:#?}");
    assert!(!found.passed());
}

fn quirk(quirk: Quirk) -> impl FnOnce(&mut Machine) {
    move |machine| machine.gpus[0].quirks.push(quirk)
}

#[test]
fn every_board_passes_and_is_left_empty() {
    for board in BOARDS.iter().filter(|board| !board.profiles.is_empty()) {
        let driver = machine(&board.key, |_| ());
        let found = run(&driver, false);
        assert!(found.passed() && found.checks.len() == 21, "{}: {:#?}", board.key, found.checks);
        let log = driver.steer(|machine| machine.log.clone()).unwrap();
        let made: BTreeSet<_> = log
            .iter()
            .filter(|it| it.call == Call::CreateCi && it.code == 0)
            .map(|it| (it.profile.clone(), it.start))
            .collect();
        assert_eq!(made.len(), board.profiles.iter().map(|profile| profile.starts.len()).sum::<usize>());
        assert!(mig(&driver).instances.is_empty());
    }
}

#[test]
fn the_self_test_passes_through_nvml_and_times_every_kind_of_call() {
    let sim = Sim::new("A30");
    sim.ctl("set version=535.183.01");
    sim.ctl("passthrough 0 reset=works");
    let found = run(&nvml(&sim), false);
    assert!(found.passed(), "{:#?}", found.checks);
    let calls: Vec<&str> = found.timings.iter().map(|timing| timing.call.as_str()).collect();
    let expected = "close create-compute create-instance destroy-compute destroy-instance measure open read-all read-gpu refusal reset sample set-mode";
    assert_eq!(calls.join(" "), expected);
    assert!(
        found.timings.iter().all(|it| 0.0 < it.min_seconds
            && it.min_seconds <= it.median_seconds
            && it.median_seconds <= it.max_seconds)
    );
    assert_eq!(sim.show()["sessions"], serde_json::json!([]));
}

#[test]
fn the_mode_of_a_gpu_with_mig_on_changes_only_on_request() {
    let driver = machine("A30", |machine| machine.create(0, "2g.12gb", None, None).unwrap());
    let mode_calls =
        || driver.steer(|machine| machine.log.iter().filter(|it| it.call == Call::SetMode).count()).unwrap();
    assert!(run(&driver, false).checks.iter().all(|it| it.passed && !it.check.starts_with("mode")));
    assert_eq!(mode_calls(), 0);
    assert!(run(&driver, true).passed() && mode_calls() > 0);
}

#[test]
fn a_driver_that_places_instances_otherwise_is_caught() {
    let everywhere = "placements sets overlaps";
    assert_red("A30", quirk(Quirk::RefusesLastPlacement), everywhere, "2g.12gb+me at 2: cannot create GPU instance");
    assert_red(
        "A30",
        quirk(Quirk::IgnoresPlacement),
        "placements starts overlaps",
        "1g.6gb at 3: cannot create compute",
    );
    assert_red("A30", quirk(Quirk::TakesAnyStart), "starts", "create GPU instance 2g.12gb at 1, but the driver did it");
    assert_red("A30", quirk(Quirk::AllowsOverlap), "overlaps", "beside 1g.6gb at 2");
    assert_red("A30", quirk(Quirk::IgnoresLimits), "limits", "beside 1g.6gb+me at 0");
    assert_red("A30", quirk(Quirk::RefusesMixing), "sets", "1g.6gb at 0, 2g.12gb at 2");
}

#[test]
fn a_driver_that_lists_what_the_planner_cannot_use_is_caught() {
    let with_starts = |starts: Vec<u32>| {
        move |machine: &mut Machine| {
            let mut table = machine.gpus[0].table().to_vec();
            table[1].starts = starts;
            machine.gpus[0].profiles = Some(table);
        }
    };
    assert_red("A30", with_starts(vec![0, 70]), "profiles", "1g.6gb+me at 70: the planner cannot use it");
    assert_red("A30", with_starts(Vec::new()), "profiles", "1g.6gb+me: the driver lists no placement");
}

#[test]
fn a_driver_with_other_compute_rules_is_caught() {
    assert_red("A30", quirk(Quirk::TakesAnyWidth), "compute-widths", "3c.4g.24gb at 0");
    assert_red("A30", quirk(Quirk::RefusesSplits), "compute-splits compute-resplits", "4g.24gb at 0 as 2c + 2c");
    assert_red("A30", quirk(Quirk::OverfillsCompute), "compute-limits", "1c.4g.24gb at 0");
    assert_red("A30", quirk(Quirk::WithholdsSms), "compute-sms", "4g.24gb at 0: its compute instance has 54 of its 56");
    let rule = |rule| move |machine: &mut Machine| machine.gpus[0].compute_rule = Some(rule);
    assert_red(
        "H100",
        rule(ComputeRule::Contiguous),
        "compute-alignment",
        "7g.80gb at 0 as 3c + 3c + 1c: the driver made",
    );
    assert_red("A100", rule(ComputeRule::Aligned), "compute-alignment", "the planner gives no warning");
}

#[test]
fn a_driver_whose_instances_do_not_stay_put_is_caught() {
    assert_red("A30", quirk(Quirk::RandomUuids), "uuids", "1g.6gb at 0: it has another UUID");
    assert_red("A30", quirk(Quirk::ForgetsInstances), "sessions", "1g.6gb at 0: a new session finds nothing");
    assert_red("A30", quirk(Quirk::DisturbsSiblings), "siblings", "1g.6gb at 0 holds no compute instance");
    let with_neighbour = |machine: &mut Machine| {
        machine.create(1, "4g.24gb", None, None).unwrap();
        quirk(Quirk::DisturbsNextGpu)(machine);
    };
    assert_red("2xA30", with_neighbour, "other-gpus", "GPU 1 changed. Before: it holds 4g.24gb at 0");
}

#[test]
fn a_neighbours_pool_may_change_and_its_fixed_instances_may_not() {
    for (fixed, expected) in [(vec![], vec![]), (vec![0], vec!["other-gpus"])] {
        let driver = machine("2xA30", |machine| {
            machine.create(1, "4g.24gb", None, None).unwrap();
            quirk(Quirk::DisturbsNextGpu)(machine);
        });
        let (found, _) = selftest::run(&driver, &[GPU0], &[(GPU1, fixed)].into(), false, &mut |_, _| Ok(()));
        assert_eq!(Vec::from_iter(red(&found)), expected);
    }
}

#[test]
fn a_driver_that_offers_counters_and_samples_none_is_caught() {
    assert_red("RTX-PRO-4500", quirk(Quirk::HidesInstanceCounters), "usage", "its utilisation is unknown");
}

#[test]
fn a_driver_with_other_mode_rules_is_caught() {
    assert_red(
        "A30",
        quirk(Quirk::DisablesWithInstances),
        "mode-instances",
        "1g.6gb at 0: turning MIG off destroyed it",
    );
    assert_red("A30", quirk(Quirk::InvertsHolding), "mode-held", "MIG turned off");
    assert_red("Thor", quirk(Quirk::InvertsHolding), "mode-held", "MIG did not turn off");
    assert_red("A30", quirk(Quirk::KeepsPending), "mode-held", "cannot be cancelled");
    assert_red("A30", quirk(Quirk::HidesProfilesWhileOff), "mode-profiles", "lists no profiles");
}

#[test]
fn a_mode_that_needs_a_reboot_fails_and_is_not_left_pending() {
    for reset in [Reset::Unsupported, Reset::Ignored] {
        let driver =
            machine("A30", |machine| machine.gpus[0].passthrough = Some(Passthrough { reset, ..Default::default() }));
        let found = run(&driver, false);
        assert!(red(&found) == ["mode"].into() && found.checks[0].detail.contains("waits for a reboot"), "{found:#?}");
        assert!(!mig(&driver).pending);
    }
}

#[test]
fn a_call_that_lies_fails_hangs_or_crashes_once_turns_its_case_red_and_no_other() {
    for call in [Call::CreateGi, Call::CreateCi, Call::DestroyCi, Call::DestroyGi] {
        for effect in [Effect::Ignore, Effect::Code(999), Effect::Hang, Effect::Crash] {
            let plant = |machine: &mut Machine| machine.faults.push(Trap { nth: 3, ..Trap::new(call, effect) });
            assert_red("A30", plant, "placements", "1g.6gb at 2: ");
        }
    }
    let lying_mode =
        |machine: &mut Machine| machine.faults.push(Trap { nth: 2, ..Trap::new(Call::SetMode, Effect::Ignore) });
    assert_red("A30", lying_mode, "mode", "the driver reported success, but MIG is on");
}

#[test]
fn a_gpu_that_cannot_be_emptied_ends_its_own_test_only() {
    let trap = Trap { times: None, slot: Some(0), ..Trap::new(Call::DestroyGi, Effect::Ignore) };
    let driver = machine("2xA30", |machine| machine.faults.push(trap));
    let (found, halt) = selftest::run(&driver, &[GPU0, GPU1], &Pools::new(), false, &mut |_, _| Ok(()));
    assert_eq!((red(&found), halt), (["cleanup", "placements"].into(), None));
    assert_eq!(found.checks.iter().filter(|it| it.gpu == 1 && it.passed).count(), 21);
}

#[test]
fn progress_only_rises_and_the_watcher_or_a_process_ends_the_test() {
    let driver = machine("2xA30", |_| ());
    let mut fractions = Vec::new();
    selftest::run(&driver, &[GPU0, GPU1], &Pools::new(), false, &mut |_, fraction| {
        fractions.push(fraction);
        Ok(())
    });
    assert!(fractions.is_sorted_by(|a, b| *a <= b + 1e-9) && (0.9..1.0).contains(fractions.last().unwrap()));

    let cancel = Fault::new(FaultKind::Cancelled, "cancelled");
    let before = driver.steer(|machine| machine.counters.changes).unwrap();
    assert_eq!(selftest::run(&driver, &[GPU0], &Pools::new(), false, &mut |_, _| Err(cancel.clone())).1, Some(cancel));
    assert_eq!(driver.steer(|machine| machine.counters.changes).unwrap(), before);

    let mut intrude = |_: &str, _| {
        driver.steer(|machine| machine.add_user(0, Some(0), 77, UserKind::Compute).map(drop)).unwrap().ok();
        Ok(())
    };
    let halt = selftest::run(&driver, &[GPU0], &Pools::new(), false, &mut intrude).1.unwrap();
    assert!(halt.kind == FaultKind::InUse && halt.message.contains("PID 77"), "{halt}");
}
