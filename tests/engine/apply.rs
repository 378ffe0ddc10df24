//! One job: what it changes, what it refuses, and how it gets back.

use migd::gpu::sim::machine::{Call, DriverState, Effect, Host, Permission, Trap};
use migd::model::{FaultKind, HostState, JobResult, Phase, Request, Viewer};

use crate::world::*;

#[test]
fn the_same_layout_again_touches_nothing() {
    let world = World::with("2xA100", "all-balanced");
    let report = world.expect(&Request::new("all-balanced"), JobResult::Unchanged);
    assert!(!report.changed);
    assert_eq!(world.actions(), NOTHING);
    assert_eq!(world.trace.count("disk write /etc"), 0);
}

#[test]
fn changing_one_gpu_leaves_the_others_their_jobs_and_their_choice() {
    let world = World::with("3xH100", "3g:2");
    world.occupy(0, Some(0));
    world.machine(|machine| machine.log.clear());
    world.expect(&on(&[1], "7g"), JobResult::Applied);
    assert!(world.machine(|machine| machine.users.len() == 1 && machine.log.iter().all(|record| record.gpu == 1)));
    world.reboot();
    assert_eq!(world.hardware(), ["3g.40gb@0 3g.40gb@4", "7g.80gb@0", "3g.40gb@0 3g.40gb@4"]);
}

#[test]
fn h100_nvl_takes_its_layouts_one_after_another() {
    let world = World::new("H100-NVL");
    for (layout, expected) in [
        ("4g.47gb,3g.47gb", "4g.47gb@0 3g.47gb@4"),
        ("3g.47gb,2g.24gb:2", "2g.24gb@0 2g.24gb@2 3g.47gb@4"),
        ("7g.94gb", "7g.94gb@0"),
        ("all-disabled", "off"),
    ] {
        world.apply(layout);
        assert_eq!(world.hardware(), [expected]);
    }
}

#[test]
fn a_job_takes_one_session_and_the_fewest_changes() {
    let world = World::new("8xH100");
    assert_eq!((world.apply("all-1g.10gb").driver_changes, world.trace.count("open")), (120, 1));
    let report = world.apply("1g.10gb:5,2g.20gb");
    assert_eq!((report.driver_changes, world.trace.count("open")), (48, 2));
    assert!(report.phase_seconds.contains_key(&Phase::SetInstances) && report.outage_seconds > 0.0);
}

/// The first GPU is rearranged and resplit, the second is turned off, and the third on.
pub fn mixed_job(old_driver: bool) -> (World, Request) {
    let world = World::new("A100,H100,A30");
    if old_driver {
        world.machine(|machine| machine.host.version = Host::R535.into());
    }
    let old = "{devices: [0], mig-enabled: true, mig-devices: {1g: 2, 3g: 1}}, \
               {devices: [1], mig-enabled: true, mig-devices: {7g: 1}}, {devices: [2], mig-enabled: false}";
    let new = "{devices: [0], mig-enabled: true, mig-devices: {4g: 1, 1c.3g: 2}}, \
               {devices: [1], mig-enabled: false}, {devices: [2], mig-enabled: true, mig-devices: {2g: 1}}";
    world.expect(&from_file(old), JobResult::Applied);
    world.trace.clear();
    (world, from_file(new))
}

#[test]
fn whichever_change_fails_the_host_ends_as_it_began() {
    let (world, request) = mixed_job(false);
    let changes = world.expect(&request, JobResult::Applied).driver_changes;
    assert_eq!(changes, 15);
    for nth in 1..=changes {
        // A call can also take effect and then fail, hang or crash.
        for (effect, after) in
            [(DRIVER_ERROR, false), (DRIVER_ERROR, true), (Effect::Hang, true), (Effect::Crash, false)]
        {
            let (world, request) = mixed_job(nth % 2 == 0);
            let before = (world.hardware(), world.saved());
            world.plant(Trap { nth, after, ..Trap::new(Call::Change, effect) });
            let report = world.expect(&request, JobResult::RolledBack);
            assert_eq!((world.hardware(), world.saved()), before, "change {nth}, {effect:?}");
            assert_eq!((report.exit_code(), report.changed, world.state()), (4, false, HostState::Ready));
            world.assert_clients_run();
        }
    }
}

#[test]
fn whichever_change_only_claims_to_work_is_made_again() {
    let (expected, request) = mixed_job(false);
    for nth in 1..=expected.expect(&request, JobResult::Applied).driver_changes {
        let (world, request) = mixed_job(false);
        world.plant(Trap { nth, ..Trap::new(Call::Change, Effect::Ignore) });
        world.expect(&request, JobResult::Applied);
        assert_eq!(world.hardware(), expected.hardware(), "change {nth}");
    }
}

#[test]
fn whichever_read_fails_the_host_ends_old_or_new() {
    let (new, request) = mixed_job(false);
    new.expect(&request, JobResult::Applied);
    for nth in 1..=3 * new.trace.count("read") as u32 {
        for effect in [DRIVER_ERROR, Effect::Crash] {
            let (world, request) = mixed_job(false);
            let old = world.hardware();
            world.plant(Trap { nth, ..Trap::new(Call::GetMode, effect) });
            let applied = world.submit(&request).is_ok_and(|report| report.result == JobResult::Applied);
            assert_eq!(world.hardware(), if applied { new.hardware() } else { old }, "read {nth}, {effect:?}");
            assert_eq!(world.state(), HostState::Ready, "read {nth}, {effect:?}");
            world.assert_clients_run();
        }
    }
}

