//! Cancelling, stopping the daemon, and waiting for blockers.

use std::time::Duration;

use migd::engine::Engine;
use migd::gpu::sim::machine::{DriverState, Machine};
use migd::model::{FaultKind, HostState, JobResult, Request};

use crate::apply::mixed_job;
use crate::world::*;

#[test]
fn a_cancel_or_a_stop_rolls_back_at_the_next_step() {
    let (new, request) = mixed_job(false);
    new.expect(&request, JobResult::Applied);
    let ways: [fn(&Engine); 2] = [|engine| engine.cancel(None, "test").unwrap(), Engine::stop];
    let last_change = new.trace.count("gpu") - 1;
    let points = [("stop", 0), ("stop", 1)].into_iter().chain((0..last_change).map(|change| ("gpu", change)));
    for ((effect, skip), ask) in points.flat_map(|point| ways.map(|way| (point, way))) {
        let (world, request) = mixed_job(false);
        let old = (world.hardware(), world.saved());
        let engine = world.engine();
        world.trace.before(effect, skip, move || ask(&engine));
        assert_eq!(world.expect(&request, JobResult::RolledBack).error.unwrap().kind, FaultKind::Cancelled);
        assert_eq!((world.hardware(), world.saved()), old, "{effect} {skip}");
        assert!(world.trace.count("gpu") <= 2 * (skip + 1), "it went on after {effect} {skip}");
        assert_eq!(world.state(), HostState::Ready);
        world.assert_clients_run();
    }
}

#[test]
fn a_cancel_after_the_save_comes_too_late_and_does_not_reach_the_next_job() {
    let world = World::with("H100", "7g");
    let engine = world.engine();
    world.trace.before("start", 0, move || engine.cancel(None, "test").unwrap());
    world.apply("3g");
    world.assert_clients_run();
    world.apply("7g");
}

#[test]
fn a_cancel_reaches_only_the_job_that_it_names() {
    let world = World::with("H100", "7g");
    assert_eq!(world.engine().cancel(None, "test").unwrap_err().kind, FaultKind::NoJob);
    let engine = world.engine();
    world
        .trace
        .before("gpu", 0, move || assert_eq!(engine.cancel(Some(1), "test").unwrap_err().kind, FaultKind::NoJob));
    assert_eq!(world.apply("3g").id, 2);
}

fn patiently(limit: Duration) -> (World, Request) {
    let world = World::with("H100", "7g");
    world.occupy(0, Some(0));
    (world, Request { wait_idle: Some(limit), ..Request::new("3g") })
}

#[test]
fn wait_idle_keeps_the_clients_running_until_the_blockers_leave() {
    let (world, request) = patiently(Duration::from_secs(60));
    let outside = world.clone();
    world.trace.before("read", 3, move || {
        assert_eq!(outside.actions(), NOTHING);
        outside.end_processes();
    });
    world.expect(&request, JobResult::Applied);
}

#[test]
fn wait_idle_ends_at_its_deadline_or_on_a_cancel() {
    let (world, request) = patiently(Duration::from_millis(5));
    assert_eq!(world.refusal(&request).kind, FaultKind::InUse);

    let (world, request) = patiently(Duration::MAX);
    let engine = world.engine();
    world.trace.before("read", 2, move || engine.cancel(None, "test").unwrap());
    assert_eq!(world.expect(&request, JobResult::RolledBack).error.unwrap().kind, FaultKind::Cancelled);
    assert_eq!(world.actions(), NOTHING);
}

#[test]
fn a_job_of_migds_own_is_finished_in_spite_of_a_stop() {
    for job in [Engine::boot, Engine::repair] {
        let world = World::with("2xH100", "3g:2");
        let layout = world.hardware();
        world.machine(Machine::reload_driver);
        let engine = world.engine();
        world.trace.before("gpu", 3, move || engine.stop());
        assert_eq!(job(&world.engine()).unwrap().unwrap().result, JobResult::Applied);
        assert_eq!((world.hardware(), world.state()), (layout, HostState::Ready));
        world.assert_clients_run();
    }
}

#[test]
fn a_job_that_is_stopped_while_it_waits_for_the_driver_falls_to_the_next_daemon() {
    for was_killed in [false, true] {
        let world = World::with("H100", "7g");
        world.configure(|settings| settings.boot.driver_timeout = Duration::from_secs(60));
        if was_killed {
            world.trace.kill_before("gpu create", 1);
            assert!(world.trace.unless_killed(|| world.submit(&Request::new("3g:2"))).is_none());
        } else {
            world.machine(Machine::reload_driver);
        }
        world.machine(|machine| machine.host.driver = DriverState::Absent);
        let engine = world.engine();
        world.trace.before("open", 1, move || engine.stop());
        if was_killed { world.engine().recover() } else { world.engine().boot() }.unwrap();
        world.assert_clients_run();

        world.machine(|machine| machine.host.driver = DriverState::Loaded);
        world.restart();
        assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into()], HostState::Ready));
        world.assert_clients_run();
    }
}
