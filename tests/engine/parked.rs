//! A job that waits for a reboot loses only the GPUs that a later request selects.

use migd::gpu::sim::machine::{Call, Machine, Passthrough, Trap};
use migd::model::{FaultKind, GpuRef, HostState, JobResult, RebootPolicy, Request};

use crate::world::*;

const SEVEN: &str = "7g.80gb@0";

fn never(request: Request) -> Request {
    Request { reboot: Some(RebootPolicy::Never), ..request }
}

/// Two passed-through GPUs with a 7g each. These wait for a reboot to turn MIG off.
fn waiting(gpus: &[u32]) -> World {
    let world = World::with("2xA100", "7g");
    world.pass_through(Passthrough::default());
    world.expect(&never(on(gpus, "all-disabled")), JobResult::RebootRequired);
    world
}

/// The next boot finishes the job, and the one after it brings the same back.
#[track_caller]
fn assert_boots_to(world: &World, hardware: [&str; 2]) {
    for _ in 0..2 {
        world.reboot();
        assert_eq!((world.hardware(), world.state()), (hardware.map(String::from).to_vec(), HostState::Ready));
    }
}

#[test]
fn a_request_for_another_gpu_leaves_it_waiting() {
    type Case = (fn(&World), &'static str);
    let cases: [Case; 7] = [
        (|world| _ = world.expect(&on(&[1], "4g"), JobResult::Applied), "4g.40gb@0"),
        (|world| _ = world.expect(&on(&[1], "7g"), JobResult::Unchanged), SEVEN),
        (|world| _ = world.expect(&Request { persist: false, ..on(&[1], "4g") }, JobResult::Applied), SEVEN),
        (|world| _ = world.expect(&remove(&[1], "7g"), JobResult::Applied), "on"),
        (|world| world.engine().forget(&[GpuRef::Index(1)], "test").unwrap(), "on"),
        (
            |world| {
                world.plant(Trap::new(Call::CreateGi, DRIVER_ERROR));
                world.expect(&on(&[1], "4g"), JobResult::RolledBack);
            },
            SEVEN,
        ),
        (
            |world| {
                world.expect(&on(&[1], "4g"), JobResult::Applied);
                world.expect(&undo(), JobResult::Applied);
            },
            SEVEN,
        ),
    ];
    for (request, other) in cases {
        let world = waiting(&[0]);
        request(&world);
        assert_eq!(
            (world.hardware().remove(0), world.state()),
            (format!("{SEVEN} (pending)"), HostState::RebootRequired)
        );
        assert_boots_to(&world, ["off", other]);
    }
}

#[test]
fn a_request_for_one_of_its_gpus_takes_only_that_one_and_says_so() {
    let world = waiting(&[0, 1]);
    let report = world.expect(&on(&[1], "4g"), JobResult::Applied);
    assert_says(report.warnings.concat(), &["withdraws job 2", "GPU 1"]);
    assert_boots_to(&world, ["off", "4g.40gb@0"]);

    let world = waiting(&[0, 1]);
    world.engine().forget(&[GpuRef::Index(1)], "test").unwrap();
    assert_boots_to(&world, ["off", "on"]);
}

#[test]
fn one_reboot_finishes_two_jobs_and_each_may_have_another() {
    for (request, result) in
        [(never(on(&[1], "all-disabled")), JobResult::RebootRequired), (on(&[1], "all-disabled"), JobResult::Rebooting)]
    {
        let world = waiting(&[0]);
        world.expect(&request, result);
        assert_boots_to(&world, ["off", "off"]);
        world.set_hardware(1, SEVEN);
        world.expect(&on(&[1], "all-disabled"), JobResult::Rebooting);
    }
}

#[test]
fn it_outlasts_a_kill_or_a_power_cut_at_each_step_of_a_job_on_another_gpu() {
    for loses_power in [false, true] {
        for step in 0.. {
            let world = waiting(&[0]);
            world.trace.kill_before("", step);
            let ended = world.trace.unless_killed(|| world.submit(&on(&[1], "4g")));
            if !loses_power {
                world.restart();
            }
            world.power_off(Loss::Everything);
            let has_saved = world.saved().unwrap().layout == "4g";
            world.boot();
            assert_boots_to(&world, ["off", if has_saved { "4g.40gb@0" } else { SEVEN }]);
            if ended.is_some() {
                break;
            }
        }
    }
}

#[test]
fn it_outlasts_a_driver_reload_after_which_another_gpu_needs_a_reboot() {
    let world = waiting(&[0]);
    world.configure(|settings| settings.reboot = RebootPolicy::Never);
    world.set_hardware(1, "off");
    world.machine(Machine::reload_driver);
    assert_eq!(world.engine().boot().unwrap().unwrap().result, JobResult::RebootRequired);
    assert_boots_to(&world, ["off", SEVEN]);
}

#[test]
fn a_cancel_that_comes_after_the_request_for_a_reboot_is_refused() {
    let world = World::with("A100", "7g");
    world.pass_through(Passthrough::default());
    let outside = world.clone();
    world.trace.before("reboot", 0, move || {
        let engine = outside.engine();
        outside
            .trace
            .before("disk", 0, move || assert_eq!(engine.cancel(None, "test").unwrap_err().kind, FaultKind::Busy));
    });
    assert_eq!(world.expect(&Request::new("all-disabled"), JobResult::Rebooting).cancelled_by, None);
}
