//! Pools of whole GPUs, and jobs beside a GPU that is leased whole.

use std::time::Duration;

use migd::gpu::sim::machine::{Call, Host, Trap, UserKind};
use migd::model::{FaultKind, HostState, JobResult, LayoutRequest, LeaseState, Request, Severity, Viewer};

use super::pool;
use crate::world::*;

const WHOLE: &str = "{devices: all, mig-enabled: false, on-demand: true}";

fn whole_pool(spec: &str) -> World {
    let world = World::new(spec);
    assert!(world.submit(&from_file(WHOLE)).unwrap().result.is_success());
    world
}

fn pools(world: &World) -> Vec<bool> {
    world.status().gpus.iter().map(|gpu| gpu.on_demand).collect()
}

fn mode_only(layout: &str) -> Request {
    LayoutRequest { mode_only: true, ..LayoutRequest::new(layout) }.into()
}

#[test]
fn any_gpu_can_be_in_a_pool_of_whole_gpus_and_keeps_its_lease_through_a_reboot() {
    for spec in ["2xT4", "A100,T4", "A30,H100"] {
        let world = whole_pool(spec);
        let saved = world.saved();
        let lease = world.acquire(7, named("gpu:2", "train")).unwrap();
        assert!(world.trace.access().pools.iter().map(|gpu| gpu.is_whole).eq([true, true]), "{spec}");
        world.expect(&from_file(WHOLE), JobResult::Unchanged);
        world.expect(&mode_only("all-disabled"), JobResult::Unchanged);
        world.reboot();
        assert_eq!((world.leases(), world.state(), world.saved()), (vec![lease], HostState::Ready, saved), "{spec}");
        assert!(world.status().gpus.iter().all(|gpu| gpu.room.is_empty() && gpu.gpu.lease.is_some()));
        let findings = world.engine().doctor(&world.engine().read(), &Viewer::Root);
        assert!(findings.iter().all(|it| it.severity == Severity::Ok || it.check == "persistence"), "{findings:?}");
        assert_says(world.acquire(8, request("1g")).unwrap_err(), &["gpu"]);
    }
}

#[test]
fn nothing_takes_the_pool_from_under_a_whole_gpu_until_its_lease_has_ended() {
    for spec in ["T4", "A100", "H100"] {
        let world = whole_pool(spec);
        world.acquire(7, named("gpu", "train")).unwrap();
        let by_index = from_file("{devices: [0], mig-enabled: false}");
        for request in [Request::new("all-disabled"), on(&[0], "all-disabled"), by_index, undo()] {
            assert_says(world.refusal(&request), &["train"]);
        }
        assert_says(world.engine().forget(&[], "test").unwrap_err(), &["train"]);
        for request in [add(&[0], "1g"), remove(&[0], "1g")] {
            assert_says(world.refusal(&request), &["pool of whole GPUs"]);
        }
        world.release(7, "train").unwrap();
        assert!(world.submit(&Request::new("all-disabled")).unwrap().result.is_success());
        world.step();
        assert_eq!((pools(&world), world.trace.access().pools), (vec![false], vec![]), "{spec}");
        assert_eq!(world.acquire(7, request("gpu")).unwrap_err().kind, FaultKind::NoPool);
        world.submit(&undo()).unwrap();
        world.acquire(7, request("gpu")).unwrap();
    }
}

#[test]
fn a_layout_for_all_gpus_with_mig_leaves_the_pool_of_one_without() {
    let world = whole_pool("A100,T4");
    world.acquire(7, on_gpu(1, request("gpu"))).unwrap();
    world.apply("all-balanced");
    world.expect(&Request::new("all-balanced"), JobResult::Unchanged);
    assert_eq!((pools(&world), world.leases()[0].state), (vec![false, true], LeaseState::Active));
    world.expect(&undo(), JobResult::Applied);
    assert_eq!((pools(&world), world.state()), (vec![true, true], HostState::Ready));
}