#[test]
fn a_failed_rollback_keeps_both_errors_until_an_apply_succeeds() {
    let world = World::with("H100", "7g");
    world.plant_for_ever(Call::CreateGi, DRIVER_ERROR);
    let report = world.expect(&Request::new("3g"), JobResult::Degraded);
    assert_says(report.error.unwrap(), &["3g.40gb"]);
    assert_says(report.rollback_error.unwrap(), &["7g.80gb"]);
    world.assert_clients_run();
    world.restart();
    assert_eq!(world.state(), HostState::Degraded);
    world.clear_faults();
    world.apply("7g");
    assert_eq!(world.state(), HostState::Ready);
}

#[test]
fn a_gpu_lost_in_mid_job_does_not_keep_the_others_from_rolling_back() {
    let world = World::with("2xH100", "7g");
    let outside = world.clone();
    world.trace.before("gpu", 5, move || outside.machine(|machine| machine.gpus[1].lost = true));
    world.expect(&Request::new("3g"), JobResult::Degraded);
    assert_eq!(world.hardware()[0], "7g.80gb@0");
    world.assert_clients_run();
    assert_says(world.refusal(&Request::new("3g")), &["GPU 1", "--gpu 0"]);
    world.expect(&on(&[0], "3g"), JobResult::Applied);
}

#[test]
fn a_destroy_that_fails_briefly_is_no_failure() {
    let world = World::with("A30", "4g");
    world.plant(Trap { times: Some(2), ..Trap::new(Call::DestroyGi, Effect::Code(19)) });
    world.apply("2g");
}

#[test]
fn a_job_ends_at_its_deadline() {
    let world = World::with("H100", "7g");
    world.configure(|settings| settings.timeouts.job = std::time::Duration::ZERO);
    assert_eq!(world.expect(&Request::new("3g"), JobResult::RolledBack).error.unwrap().kind, FaultKind::TimedOut);
    world.assert_clients_run();
}

#[test]
fn each_refusal_names_its_cause_and_changes_nothing() {
    let world = World::with("A100,A30", "2g");
    let pid = world.occupy(1, Some(0));
    let filtered = from_file("{devices: all, device-filter: '0x233010DE', mig-enabled: false}");
    let stale = Request { expect_plan: Some("0123".into()), ..on(&[0], "1g") };
    for (request, kind, words) in [
        (Request::new("all-balenced"), FaultKind::UnknownLayout, "all-balanced"),
        (Request::new("2g.20gb:2"), FaultKind::InvalidLayout, "2g.12gb"),
        (Request::new("1g:7"), FaultKind::DoesNotFit, "GPU 1"),
        (filtered, FaultKind::InvalidLayout, "0x20B210DE"),
        (Request::new("4g"), FaultKind::InUse, &format!("PID {pid} (python, unit train.service) on GPU 1")),
        (stale, FaultKind::PlanChanged, "migctl plan"),
    ] {
        let fault = world.refusal(&request);
        assert_eq!(fault.kind, kind, "{fault}");
        assert_says(fault, &[words]);
    }
}

#[test]
fn a_plans_digest_admits_that_plan() {
    let world = World::with("A100", "2g");
    let plan = world.engine().plan(&Request::new("7g"), &world.engine().read().unwrap(), &Viewer::Root).unwrap();
    let report = world.expect(&Request { expect_plan: Some(plan.digest), ..Request::new("7g") }, JobResult::Applied);
    assert_eq!(report.gpus, plan.gpus);
}

#[test]
fn a_misfit_that_only_the_mode_change_reveals_is_rolled_back_mode_included() {
    let world = World::new("A100,A30");
    world.machine(|machine| machine.host.version = Host::R535.into());
    assert_eq!(world.expect(&Request::new("1g:7"), JobResult::RolledBack).error.unwrap().kind, FaultKind::DoesNotFit);
    assert_eq!((world.hardware(), world.trace.count("gpu create")), (vec!["off".to_owned(); 2], 0));
}

#[test]
fn missing_permission_and_a_missing_driver_are_reported_as_that() {
    let world = World::with("H100", "7g");
    world.machine(|machine| machine.host.permission = Permission::None);
    let fault = world.refusal(&Request::new("3g"));
    assert_eq!(fault.kind, FaultKind::NoPermission);
    assert_says(fault, &["root"]);

    world.machine(|machine| machine.host.permission = Permission::ReadOnly);
    assert_eq!(world.expect(&Request::new("3g"), JobResult::Refused).exit_code(), 7);
    world.assert_clients_run();

    for driver in [DriverState::Absent, DriverState::Mismatch] {
        world.machine(|machine| machine.host.driver = driver);
        assert_eq!(
            (world.refusal(&Request::new("3g")).kind, world.state()),
            (FaultKind::NoDriver, HostState::NoDriver)
        );
    }
}

#[test]
fn while_a_job_runs_others_are_refused_and_readers_open_no_session() {
    let world = World::new("A100");
    let outside = world.clone();
    world.trace.before("gpu turn", 0, move || {
        for engine in [outside.engine(), outside.second_engine().into()] {
            assert_eq!(engine.apply(&Request::new("7g"), "rival", drop).unwrap_err().kind, FaultKind::Busy);
            assert_eq!(engine.forget(&[], "test").unwrap_err().kind, FaultKind::Busy);
            assert_eq!(engine.status(&engine.read()).state, HostState::Applying);
        }
    });
    world.apply("3g");
    assert_eq!(world.trace.count("open"), 1);
}
