//! What an apply saves, judged by what the next boot brings back.

use migd::model::{GpuRef, HostState, JobResult, LayoutRequest, Request};

use crate::world::*;

const WHOLE: &str = "7g.80gb@0";

fn after_boot(world: &World) -> Vec<String> {
    world.reboot();
    world.hardware()
}

#[test]
fn all_stays_all_and_an_index_is_pinned_to_its_address() {
    let world = World::with("2xH100", "7g");
    world.expect(&on(&[1], "4g"), JobResult::Applied);
    world.machine(|machine| machine.add_gpus("H100").and_then(|()| machine.remove_gpu(0))).unwrap();
    assert_eq!((after_boot(&world), world.state()), (vec!["4g.40gb@0".into(), WHOLE.into()], HostState::Ready));
}

#[test]
fn a_swapped_card_takes_its_slots_layout_and_stale_placements_are_ignored() {
    let world = World::new("H100");
    world.expect(&on(&[0], "2g:2"), JobResult::Applied);
    world.machine(|machine| machine.remove_gpu(0).and_then(|()| machine.add_gpus("RTX-PRO-6000"))).unwrap();
    assert_eq!(after_boot(&world), ["2g.48gb@0 2g.48gb@6"]);
}

#[test]
fn a_uuid_follows_its_card() {
    let world = World::new("2xH100");
    let uuid = GpuRef::Uuid(world.machine(|machine| machine.gpus[0].uuid.clone()));
    let entry = format!("{{devices: [{uuid}], mig-enabled: true, mig-devices: {{7g: 1}}}}");
    world.expect(&from_file(&entry), JobResult::Applied);
    world.machine(|machine| {
        let [first, second] = &mut machine.gpus[..] else { unreachable!() };
        std::mem::swap(&mut first.uuid, &mut second.uuid);
    });
    assert_eq!(after_boot(&world), ["off", WHOLE]);
}

#[test]
fn mode_only_replaces_only_the_mode() {
    let mode_only = |layout| Request::from(LayoutRequest { mode_only: true, ..LayoutRequest::new(layout) });
    let world = World::new("2xH100");
    world.expect(&on(&[0], "7g"), JobResult::Applied);
    world.expect(&mode_only("3g"), JobResult::Applied);
    assert_eq!(world.hardware(), [WHOLE, "on"]);
    assert_eq!(after_boot(&world), [WHOLE, "on"]);
    world.expect(&mode_only("all-disabled"), JobResult::Applied);
    assert_eq!(after_boot(&world), ["off", "off"]);
}

#[test]
fn keep_leaves_the_instances_to_another_tool() {
    let world = World::with("H100", "7g");
    assert!(
        world.expect(&from_file("{devices: all, mig-enabled: true, mig-devices: keep}"), JobResult::Unchanged).changed
    );
    world
        .machine(|machine| machine.destroy(0, 0).and_then(|()| machine.create(0, "1g.10gb", None, Some(&[]))))
        .unwrap();
    assert_eq!((world.state(), after_boot(&world)), (HostState::Ready, vec!["on".into()]));
}

#[test]
fn without_persist_the_next_boot_brings_the_saved_layout() {
    let world = World::with("H100", "7g");
    world.expect(&Request { persist: false, ..Request::new("3g") }, JobResult::Applied);
    assert_eq!((world.state(), after_boot(&world)), (HostState::Drifted, vec![WHOLE.into()]));
}

#[test]
fn forget_releases_gpus_and_changes_none() {
    let world = World::with("3xH100", "7g");
    world.engine().forget(&[GpuRef::Index(1)], "test").unwrap();
    assert_eq!((world.actions(), after_boot(&world)), (vec![], vec![WHOLE.into(), "off".into(), WHOLE.into()]));
    world.expect(&on(&[1], "4g"), JobResult::Applied);
    assert_eq!(after_boot(&world), [WHOLE, "4g.40gb@0", WHOLE]);
    world.engine().forget(&[], "test").unwrap();
    assert_eq!((after_boot(&world), world.state()), (vec!["off".to_owned(); 3], HostState::Unmanaged));
}

#[test]
fn a_card_that_is_gone_can_be_forgotten() {
    let world = World::new("2xH100");
    world.expect(&on(&[0, 1], "7g"), JobResult::Applied);
    world.machine(|machine| machine.remove_gpu(1)).unwrap();
    assert_says(world.status().problems.concat(), &["migctl forget --gpu 0000:0f:00.0"]);
    world.engine().forget(&["0000:0f:00.0".parse().unwrap()], "test").unwrap();
    assert_eq!((world.state(), after_boot(&world)), (HostState::Ready, vec![WHOLE.into()]));
}

#[test]
fn the_file_does_not_grow_with_each_apply() {
    let world = World::with("2xH100", "7g");
    let round = || {
        world.expect(&on(&[0], "3g"), JobResult::Applied);
        world.expect(&from_file("{devices: all, device-filter: H100, mig-enabled: false}"), JobResult::Applied);
        world.engine().forget(&[GpuRef::Index(1)], "test").unwrap();
        world.saved().unwrap()
    };
    assert_eq!(round(), round());
}
