//! The layout is there before its clients start, at every boot.

use std::time::Duration;

use migd::gpu::sim::machine::{Call, DriverState, Host, Machine, Trap};
use migd::model::{HostState, JobResult, OnFailure, Remedy, Request};

use crate::world::*;

#[test]
fn the_same_placements_come_back_with_no_reboot() {
    let world = World::new("A100,H100");
    // Where the planner would not put them.
    for gpu in 0..2 {
        world.machine(|machine| machine.create(gpu, "3g.40gb", Some(0), Some(&[2, 1]))).unwrap();
        world.machine(|machine| machine.create(gpu, "1g.10gb", Some(5), None)).unwrap();
    }
    world.expect(&Request::new("2c.3g,1c.3g,1g"), JobResult::Unchanged);
    for version in ["580.105.08", Host::R535] {
        world.machine(|machine| machine.host.version = version.into());
        assert_eq!(world.reboot().unwrap().result, JobResult::Applied);
        assert_eq!(world.hardware(), ["3g.40gb@0=21 1g.10gb@5"; 2]);
    }
    assert_eq!((world.state(), world.trace.count("reboot")), (HostState::Ready, 0));
}

#[test]
fn a_boot_stops_and_starts_no_client() {
    let world = World::with("RTX-PRO-6000", "all-1g.24gb");
    world.reboot();
    assert_eq!((world.trace.only(&["stop", "start"]), world.state()), (vec![], HostState::Ready));
}

#[test]
fn a_daemon_restart_is_no_boot() {
    let world = World::with("H100", "7g");
    world.machine(|machine| machine.destroy(0, 0)).unwrap();
    assert_eq!((world.restart(), world.actions(), world.state()), (None, vec![], HostState::Drifted));
}

#[test]
fn a_driver_reload_is_a_boot_with_clients_to_stop() {
    let world = World::with("H100", "7g");
    world.machine(Machine::reload_driver);
    assert_eq!(world.engine().boot().unwrap().unwrap().stopped, [KUBELET, SLURMD]);
    assert_eq!(world.hardware(), ["7g.80gb@0"]);
    world.assert_clients_run();
}

#[test]
fn a_failure_at_boot_is_named_and_lasts_while_the_other_gpus_get_their_layout() {
    let world = World::with("2xH100", "7g");
    world.plant(Trap { slot: Some(0), times: None, ..Trap::new(Call::CreateGi, DRIVER_ERROR) });
    assert_eq!(world.reboot().unwrap().result, JobResult::Failed);
    assert_eq!(world.hardware(), ["on", "7g.80gb@0"]);
    world.assert_clients_run();
    world.restart();
    assert_eq!(world.state(), HostState::Failed);
    assert_says(world.status().problems.concat(), &["GPU 0", "create GPU instance 7g.80gb", "999"]);
    world.engine().reset_failed("test").unwrap();
    assert_eq!(world.state(), HostState::Drifted);
}

#[test]
fn one_dead_gpu_leaves_the_others_partitioned() {
    let world = World::with("3xH100", "7g");
    world.machine(|machine| machine.gpus[1].lost = true);
    assert_says(world.reboot().unwrap().error.unwrap(), &["GPU 1"]);
    assert_eq!(world.hardware(), ["7g.80gb@0", "off", "7g.80gb@0"]);
    assert_eq!((world.state(), world.trace.count("reboot")), (HostState::Failed, 0));
}

#[test]
fn a_late_driver_is_waited_for_and_one_that_never_comes_fails_without_a_reboot() {
    let world = World::with("A100", "7g");
    world.machine(|machine| machine.host.driver = DriverState::Absent);
    assert_eq!(world.reboot().unwrap().result, JobResult::Failed);
    assert_eq!((world.state(), world.trace.count("reboot")), (HostState::NoDriver, 0));

    world.configure(|settings| settings.boot.driver_timeout = Duration::from_secs(60));
    let outside = world.clone();
    world.trace.before("open", 3, move || outside.machine(|machine| machine.host.driver = DriverState::Loaded));
    assert_eq!(world.reboot().unwrap().result, JobResult::Applied);
    assert_eq!(world.state(), HostState::Ready);
}

#[test]
fn with_nothing_chosen_nothing_is_touched_and_nothing_fails() {
    for (spec, driver) in [("A100", DriverState::Loaded), ("A100", DriverState::Absent), ("T4", DriverState::Loaded)] {
        let world = World::new(spec);
        world.configure(|settings| settings.boot.on_failure = OnFailure::HoldClients);
        world.machine(|machine| (machine.gpus[0].pending, machine.host.driver) = (spec != "T4", driver));
        assert_eq!((world.reboot(), world.trace.count("open")), (None, 0));
        assert_eq!((world.actions(), world.state()), (vec![], HostState::Unmanaged));
        world.assert_clients_run();
    }
}

