//! Cards that are lost, removed, swapped or moved, and drivers that reload or rename a profile.

use migd::gpu::sim::machine::{Call, DriverState, Machine, Passthrough, Trap};
use migd::model::{
    FaultKind, GpuRef, HostState, JobResult, OnFailure, RebootPolicy, Remedy, Request, Severity, Viewer,
};

use crate::world::*;

const WHOLE: &str = "7g.80gb@0";

fn second_card() -> GpuRef {
    "0f:00.0".parse().unwrap()
}

fn assert_ready_for_good(world: &World) {
    assert_eq!((world.state(), world.status().problems), (HostState::Ready, vec![]));
    assert!(world.reboot().unwrap().result.is_success());
    assert_eq!(world.state(), HostState::Ready);
}

#[test]
fn a_lost_card_is_released_by_its_index_or_as_the_status_says() {
    for gpu in [GpuRef::Index(1), second_card()] {
        let world = World::with("3xH100", "all-balanced");
        world.machine(|machine| machine.gpus[1].lost = true);
        world.reboot();
        let status = world.status();
        assert_eq!((status.state, status.problems.len()), (HostState::Failed, 1));
        assert_eq!(status.remedy, Some(Remedy::Forget { gpus: vec![second_card()] }));
        world.engine().forget(&[gpu], "test").unwrap();
        assert_ready_for_good(&world);
    }
}

#[test]
fn a_gpu_that_migd_has_never_heard_of_is_refused() {
    let world = World::with("2xH100", "7g");
    let saved = world.saved();
    for name in ["7", "0000:99:00.0", "GPU-00000000-0000-0000-0000-000000000000"] {
        let fault = world.engine().forget(&[name.parse().unwrap()], "test").unwrap_err();
        assert_eq!((fault.kind.exit_code(), world.saved()), (2, saved.clone()), "{name}");
    }
}

#[test]
fn a_card_that_is_gone_shows_in_the_metrics_and_to_the_doctor_whatever_it_held() {
    for layout in ["all-balanced", "all-enabled", "all-disabled"] {
        let world = World::new("2xH100");
        world.configure(|settings| settings.publish.metrics_file = Some("/var/lib/migd.prom".into()));
        world.submit(&Request::new(layout)).unwrap();
        assert_says(world.disk.text("/var/lib/migd.prom").unwrap(), &["migd_gpus_missing 0"]);
        world.machine(|machine| machine.remove_gpu(1)).unwrap();
        world.reboot();
        // Nor does a tool that applies the same layout at every run hide it.
        world.submit(&Request::new(layout)).unwrap();
        assert_says(world.disk.text("/var/lib/migd.prom").unwrap(), &["migd_gpus_missing 1"]);
        let findings = world.engine().doctor(&world.engine().read(), &Viewer::Root);
        let finding = findings.iter().find(|finding| finding.severity == Severity::Error).unwrap();
        assert_says(finding.remedy.as_ref().unwrap(), &["migctl forget --gpu 0000:0f:00.0"]);
        world.engine().forget(&[second_card()], "test").unwrap();
        assert_eq!(world.status().missing_gpus, []);
    }
}

#[test]
fn the_same_name_makes_a_host_with_a_swapped_card_ready() {
    let world = World::with("2xA100", "all-1g.10gb");
    world.power_off(Loss::Nothing);
    world.swap_card(1, "H200");
    assert_eq!(world.boot().unwrap().result, JobResult::Failed);
    assert_eq!(world.status().remedy, Some(Remedy::Forget { gpus: vec![second_card()] }));
    let report = world.expect(&Request::new("all-1g.10gb"), JobResult::Unchanged);
    assert_says(report.warnings.concat(), &["GPU 1", "unmanaged"]);
    assert_ready_for_good(&world);
}

#[test]
fn the_same_name_makes_a_host_with_a_moved_card_ready_and_the_move_is_no_edit() {
    let world = World::new("2xH100");
    world.define("{devices: [0], mig-enabled: true, mig-devices: {7g: 1}}, {devices: [1], mig-enabled: false}");
    world.apply("site");
    world.power_off(Loss::Nothing);
    world.move_card(0);
    world.boot();
    assert!(!world.status().warnings.concat().contains("edited"));
    world.apply("site");
    assert_ready_for_good(&world);
    assert_eq!((world.status().warnings, world.status().missing_gpus), (vec![], vec![]));
}

#[test]
fn a_profile_that_a_new_driver_has_renamed_is_made_with_a_warning() {
    for layout in ["3g.40gb:2", "all-3g.40gb", "1c.3g.40gb:6"] {
        let world = World::with("A100", layout);
        let expected = world.hardware()[0].replace("40gb", "39gb");
        world.machine(|machine| {
            let mut table = machine.gpus[0].table().to_vec();
            table.iter_mut().for_each(|profile| profile.name = profile.name.replace("3g.40gb", "3g.39gb"));
            machine.gpus[0].profiles = Some(table);
        });
        assert_says(world.reboot().unwrap().warnings.concat(), &["3g.40gb", "3g.39gb"]);
        assert_eq!((world.hardware(), world.state()), (vec![expected], HostState::Ready));
        assert_says(world.status().warnings.concat(), &["3g.39gb"]);
        assert_says(world.refusal(&Request::new("3g.40gb")), &["did you mean 3g.39gb"]);
    }
}