#[test]
fn a_leased_instance_keeps_its_gpu_out_of_a_pool_of_whole_gpus() {
    let world = pool("H100");
    world.acquire(7, named("1g", "nb")).unwrap();
    assert_says(world.refusal(&from_file(WHOLE)), &["nb"]);
}

#[test]
fn a_mig_pool_that_becomes_one_of_whole_gpus_keeps_its_lease_and_never_turns_mig_on() {
    let world = World::new("H100");
    world.machine(|machine| machine.host.version = Host::R535.into());
    world.apply("all-on-demand");
    world.acquire(7, named("gpu", "train")).unwrap();
    assert!(world.submit(&from_file(WHOLE)).unwrap().result.is_success());
    world.release(7, "train").unwrap();
    world.restart();
    world.acquire(7, bound("gpu")).unwrap();
    world.exit(7);
    world.pass(600);
    assert_eq!((world.hardware(), world.state()), (vec!["off".into()], HostState::Ready));
}

#[test]
fn a_job_on_another_gpu_leaves_a_gpu_whose_mig_is_off_for_a_lease_alone() {
    let world = pool("2xH100");
    world.acquire(7, on_gpu(0, named("gpu", "train"))).unwrap();
    world.expect(&mode_only("all-enabled"), JobResult::Unchanged);
    let layout = from_file(
        "{devices: [0], mig-enabled: true, on-demand: true}, {devices: [1], mig-enabled: true, mig-devices: {7g: 1}}",
    );
    world.plant(Trap::new(Call::CreateCi, DRIVER_ERROR));
    world.expect(&layout, JobResult::RolledBack);
    world.expect(&layout, JobResult::Applied);
    world.expect(&undo(), JobResult::Applied);
    assert_eq!((world.hardware(), world.trace.count("gpu reset")), (vec!["off".into(), "on".into()], 0));
    assert_eq!((world.leases()[0].state, world.state()), (LeaseState::Active, HostState::Ready));
}

#[test]
fn add_refuses_a_gpu_that_is_leased_whole_and_turns_mig_on_afterwards() {
    let world = pool("H100");
    world.acquire(7, named("gpu", "train")).unwrap();
    for request in [add(&[0], "1g"), remove(&[0], "1g"), undo()] {
        assert_says(world.refusal(&request), &["train"]);
    }
    world.release(7, "train").unwrap();
    world.expect(&add(&[], "7g"), JobResult::Applied);
    assert_eq!((world.hardware(), pools(&world)), (vec!["7g.80gb@0".into()], vec![true]));
    world.expect(&undo(), JobResult::Applied);
    assert_eq!(world.state(), HostState::Ready);
    world.acquire(7, request("gpu")).unwrap();
}

#[test]
fn a_whole_gpu_is_granted_once_it_has_registered_with_the_fabric() {
    let start_manager =
        |world: &World| _ = world.spawn(0, None, UserKind::FabricManager, "nv-fabricmanage", "fabric.service");
    let looks = |world: &World| {
        world.trace.clear();
        world.acquire(7, request("gpu")).map(|_| world.trace.count("fabric"))
    };
    let on_nvswitch = || {
        let world = pool("H100");
        world.machine(|machine| machine.host.nvswitch = true);
        world
    };
    assert_eq!(looks(&pool("H100")), Ok(1));

    let world = on_nvswitch();
    world.trace.clear();
    let outside = world.clone();
    world.trace.before("fabric", 2, move || start_manager(&outside));
    world.acquire(7, request("gpu")).unwrap();
    assert_eq!(world.trace.count("fabric"), 3);

    let world = on_nvswitch();
    world.configure(|settings| settings.timeouts.driver_call = Duration::from_millis(100));
    assert_says(looks(&world).unwrap_err(), &["GPU 0", "NVLink fabric", "nvidia-fabricmanager"]);
    let mut receipt = world.queue(8, waiting("gpu"));
    start_manager(&world);
    world.pass(600);
    assert!(served(&mut receipt).is_some());
}
