//! Reported failures of results, names and needless disturbance. Those of clients, boots and reboots are with their topic.

use migd::gpu::sim::machine::{Call, Effect, Trap};
use migd::model::{ComputeInstance, FaultKind, HostState, JobResult, Plan, RebootPolicy, Request, Viewer};

use crate::world::*;

fn devices(world: &World) -> Vec<ComputeInstance> {
    let mig = world.status().gpus.remove(0).gpu.mig.unwrap();
    mig.instances.into_iter().flat_map(|instance| instance.compute).collect()
}

fn plan(world: &World, layout: &str) -> Result<Plan, migd::model::Fault> {
    world.engine().plan(&Request::new(layout), &world.engine().read().unwrap(), &Viewer::Root)
}

#[test]
fn a_profile_that_the_card_lacks_is_refused() {
    let world = World::with("A100-80GB", "all-1g.10gb");
    for layout in ["2g.10gb:3", "all-2g.10gb"] {
        assert_says(world.refusal(&Request::new(layout)), &["did you mean 2g.20gb"]);
    }
}

#[test]
fn a_create_that_only_claims_to_work_fails_the_job() {
    for call in [Call::CreateGi, Call::CreateCi] {
        let world = World::with("A100-80GB", "1g");
        let before = (world.hardware(), world.saved());
        world.configure(|settings| settings.reboot = RebootPolicy::Never);
        world.plant_for_ever(call, Effect::Ignore);
        let fault = world.expect(&Request::new("1g,3g"), JobResult::RolledBack).error.unwrap();
        assert_eq!((fault.kind, (world.hardware(), world.saved())), (FaultKind::Mismatch, before));
    }
}

#[test]
fn a_whole_instance_gets_all_its_sms() {
    assert_eq!(devices(&World::with("GB200", "1g.47gb"))[0].sms, 32);
    assert_eq!(devices(&World::with("H100", "1g.20gb"))[0].sms, 26);
    assert_eq!(devices(&World::with("H100", "1c.2g.20gb:2")).len(), 2);
}

#[test]
fn the_usable_one_of_two_whole_gpu_compute_profiles_is_taken() {
    assert_eq!(devices(&World::with("A100-40GB", "7g.40gb"))[0].profile_index, 4);
}

#[test]
fn a_bare_gpu_instance_is_shown_and_then_reused_or_removed() {
    for (layout, destroys, instances) in [("all-1g.10gb", 0, 7), ("all-enabled", 1, 0)] {
        let world = World::with("A100", "all-enabled");
        world.machine(|machine| machine.create(0, "1g.10gb", Some(3), Some(&[]))).unwrap();
        assert_says(world.status().problems.concat(), &["1g.10gb at 3 has no compute instance"]);
        world.apply(layout);
        assert_eq!(world.machine(|it| (it.counters.destroys, it.gpus[0].instances.len())), (destroys, instances));
    }
}

#[test]
fn a_failed_compute_instance_leaves_no_bare_gpu_instance() {
    for nth in 1..=7 {
        let world = World::with("A100", "all-enabled");
        world.plant(Trap { nth, ..Trap::new(Call::CreateCi, DRIVER_ERROR) });
        world.expect(&Request::new("all-1g.10gb"), JobResult::RolledBack);
        assert_eq!(world.hardware(), ["on"]);
    }
}

#[test]
fn the_drivers_name_counts_and_not_the_memory_size() {
    let world = World::new("A100-80GB");
    world.machine(|machine| machine.gpus[0].memory_mib = 79 * 1024);
    assert_eq!(world.apply("7g.80gb").devices, [("7g.80gb".parse().unwrap(), 1)].into());
}

#[test]
fn an_unknown_board_works_with_its_own_table() {
    let world = World::new("GB200");
    world.machine(|machine| {
        let mut table = machine.gpus[0].table().to_vec();
        table.iter_mut().for_each(|profile| profile.name = profile.name.replace("23gb", "24gb"));
        (machine.gpus[0].device_id, machine.gpus[0].profiles) = (0x7777_10DE, Some(table));
    });
    assert_eq!(world.apply("all-1g.24gb").devices, [("1g.24gb".parse().unwrap(), 7)].into());
}

