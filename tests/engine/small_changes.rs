//! `add`, `remove` and `undo`.

use migd::gpu::sim::machine::{Call, Passthrough, Reset, Trap};
use migd::model::{Change, FaultKind, HostState, JobResult, RebootPolicy, Request, SmallChange, Viewer};

use crate::world::*;

fn uuid(world: &World, gpu: usize, instance: usize, compute: usize) -> String {
    let status = world.status();
    status.gpus[gpu].gpu.mig.as_ref().unwrap().instances[instance].compute[compute].uuid.clone().unwrap()
}

#[track_caller]
fn assert_lasts(world: &World, hardware: &[&str]) {
    assert_eq!(world.hardware(), hardware);
    assert_eq!((world.state(), world.status().warnings), (HostState::Ready, vec![]));
    world.reboot();
    assert_eq!(world.hardware(), hardware);
    assert_eq!(world.state(), HostState::Ready);
}

#[test]
fn add_makes_one_device_beside_busy_ones_and_saves_it() {
    let world = World::with("2xH100", "3g,1g");
    let before = world.hardware();
    world.occupy(1, Some(4));
    let plan = world.engine().plan(&add(&[1], "2g"), &world.engine().read().unwrap(), &Viewer::Root).unwrap();
    assert!(plan.changes && plan.saves && world.hardware() == before);

    let report = world.expect(&Request { expect_plan: Some(plan.digest), ..add(&[1], "2g") }, JobResult::Applied);

    assert_eq!((report.layout.as_str(), report.driver_changes), ("3g.40gb,2g.20gb,1g.10gb (2g added)", 2));
    let names: Vec<_> = world.status().gpus.into_iter().map(|gpu| gpu.layout.unwrap()).collect();
    assert_eq!(names, ["3g,1g", "3g.40gb,2g.20gb,1g.10gb"]);
    let after = world.hardware();
    assert!(before[1].split(' ').all(|old| after[1].contains(old)) && after[1].contains("2g.20gb"), "{after:?}");
    assert_lasts(&world, &[&before[0], &after[1]]);
}

#[test]
fn add_takes_the_first_gpu_with_room_and_turns_mig_on_only_for_a_named_one() {
    let world = World::new("4xA30");
    assert_says(world.refusal(&add(&[], "1g")), &["has MIG on", "--gpu"]);
    world.expect(&on(&[1], "4g"), JobResult::Applied);
    world.expect(&on(&[3], "2g"), JobResult::Applied);
    world.set_hardware(2, "on");

    world.expect(&add(&[], "2g"), JobResult::Applied);
    assert_eq!(world.refusal(&add(&[], "2g")).kind, FaultKind::DoesNotFit);
    assert_eq!(world.hardware(), ["off", "4g.24gb@0", "on", "2g.12gb@0 2g.12gb@2"]);
    world.expect(&add(&[0, 1], "4g"), JobResult::Applied);
    assert_eq!(world.hardware()[0], "4g.24gb@0");
}

#[test]
fn with_no_room_add_says_what_would_fit() {
    let world = World::new("3xH100");
    world.set_hardware(0, "1g.10gb@1 1g.10gb@5");
    world.apply("1g:2");
    world.expect(&on(&[2], "7g"), JobResult::Applied);

    let fault = world.refusal(&add(&[0, 2], "3g"));

    let advice =
        ["GPU 0 has room for 5 x 1g.10gb", "1 x 2g.20gb", "`migctl apply 3g,1g.10gb:2 --gpu 0`", "GPU 2 is full"];
    assert_says(&fault, &advice);
    assert_says(&fault, &["It would fit with `--gpu 1`"]);
    assert_says(world.refusal(&add(&[], "1g.5gb")), &["no profile 1g.5gb", "did you mean 1g.10gb"]);
    assert_says(world.refusal(&add(&[7], "1g")), &["no GPU 7"]);
}

#[test]
fn remove_takes_an_idle_device_of_a_profile_or_the_very_one_of_a_uuid() {
    let world = World::with("2xA30", "all-1g");
    world.occupy(1, Some(3));
    world.expect(&remove(&[1], "1g"), JobResult::Applied);
    assert_eq!(world.refusal(&remove(&[], &uuid(&world, 1, 2, 0))).kind, FaultKind::InUse);
    assert_says(world.refusal(&remove(&[0], &uuid(&world, 1, 0, 0))), &["there is no MIG-", "GPU 0 has 1g.6gb:4"]);
    assert_says(world.refusal(&remove(&[], "2g")), &["there is no 2g", "GPU 1 has 1g.6gb:3"]);

    world.expect(&remove(&[], &uuid(&world, 0, 1, 0).to_lowercase()), JobResult::Applied);

    assert_lasts(&world, &["1g.6gb@0 1g.6gb@2 1g.6gb@3", "1g.6gb@0 1g.6gb@1 1g.6gb@3"]);
}

#[test]
fn one_of_equal_compute_instances_comes_and_goes_alone() {
    let world = World::with("H100", "1c.3g:2");
    world.expect(&add(&[], "1c.3g"), JobResult::Applied);
    let [first, second, third] = [0, 1, 2].map(|compute| uuid(&world, 0, 0, compute));
    assert_eq!(world.expect(&remove(&[], &first), JobResult::Applied).driver_changes, 1);
    assert_eq!([0, 1].map(|compute| uuid(&world, 0, 0, compute)), [second.clone(), third.clone()]);

    world.occupy(0, world.machine(|machine| Some(machine.gpus[0].instances[0].start)));
    assert_eq!(world.refusal(&remove(&[], &second)).kind, FaultKind::InUse);
    world.end_processes();
    [second, third].iter().for_each(|uuid| _ = world.expect(&remove(&[], uuid), JobResult::Applied));
    assert_lasts(&world, &["on"]);
}

