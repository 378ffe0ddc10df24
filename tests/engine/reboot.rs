//! At most one reboot for a layout, and never because a GPU is busy.

use std::io::ErrorKind;

use migd::gpu::sim::machine::{Call, DriverState, Effect, Machine, Passthrough, Reset, Trap, UserKind};
use migd::model::{GpuRef, HostState, JobResult, LayoutRequest, Process, RebootPolicy, Request};

use crate::world::*;

const GUARD: &str = "/var/lib/migd/reboot-guard.json";

/// A virtual machine that holds a 7g, and cannot change its mode without a reboot.
fn vm(reboot_helps: bool) -> World {
    let world = World::with("A100", "7g");
    world.pass_through(Passthrough { reboot_helps, ..Passthrough::default() });
    world
}

fn disable() -> Request {
    Request::new("all-disabled")
}

fn parked() -> World {
    let world = vm(true);
    world.expect(&Request { reboot: Some(RebootPolicy::Never), ..disable() }, JobResult::RebootRequired);
    world
}

#[test]
fn enabling_and_disabling_each_take_one_reboot() {
    for reset in [Reset::Unsupported, Reset::Ignored] {
        let world = World::new("2xA100");
        world.pass_through(Passthrough { reset, ..Passthrough::default() });
        for (reboots, (layout, expected)) in
            (1..).zip([("7g", "7g.80gb@0"), ("all-disabled", "off"), ("7g", "7g.80gb@0")])
        {
            let saved = world.saved();
            assert_eq!(world.expect(&Request::new(layout), JobResult::Rebooting).exit_code(), 5);
            assert_eq!((world.saved(), world.state()), (saved, HostState::RebootRequired));
            assert!(world.reboot().unwrap().result.is_success());
            assert_eq!(world.hardware(), [expected; 2]);
            assert_eq!((world.saved().unwrap().layout, world.trace.count("reboot")), (layout.into(), reboots));
            world.assert_clients_run();
        }
    }
}

#[test]
fn a_reset_that_works_spares_the_reboot() {
    let world = World::new("A100,H100");
    world.pass_through(Passthrough { reset: Reset::Works, ..Passthrough::default() });
    world.apply("7g");
    assert_eq!(world.machine(|machine| machine.counters.resets), 1);
}

#[test]
fn a_mode_that_reads_back_wrong_is_never_a_success() {
    let world = World::new("H100");
    world.plant_for_ever(Call::SetMode, Effect::Ignore);
    world.expect(&Request::new("all-enabled"), JobResult::Rebooting);
    assert_eq!(world.reboot().unwrap().result, JobResult::Failed);
    assert_eq!((world.saved(), world.trace.count("reboot")), (None, 1));
}

#[test]
fn wrong_instances_get_a_reboot_too() {
    let world = World::with("H100", "7g");
    world.plant(Trap { times: Some(2), ..Trap::new(Call::CreateGi, Effect::Ignore) });
    world.expect(&Request::new("4g"), JobResult::Rebooting);
    world.reboot();
    assert_eq!((world.hardware(), world.state()), (vec!["4g.40gb@0".into()], HostState::Ready));
}

#[test]
fn a_spent_target_never_reboots_again_until_reset_failed() {
    let world = vm(false);
    world.expect(&disable(), JobResult::Rebooting);
    assert_eq!(world.reboot().unwrap().result, JobResult::Failed);
    assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into()], HostState::Failed));
    world.assert_clients_run();

    world.restart();
    assert_says(world.expect(&disable(), JobResult::RolledBack).error.unwrap(), &["reset-failed"]);
    world.reboot();
    world.apply("3g");
    world.expect(&Request { reboot: Some(RebootPolicy::Always), ..disable() }, JobResult::RolledBack);
    assert_eq!(world.trace.count("reboot"), 1);
    world.engine().reset_failed("test").unwrap();
    world.expect(&disable(), JobResult::Rebooting);
}

#[test]
fn two_targets_cannot_take_turns() {
    let world = World::new("A100");
    world.pass_through(Passthrough { reboot_helps: false, ..Passthrough::default() });
    for layout in ["7g", "3g"].repeat(3) {
        if world.submit(&Request::new(layout)).unwrap().result == JobResult::Rebooting {
            world.reboot();
        }
    }
    assert_eq!(world.trace.count("reboot"), 2);
}

#[test]
fn a_layout_setting_that_cannot_be_reached_makes_no_boot_loop() {
    let world = World::new("A100");
    world.pass_through(Passthrough { reboot_helps: false, ..Passthrough::default() });
    world.configure(|settings| settings.layout = Some("all-1g".into()));
    let results = [(); 4].map(|()| world.reboot().unwrap().result);
    assert_eq!(results, [JobResult::Rebooting, JobResult::Failed, JobResult::Failed, JobResult::Failed]);
    world.assert_clients_run();
}

#[test]
fn whatever_holds_the_reboot_the_old_layout_and_its_clients_come_back() {
    type Obstacle = fn(&World, &mut Request);
    let obstacles: [(Obstacle, &str); 7] = [
        (|world, _| world.configure(|settings| settings.reboot = RebootPolicy::Never), "never"),
        (|_, request| request.skip_reset = true, "skip-reset"),
        (|world, _| world.host.state().workload = Some(Process::new(77)), "PID 77"),
        (|world, _| _ = world.occupy(1, None), "python"),
        (
            |world, request| {
                request.reboot = Some(RebootPolicy::Always);
                world.host.state().inhibitors.push("backup".into());
            },
            "backup",
        ),
        (|world, _| world.disk.put(GUARD, "{"), "damaged"),
        (|world, _| world.disk.break_folder("/var/lib/migd/.reboot-guard.json.new", ErrorKind::StorageFull), GUARD),
    ];
    for (obstruct, reason) in obstacles {
        let world = vm(true);
        world.machine(|machine| machine.add_gpus("T4")).unwrap();
        let (saved, mut request) = (world.saved(), disable());
        obstruct(&world, &mut request);
        assert_says(world.expect(&request, JobResult::RebootRequired).error.unwrap(), &[reason]);
        assert_eq!((world.hardware().remove(0), world.saved()), ("7g.80gb@0 (pending)".into(), saved));
        assert_eq!((world.state(), world.trace.count("reboot")), (HostState::RebootRequired, 0));
        world.assert_clients_run();
    }
}

