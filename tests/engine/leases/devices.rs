//! Leases of several devices and of whole GPUs.

use migd::gpu::sim::machine::{Call, Effect, Trap, UserKind, code};
use migd::model::{FaultKind, Grant, HostState, JobResult, LeaseState, Request};

use super::{pool, pool_beside};
use crate::world::*;

#[test]
fn several_devices_come_in_the_order_of_the_request_and_all_or_none() {
    let world = pool("2xH100");
    let lease = world.acquire(7, named("1g,4g:2,3g", "job")).unwrap();
    assert_eq!((lease.profiles().as_str(), &lease.device), ("1g.10gb,4g.40gb:2,3g.40gb", &lease.devices[0]));
    let uuids: Vec<&str> = lease.devices.iter().map(|device| device.uuid.as_deref().unwrap()).collect();
    assert_eq!(Grant::of_lease(&lease).variables()[0].1, uuids.join(","));
    assert_says(world.disk.text("/run/migd/leases/job.env").unwrap(), &[&uuids.join(",")]);

    let before = world.hardware();
    assert_eq!(world.acquire(8, request("1g:3")).unwrap_err().kind, FaultKind::NoRoom);
    world.plant(Trap { nth: 3, ..Trap::new(Call::Change, DRIVER_ERROR) });
    assert_eq!(world.acquire(8, request("1g:2")).unwrap_err().kind, FaultKind::Driver);
    assert_eq!(world.hardware(), before);
    world.reboot();
    assert_eq!((world.hardware(), world.leases()[0].state), (before, LeaseState::Active));
}

#[test]
fn what_could_never_be_served_says_what_would_work() {
    let refused = |world: &World, profile, words: &[&str]| {
        let fault = world.acquire(7, waiting(profile)).unwrap_err();
        assert_eq!(fault.kind, FaultKind::DoesNotFit, "{fault}");
        assert_says(fault, words);
    };
    refused(&pool("2xH100"), "gpu:3", &["even when they are empty", "gpu:2"]);
    refused(&pool("H100"), "4g,3g,1g", &["even when they are empty", "1g.10gb:7"]);
    refused(&pool("2xA100"), "gpu", &["7g", "a pool of whole GPUs"]);
    let world = World::new("H100");
    world.expect(&pool_beside("{1g.10gb: 1}"), JobResult::Applied);
    refused(&world, "gpu", &["not leased", "A lease can be"]);
}

#[test]
fn mig_goes_off_for_a_whole_gpu_and_on_for_the_next_instance_and_neither_is_drift() {
    let world = pool("2xH100");
    let lease = world.acquire(7, bound("gpu:2")).unwrap();
    assert!(lease.devices.iter().all(|device| device.uuid.as_ref().unwrap().starts_with("GPU-")));
    assert_eq!((world.hardware(), world.state()), (vec!["off".into(), "off".into()], HostState::Ready));
    let access = world.trace.access();
    assert!(access.pools.iter().all(|gpu| gpu.is_whole) && access.openings[0].gpu_minors.len() == 2);
    world.expect(&Request::new("all-on-demand"), JobResult::Unchanged);
    for layout in ["all-disabled", "7g"] {
        assert_says(world.refusal(&Request::new(layout)), &["lease 1 of user7"]);
    }
    assert_says(world.engine().forget(&[], "test").unwrap_err(), &["lease 1"]);

    world.exit(7);
    world.step();
    assert_eq!((world.state(), world.trace.access().openings), (HostState::Ready, vec![]));
    world.acquire(8, bound("1g")).unwrap();
    world.trace.clear();
    assert_eq!(world.acquire(9, bound("gpu")).unwrap().device.gpu, 1);
    assert_eq!((world.actions(), world.state()), (vec![], HostState::Ready), "a GPU that is off stays off");
    assert_eq!(world.trace.access().pools.iter().map(|gpu| gpu.is_whole).collect::<Vec<_>>(), [false, true]);
}

#[test]
fn a_gpu_that_has_a_process_or_keeps_its_mode_is_passed_over_and_no_unit_stops() {
    let world = pool("3xH100");
    world.acquire(7, bound("gpu")).unwrap();
    world.exit(7);
    world.step();
    let stranger = world.spawn(0, None, UserKind::Compute, "python", "session-1.scope");
    world.plant(Trap::new(Call::Change, Effect::Code(code::IN_USE)));
    assert_eq!(world.acquire(8, bound("gpu")).unwrap().device.gpu, 2);
    assert_eq!(world.hardware(), ["off", "on", "off"]);
    assert_eq!(world.acquire(9, bound("1g")).unwrap().device.gpu, 1, "that GPU still gives instances");
    assert_says(world.acquire(10, bound("gpu")).unwrap_err(), &[&format!("PID {stranger}"), "without a lease"]);
    assert_eq!(world.trace.only(&["stop", "start", "restart"]), NOTHING);
}

#[test]
fn a_whole_gpu_is_held_by_its_processes_and_comes_back_after_a_reboot() {
    let world = pool("H100");
    let lease = world.acquire(7, named("gpu", "train")).unwrap();
    world.reboot();
    assert_eq!((world.leases(), world.hardware(), world.state()), (vec![lease], vec!["off".into()], HostState::Ready));
    let pid = world.occupy(0, None);
    assert_says(world.release(7, "train").unwrap_err(), &[&format!("in use by PID {pid}")]);
    world.exit(pid);
    world.release(7, "train").unwrap();
}

#[test]
fn the_list_says_what_is_free() {
    let world = pool("2xH100");
    world.acquire(7, request("4g")).unwrap();
    let free = world.lease_list(7).free.unwrap();
    let count = |profile: &str| free.iter().find(|it| it.profile.to_string() == profile).map(|it| it.count);
    assert_eq!(["1g.10gb", "3g.40gb", "7g.80gb", "gpu"].map(count), [10, 3, 1, 1].map(Some));
}