#[test]
fn a_drifted_gpu_is_saved_as_it_is_and_another_tools_is_refused() {
    let world = World::with("2xA30", "2g");
    world.set_hardware(0, "1g.6gb@0 1g.6gb@1= 2g.12gb@2");
    let report = world.expect(&remove(&[0], "2g"), JobResult::Applied);
    assert_says(report.warnings.concat(), &["GPU 0", "differed from its saved layout"]);
    assert_lasts(&world, &["1g.6gb@0 1g.6gb@1=", &world.hardware()[1]]);

    world.expect(&from_file("{devices: [1], mig-enabled: true, mig-devices: keep}"), JobResult::Unchanged);
    for request in [add(&[1], "1g"), remove(&[1], "2g"), remove(&[], &uuid(&world, 1, 0, 0))] {
        assert_says(world.refusal(&request), &["another tool manages"]);
    }
}

#[test]
fn undo_brings_back_the_placements_and_the_choice_and_a_second_one_redoes() {
    let world = World::new("A100,H100");
    assert_says(world.refusal(&undo()), &["none to undo"]);
    world.set_hardware(0, "2g.20gb@2 1g.10gb@5");
    let changes = [
        Request::new("2g,1g"),
        on(&[1], "all-7g"),
        add(&[0], "1g"),
        remove(&[0], "2g"),
        Request::new("all-disabled"),
        Request { persist: false, ..Request::new("all-balanced") },
    ];
    for change in changes {
        let before = (world.hardware(), world.saved());
        let id = world.submit(&change).unwrap().id;
        let after = (world.hardware(), world.saved());
        // None of these is a change.
        world.submit(&Request { expect_plan: Some("stale".into()), ..reapply() }).unwrap_err();
        world.restart();
        world.plant(Trap::new(Call::Change, DRIVER_ERROR));
        world.expect(&Request::new("4g"), JobResult::RolledBack);

        assert_says(world.expect(&undo(), JobResult::Applied).layout, &[&format!("(job {id} undone)")]);
        assert_eq!((world.hardware(), world.saved()), before, "{change:?}");
        world.expect(&undo(), JobResult::Applied);
        assert_eq!((world.hardware(), world.saved()), after, "{change:?}");
    }
}

#[test]
fn undo_reverses_a_forget_and_outlives_a_reboot_but_not_a_new_layout_setting() {
    let world = World::with("A30", "2g");
    let first = (world.hardware(), world.saved());
    world.engine().forget(&[], "test").unwrap();
    assert!(world.expect(&undo(), JobResult::Unchanged).changed);
    world.apply("all-1g");
    world.reboot();
    world.expect(&reapply(), JobResult::Unchanged);
    world.expect(&undo(), JobResult::Applied);
    assert_eq!((world.hardware(), world.saved()), first);

    world.configure(|settings| settings.layout = Some("4g".into()));
    world.reboot();
    assert_says(world.refusal(&undo()), &["has been replaced since job"]);
}

#[test]
fn a_change_that_took_a_reboot_can_be_undone_and_one_that_waits_for_it_is_cancelled_instead() {
    let world = World::with("A30", "2g");
    let first = (world.hardware(), world.saved());
    world.pass_through(Passthrough { reset: Reset::Unsupported, ..Passthrough::default() });
    let patiently = |request| Request { reboot: Some(RebootPolicy::Never), ..request };
    world.expect(&patiently(Request::new("all-disabled")), JobResult::RebootRequired);
    world.reboot();
    world.expect(&patiently(Request::new("4g")), JobResult::RebootRequired);
    assert_says(world.refusal(&undo()), &["waits for a reboot", "migctl cancel"]);
    world.engine().cancel(None, "test").unwrap();

    world.expect(&patiently(undo()), JobResult::RebootRequired);
    world.expect(&undo(), JobResult::Rebooting);
    world.reboot();

    assert_eq!(((world.hardware(), world.saved()), world.state()), (first, HostState::Ready));
}

#[test]
fn wherever_a_change_is_killed_undo_reverses_the_last_one_that_stands() {
    for (change, loses_power) in
        [(Request::new("all-1g"), false), (add(&[], "1g"), true), (undo(), false), (undo(), true)]
    {
        for point in 0.. {
            let world = World::with("A30", "4g");
            let first = (world.hardware(), world.saved());
            // The change before this one is to or from a host with nothing saved, which has no file to commit with.
            let first = if change.change == Change::Small(SmallChange::Undo) {
                (vec!["off".to_owned()], None)
            } else {
                world.apply("2g");
                first
            };
            let second = (world.hardware(), world.saved());
            world.trace.kill_before("", point);
            if world.trace.unless_killed(|| world.submit(&change)).is_some() {
                assert!(point > 10);
                break;
            }
            _ = if loses_power { world.reboot() } else { world.restart() };
            let stands = world.saved() != second.1;
            assert!(stands || world.hardware() == second.0, "{point}");
            assert!(world.state().is_healthy(), "{point}");
            world.expect(&undo(), JobResult::Applied);
            assert_eq!((world.hardware(), world.saved()), if stands { second } else { first }, "{point}");
        }
    }
}