#[test]
fn always_overlooks_running_work() {
    let world = vm(true);
    world.host.state().workload = Some(Process::new(77));
    world.expect(&Request { reboot: Some(RebootPolicy::Always), ..disable() }, JobResult::Rebooting);
}

#[test]
fn a_refused_reboot_is_not_spent() {
    let world = vm(true);
    world.host.state().failing.insert("reboot".into());
    world.expect(&disable(), JobResult::RebootRequired);
    world.assert_clients_run();
    world.host.state().failing.clear();
    world.expect(&disable(), JobResult::Rebooting);
}

#[test]
fn a_gpu_that_is_merely_in_use_never_causes_a_reboot() {
    for effect in ["gpu turn", "gpu reset"] {
        let world = vm(true);
        world.pass_through(Passthrough { reset: Reset::Works, ..Passthrough::default() });
        let outside = world.clone();
        world.trace.before(effect, 0, move || _ = outside.spawn(0, None, UserKind::Monitor, "nvtop", "a.scope"));
        let request = Request { reboot: Some(RebootPolicy::Always), ..disable() };
        assert_says(world.expect(&request, JobResult::RolledBack).error.unwrap(), &["nvtop"]);
        assert_eq!(world.hardware(), ["7g.80gb@0"], "the pending mode is cancelled");
    }
}

#[test]
fn a_manual_reboot_finishes_a_parked_job_and_neither_a_restart_nor_a_driver_reload_does() {
    let world = parked();
    world.restart();
    world.machine(Machine::reload_driver);
    world.engine().boot().unwrap();
    assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0 (pending)".into()], HostState::RebootRequired));
    world.reboot();
    assert_eq!((world.hardware(), world.state()), (vec!["off".into()], HostState::Ready));
    assert_eq!((world.saved().unwrap().layout, world.trace.count("reboot")), ("all-disabled".into(), 0));
}

#[test]
fn cancel_or_another_apply_withdraws_a_parked_job_and_its_pending_mode() {
    let ways: [fn(&World); 2] = [|world| world.engine().cancel(None, "test").unwrap(), |world| _ = world.apply("7g")];
    for withdraw in ways {
        let world = parked();
        world.occupy(0, Some(0));
        withdraw(&world);
        assert_eq!((world.hardware().remove(0), world.state()), ("7g.80gb@0".into(), HostState::Ready));
        world.reboot();
        assert_eq!((world.hardware().remove(0), world.state()), ("7g.80gb@0".into(), HostState::Ready));
    }
}

#[test]
fn a_refused_request_leaves_a_parked_job_alone() {
    let world = parked();
    world.refusal(&Request::new("1g:8"));
    world.engine().forget(&[GpuRef::Index(9)], "test").unwrap_err();
    assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0 (pending)".into()], HostState::RebootRequired));
}

#[test]
fn a_failure_after_the_reboot_outlasts_later_boots() {
    let world = World::new("A100");
    world.expect(&Request::new("all-disabled"), JobResult::Unchanged);
    world.pass_through(Passthrough { reboot_helps: false, ..Passthrough::default() });
    world.expect(&Request::new("7g"), JobResult::Rebooting);
    for _ in 0..3 {
        world.reboot();
        assert_eq!((world.state(), world.trace.count("reboot")), (HostState::Failed, 1));
    }
    world.expect(&Request::new("all-disabled"), JobResult::Unchanged);
    assert_eq!(world.state(), HostState::Ready);
}

#[test]
fn a_driver_that_came_too_late_does_not_use_up_the_reboot() {
    let world = World::with("A100", "7g");
    world.pass_through(Passthrough::default());
    world.machine(|machine| machine.force_mode(0, false)).unwrap();
    world.machine(|machine| machine.host.driver = DriverState::Absent);
    world.reboot();
    world.machine(|machine| machine.host.driver = DriverState::Loaded);
    assert_eq!(world.engine().boot().unwrap().unwrap().result, JobResult::Rebooting);
    world.reboot();
    assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into()], HostState::Ready));
}

#[test]
fn a_pending_mode_that_cannot_be_cancelled_gets_no_reset_and_no_reboot() {
    let world = World::with("A100", "7g");
    world.machine(|machine| machine.gpus[0].pending = false);
    world.plant_for_ever(Call::SetMode, Effect::Ignore);
    assert_says(world.submit(&Request::new("7g")).unwrap().fault().unwrap(), &["pending"]);
    assert_eq!((world.hardware(), world.trace.count("reboot")), (vec!["7g.80gb@0 (pending)".into()], 0));
}

#[test]
fn deferred_instances_are_made_by_the_boot_that_brings_the_mode() {
    let world = World::new("A100");
    world.pass_through(Passthrough::default());
    let request = |layout| {
        let layout = LayoutRequest { mode_only: true, defer_instances: true, ..LayoutRequest::new(layout) };
        Request { skip_reset: true, ..layout.into() }
    };
    assert_says(world.refusal(&request("7g:2")), &["does not fit"]);
    world.expect(&request("7g"), JobResult::RebootRequired);
    world.reboot();
    assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into()], HostState::Ready));
}