#[test]
fn another_boards_profile_is_no_new_name() {
    let world = World::with("A100-80GB", "3g.40gb");
    world.power_off(Loss::Nothing);
    world.swap_card(0, "H100-NVL");
    assert_says(world.boot().unwrap().error.unwrap(), &["no profile 3g.40gb"]);
}

#[test]
fn when_one_card_fails_in_the_reboot_the_other_has_one_layout_whole() {
    let failures: [fn(&World); 3] = [
        |world| world.machine(|machine| machine.gpus[1].lost = true),
        |world| world.machine(|machine| machine.remove_gpu(1)).unwrap(),
        |world| world.plant(Trap { slot: Some(1), times: None, ..Trap::new(Call::CreateGi, DRIVER_ERROR) }),
    ];
    for fail in failures {
        let world = World::new("2xA100");
        world.pass_through(Passthrough::default());
        world.expect(&Request { reboot: Some(RebootPolicy::Never), ..Request::new("7g") }, JobResult::RebootRequired);
        fail(&world);
        for _ in 0..2 {
            world.reboot();
            assert_eq!((&world.hardware()[0][..], &world.saved().unwrap().layout[..]), (WHOLE, "7g"));
        }
    }
}

#[test]
fn a_rollback_after_a_reload_covers_the_gpus_that_the_job_had_not_reached() {
    let world = World::with("3xH100", "7g");
    let outside = world.clone();
    world.trace.before("gpu", 1, move || outside.machine(Machine::reload_driver));
    world.expect(&on(&[0, 1], "3g"), JobResult::RolledBack);
    assert_eq!(world.hardware()[..2], [WHOLE; 2]);
    world.check();
    assert_eq!((world.hardware(), world.state()), (vec![WHOLE.to_owned(); 3], HostState::Ready));
}

#[test]
fn a_driver_that_goes_in_mid_job_and_returns_is_a_boot() {
    let world = World::with("2xH100", "7g");
    let outside = world.clone();
    world.trace.before("gpu", 1, move || {
        outside.machine(Machine::reload_driver);
        outside.machine(|machine| machine.host.driver = DriverState::Absent);
    });
    world.expect(&Request::new("3g"), JobResult::Degraded);
    world.restart();
    assert_eq!(world.state(), HostState::NoDriver);
    world.machine(|machine| machine.host.driver = DriverState::Loaded);
    world.check();
    assert_eq!((world.hardware(), world.state()), (vec![WHOLE.to_owned(); 2], HostState::Ready));
    world.assert_clients_run();
}

#[test]
fn only_a_host_that_is_ready_releases_held_clients() {
    let world = World::with("2xH100", "7g");
    world.configure(|settings| settings.boot.on_failure = OnFailure::HoldClients);
    world.plant(Trap { slot: Some(1), times: None, ..Trap::new(Call::CreateGi, DRIVER_ERROR) });
    world.reboot();
    world.clear_faults();
    for request in [Request { persist: false, manage_clients: false, ..on(&[0], "7g") }, on(&[0], "3g")] {
        assert!(world.submit(&request).unwrap().result.is_success());
        assert_eq!((world.state(), world.running()), (HostState::Failed, vec![]));
    }
    assert_eq!(world.status().remedy, Some(Remedy::Reapply));
    world.expect(&reapply(), JobResult::Applied);
    assert_eq!((world.hardware(), world.state()), (vec!["3g.40gb@4".into(), WHOLE.into()], HostState::Ready));
    world.assert_clients_run();
}

#[test]
fn a_gpu_whose_reads_hang_is_lost_and_the_others_get_their_layout() {
    let world = World::with("3xH100", "7g");
    world.plant(Trap { slot: Some(1), times: None, ..Trap::new(Call::GetMode, migd::gpu::sim::machine::Effect::Hang) });
    world.reboot();
    assert_eq!((world.hardware(), world.state()), ([WHOLE, "off", WHOLE].map(String::from).into(), HostState::Failed));
}

#[test]
fn turning_mig_off_is_done_on_a_host_without_it() {
    let world = World::new("T4");
    world.expect(&Request::new("all-disabled"), JobResult::Unchanged);
    assert_eq!((world.saved(), world.refusal(&Request::new("all-enabled")).kind), (None, FaultKind::InvalidLayout));
}

#[test]
fn reapply_gives_each_gpu_its_own_choice_and_needs_one() {
    let world = World::new("2xH100");
    assert_eq!(world.refusal(&reapply()).kind, FaultKind::UnknownLayout);
    world.expect(&on(&[0], "7g"), JobResult::Applied);
    world.expect(&on(&[1], "3g"), JobResult::Applied);
    let before = (world.hardware(), world.saved());
    world.machine(Machine::reload_driver);
    world.expect(&Request { gpus: vec![GpuRef::Index(1)], ..reapply() }, JobResult::Applied);
    assert_eq!(world.hardware(), ["off", "3g.40gb@4"]);
    world.expect(&reapply(), JobResult::Applied);
    assert_eq!((world.hardware(), world.saved()), before);
}
