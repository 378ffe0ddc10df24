//! Status is the hardware's truth, and a repair destroys nothing that is busy.

use migd::gpu::sim::machine::{Call, Passthrough, Trap};
use migd::model::{HostState, JobResult, OnFailure, Request};

use crate::world::*;

fn repair(world: &World) -> Option<JobResult> {
    world.engine().repair().unwrap().map(|report| report.result)
}

/// Replaces a GPU's 7g with a busy 1g, which no repair may touch.
pub fn squat(world: &World, gpu: usize) {
    world.machine(|machine| {
        machine.gpus[gpu].instances.clear();
        machine.create(gpu, "1g.10gb", Some(0), None).unwrap();
    });
    world.occupy(gpu, Some(0));
}

#[test]
fn an_instance_removed_by_hand_is_shown_and_put_back_beside_a_busy_one() {
    let world = World::with("2xH100", "all-balanced");
    let before = (world.hardware(), world.saved());
    assert_eq!(repair(&world), None);
    world.machine(|machine| machine.destroy(1, 4)).unwrap();
    world.occupy(1, Some(0));
    assert_eq!(world.state(), HostState::Drifted);
    assert_eq!(world.status().problems, ["GPU 1 (0000:0f:00.0): 3g.40gb: found 0, wanted 1"]);
    assert_eq!((repair(&world), world.trace.count("gpu")), (Some(JobResult::Applied), 2));
    assert_eq!(((world.hardware(), world.saved()), world.state()), (before, HostState::Ready));
    world.assert_clients_run();
}

#[test]
fn a_mode_left_pending_by_hand_is_drift_and_is_mended_with_no_outage() {
    let world = World::with("A100", "7g");
    world.machine(|machine| machine.gpus[0].pending = false);
    assert_eq!((world.state(), repair(&world)), (HostState::Drifted, Some(JobResult::Applied)));
    assert_eq!((world.hardware(), world.trace.count("stop")), (vec!["7g.80gb@0".into()], 0));
}

#[test]
fn a_repair_passes_over_a_gpu_where_a_busy_instance_is_in_the_way() {
    let world = World::with("2xH100", "7g");
    squat(&world, 0);
    assert_eq!((repair(&world), world.actions()), (None, vec![]));
    world.machine(|machine| machine.destroy(1, 0)).unwrap();
    repair(&world);
    assert_eq!((world.hardware(), world.state()), (vec!["1g.10gb@0".into(), "7g.80gb@0".into()], HostState::Drifted));
}

#[test]
fn a_try_at_a_repair_that_makes_no_job_is_never_shown_as_applying() {
    let world = World::with("H100", "7g");
    squat(&world, 0);
    let (outside, (sender, readers)) = (world.clone(), std::sync::mpsc::channel());
    world.trace.before("open", 0, move || {
        sender.send(std::thread::spawn(move || outside.state())).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(100));
    });
    assert_eq!(repair(&world), None);
    assert_eq!(readers.recv().unwrap().join().unwrap(), HostState::Drifted);
}

#[test]
fn a_partial_repair_neither_clears_failed_nor_releases_held_clients() {
    let world = World::with("2xH100", "7g");
    world.configure(|settings| settings.boot.on_failure = OnFailure::HoldClients);
    world.plant(Trap { times: Some(2), ..Trap::new(Call::CreateGi, DRIVER_ERROR) });
    world.reboot();
    squat(&world, 0);
    repair(&world);
    assert_eq!((world.state(), world.running()), (HostState::Failed, vec![]));
}

#[test]
fn a_repair_never_reboots_and_one_that_failed_does_not_stop_the_clients_again() {
    let world = World::with("A100", "7g");
    world.pass_through(Passthrough::default());
    world.machine(|machine| machine.force_mode(0, false)).unwrap();
    assert_eq!(repair(&world), Some(JobResult::Failed));
    assert_eq!((repair(&world), world.trace.count("reboot"), world.trace.count("stop kubelet")), (None, 0, 1));
    world.assert_clients_run();
}

#[test]
fn an_edited_layout_is_shown_and_the_same_name_applies_it() {
    let world = World::new("A100");
    world.define("{devices: all, mig-enabled: true, mig-devices: {3g.40gb: 2}}");
    world.apply("site");
    world.define("{devices: all, mig-enabled: true, mig-devices: {1g.10gb: 3, 2g.20gb: 2}}");
    assert_says(world.status().warnings.concat(), &["edited", "1g.10gb: found 0, wanted 3"]);
    assert_eq!(world.apply("site").devices.values().sum::<u32>(), 5);
    assert_eq!(world.status().warnings, NOTHING);
}

#[test]
fn the_last_hundred_jobs_survive_a_restart_with_who_asked() {
    let world = World::with("A30", "4g");
    (0..101).for_each(|_| _ = world.expect(&Request::new("4g"), JobResult::Unchanged));
    world.restart();
    let history = world.engine().history().unwrap();
    assert!(history.iter().map(|job| job.id).eq(3..=102) && history.iter().all(|job| job.requested_by == "test"));
}