#[test]
fn a_layout_from_a_file_needs_no_file_and_outlasts_a_failed_apply() {
    let world = World::new("H100");
    world.expect(&from_file("{devices: all, mig-enabled: true, mig-devices: {4g.40gb: 1}}"), JobResult::Applied);
    world.plant(Trap::new(Call::CreateGi, DRIVER_ERROR));
    world.expect(&Request::new("7g"), JobResult::RolledBack);
    world.reboot();
    assert_eq!(world.hardware(), ["4g.40gb@0"]);
    assert_eq!(world.disk.files().iter().filter(|file| file.starts_with("/etc")).count(), 1);
}

#[test]
fn hold_clients_keeps_them_down_until_a_layout_verifies() {
    let world = World::with("H100", "7g");
    world.configure(|settings| settings.boot.on_failure = OnFailure::HoldClients);
    world.plant(Trap { times: Some(2), ..Trap::new(Call::CreateGi, DRIVER_ERROR) });
    world.reboot();
    world.restart();
    world.expect(&Request::new("3g"), JobResult::RolledBack);
    assert_eq!(world.running(), NOTHING);
    world.apply("3g");
    world.assert_clients_run();
}

#[test]
fn clients_that_a_power_cut_left_stopped_are_released_before_they_are_started() {
    let world = World::with("H100", "7g");
    world.configure(|settings| settings.boot.on_failure = OnFailure::HoldClients);
    world.trace.kill_before("gpu", 0);
    assert!(world.trace.unless_killed(|| world.submit(&Request::new("3g"))).is_none());
    world.reboot();
    assert_eq!(world.trace.only(&["start", "disk write /run/migd/released"])[0], "disk write /run/migd/released");
}

#[test]
fn the_layout_setting_wins_only_when_nothing_is_saved_or_it_changed() {
    let world = World::new("H100");
    let set = |name: &str| world.configure(|settings| settings.layout = Some(name.into()));
    let after_boot = || world.reboot().map(|_| world.hardware().remove(0)).unwrap();
    set("all-7g.80gb");
    assert_eq!(after_boot(), "7g.80gb@0");
    world.apply("3g");
    assert_eq!(after_boot(), "3g.40gb@4");
    set("all-4g.40gb");
    assert_eq!(after_boot(), "4g.40gb@0");
    for mistake in ["no-such-layout", "all-4g.20gb"] {
        set(mistake);
        assert_eq!((after_boot(), world.state()), ("4g.40gb@0".into(), HostState::Failed));
        assert_eq!(world.status().remedy, Some(Remedy::MendLayoutSetting));
    }
    set("all-4g.40gb");
    assert_eq!(world.status().remedy, Some(Remedy::ResetFailed));
}

#[test]
fn the_layout_setting_skips_a_dead_gpu_names_it_and_comes_back_to_it() {
    for devices in ["[0, 1]", "['07:00.0', '0f:00.0']", "all"] {
        let world = World::new("2xH100");
        world.define(&format!("{{devices: {devices}, mig-enabled: true, mig-devices: {{7g: 1}}}}"));
        world.configure(|settings| settings.layout = Some("site".into()));
        world.machine(|machine| machine.gpus[1].lost = true);
        assert_says(world.reboot().unwrap().error.unwrap(), &["cannot be read"]);
        assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into(), "off".into()], HostState::Failed));
        world.machine(|machine| machine.gpus[1].lost = false);
        world.reboot();
        assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into(); 2], HostState::Ready), "{devices}");
    }
}

#[test]
fn a_setting_that_turns_mig_off_does_not_fail_a_host_without_it() {
    let world = World::new("T4");
    world.configure(|settings| settings.layout = Some("all-disabled".into()));
    assert_eq!((world.reboot().unwrap().result, world.state()), (JobResult::Unchanged, HostState::Unmanaged));
}

#[test]
fn a_card_that_all_has_lost_is_a_warning() {
    let world = World::with("2xH100", "7g");
    world.machine(|machine| machine.remove_gpu(1)).unwrap();
    world.reboot();
    assert_says(world.status().warnings.concat(), &["are gone: 0000:0f:00.0"]);
    world.engine().forget(&["0f:00.0".parse().unwrap()], "test").unwrap();
    assert_eq!(world.status().warnings, NOTHING);
}

#[test]
fn reset_failed_releases_held_clients_only_once_the_choice_verifies() {
    let world = World::new("2xH100");
    world.configure(|settings| settings.boot.on_failure = OnFailure::HoldClients);
    world.expect(&on(&[0, 1], "7g"), JobResult::Applied);
    world.machine(|machine| machine.remove_gpu(1)).unwrap();
    world.reboot();
    world.engine().reset_failed("test").unwrap();
    assert_eq!(world.running(), NOTHING);
    world.engine().forget(&["0f:00.0".parse().unwrap()], "test").unwrap();
    world.engine().reset_failed("test").unwrap();
    world.assert_clients_run();
}