#[test]
fn a_missing_card_shifts_nothing() {
    let world = World::new("3xH100");
    world.expect(&on(&[0], "7g"), JobResult::Applied);
    world.expect(&from_file("{devices: ['0f:00.0'], mig-enabled: true, mig-devices: {4g: 1}}"), JobResult::Applied);
    world.machine(|machine| machine.remove_gpu(0)).unwrap();
    assert_says(world.reboot().unwrap().error.unwrap(), &["0000:07:00.0 is missing"]);
    assert_eq!((world.hardware(), world.state()), (vec!["4g.40gb@0".into(), "off".into()], HostState::Failed));
}

#[test]
fn each_suffix_takes_its_own_profile_id() {
    let world = World::new("RTX-PRO-6000");
    for (suffix, id, count) in [("", 14, 4), (".me", 21, 1), (".gfx", 47, 4), (".me.all", 65, 1), ("-me", 67, 4)] {
        world.apply(&format!("all-1g.24gb{suffix}"));
        let ids: Vec<u32> = world.machine(|it| it.gpus[0].instances.iter().map(|it| it.profile_id).collect());
        assert_eq!(ids, vec![id; count]);
    }
    assert_says(world.refusal(&Request::new("1g.24gb+me:2")), &["the limit is 1"]);
}

#[test]
fn an_instance_is_added_beside_a_busy_one() {
    let world = World::with("A30", "1g.6gb");
    world.occupy(0, Some(0));
    let busy = devices(&world).remove(0);
    assert_eq!(world.apply("1g.6gb:2").driver_changes, 2);
    assert_eq!((world.trace.count("gpu destroy"), devices(&world).remove(0)), (0, busy));
}

#[test]
fn a_busy_instance_survives_or_refuses_the_job() {
    let world = World::with("A100-40GB", "all-balanced");
    assert_eq!(world.hardware(), ["2g.10gb@0 1g.5gb@2 1g.5gb@3 3g.20gb@4"]);
    world.occupy(0, Some(4));
    assert_says(world.refusal(&Request::new("1g.5gb:7")), &["3g.20gb at 4"]);
    world.end_processes();
    world.occupy(0, Some(3));
    world.apply("1g.5gb:7");
    assert_eq!((world.trace.count("gpu destroy GPU"), devices(&world)[3].users.len()), (2, 1));
}

#[test]
fn a_new_gpu_is_configured_without_the_working_one() {
    let world = World::with("A100-40GB", "3g.20gb:2");
    world.occupy(0, Some(0));
    world.machine(|machine| machine.add_gpus("A100-40GB").map(|()| machine.log.clear())).unwrap();
    assert_eq!(world.apply("3g.20gb:2").driver_changes, 5);
    assert!(world.machine(|machine| machine.log.iter().all(|record| record.gpu == 1)));
}

#[test]
fn gpus_that_a_layout_omits_are_unmanaged() {
    let world = World::new("8xA100");
    (0..4).for_each(|gpu| world.machine(|machine| machine.create(gpu, "7g.80gb", None, None)).unwrap());
    let request = from_file("{devices: [4, 5, 6, 7], mig-enabled: true, mig-devices: {4g: 1}}");
    world.expect(&request, JobResult::Applied);
    world.expect(&request, JobResult::Unchanged);
    let status = world.status();
    assert_eq!((status.state, &world.hardware()[3][..]), (HostState::Ready, "7g.80gb@0"));
    assert!(status.gpus.iter().all(|it| it.layout.is_some() == (it.gpu.index >= 4)));
}

#[test]
fn a_plan_says_what_would_happen_and_does_none_of_it() {
    let world = World::new("A100-40GB");
    let fitting = plan(&world, "4g.20gb,3g.20gb").unwrap();
    assert_eq!(fitting.gpus[0].outcome().iter().map(|it| it.start).collect::<Vec<_>>(), [0, 4]);
    assert_eq!((fitting.units.stop.len(), fitting.reset.len(), fitting.reboot_likely), (2, 1, false));
    assert_eq!(plan(&world, "1g.10gb:4,1g.5gb:3").unwrap_err().kind, FaultKind::DoesNotFit);
    assert_eq!(world.trace.only(&["gpu", "stop", "disk"]), NOTHING);
}
