//! `ready` and a clean `doctor` mean that the clients are well too.

use migd::gpu::sim::machine::{Call, DriverState, Machine, Trap, UserKind};
use migd::model::{DriftAction, Finding, HostState, JobResult, Remedy, Request, Severity, Viewer};

use crate::world::*;

fn crash(world: &World, unit: &str) {
    let mut host = world.host.state();
    host.running.remove(unit);
    host.crashed.insert(unit.to_owned());
}

fn complaints(world: &World) -> Vec<Finding> {
    let findings = world.engine().doctor(&world.engine().read(), &Viewer::Root);
    findings.into_iter().filter(|finding| finding.severity != Severity::Ok).collect()
}

#[test]
fn clients_that_failed_without_the_layout_start_once_it_is_there() {
    let late_driver: fn(&World) = |world| {
        world.machine(|machine| machine.host.driver = DriverState::Absent);
        world.reboot();
        crash(world, SLURMD);
        world.machine(|machine| machine.host.driver = DriverState::Loaded);
        world.engine().boot().unwrap();
    };
    let failed_boot: fn(&World) = |world| {
        world.plant(Trap::new(Call::CreateGi, DRIVER_ERROR));
        world.reboot();
        crash(world, SLURMD);
        world.expect(&reapply(), JobResult::Applied);
    };
    let reload: fn(&World) = |world| {
        world.machine(Machine::reload_driver);
        crash(world, SLURMD);
        world.engine().boot().unwrap();
    };
    for happen in [late_driver, failed_boot, reload] {
        let world = World::with("H100", "7g");
        happen(&world);
        world.assert_clients_run();
        assert_eq!(world.state(), HostState::Ready);
    }
}

#[test]
fn a_client_that_had_failed_before_an_apply_stays_down_and_only_doctor_names_it() {
    let world = World::with("H100", "7g");
    world.reboot();
    crash(&world, SLURMD);
    world.apply("3g");
    assert_eq!((world.running(), world.state()), (vec![KUBELET.into()], HostState::Ready));
    let found = complaints(&world);
    assert_eq!((found.len(), found[0].severity), (1, Severity::Warning));
    assert_says(&found[0].message, &[SLURMD, "has failed"]);
}

#[test]
fn a_client_that_dies_after_its_restart_makes_the_host_degraded_until_it_runs() {
    let world = World::with("H100", "7g");
    crash(&world, SLURMD);
    world.restart();
    let status = world.status();
    assert_eq!(
        (status.state, status.remedy),
        (HostState::Degraded, Some(Remedy::MendClients { units: vec![SLURMD.into()] }))
    );
    assert_says(status.problems.concat(), &[SLURMD, "has failed"]);
    assert_eq!(complaints(&world).iter().map(|finding| finding.severity).collect::<Vec<_>>(), [Severity::Error]);
    world.install(SLURMD, true);
    assert_eq!((world.state(), complaints(&world)), (HostState::Ready, vec![]));

    crash(&world, SLURMD);
    world.engine().reset_failed("test").unwrap();
    assert_eq!(world.state(), HostState::Ready);
}

#[test]
fn a_client_that_drift_has_killed_does_not_keep_the_drift_from_its_repair() {
    let world = World::with("H100", "7g");
    world.configure(|settings| settings.drift.action = DriftAction::Repair);
    world.set_hardware(0, "on");
    crash(&world, SLURMD);
    assert_eq!((world.state(), world.status().remedy), (HostState::Drifted, Some(Remedy::Reapply)));
    assert_eq!(world.engine().repair().unwrap().unwrap().result, JobResult::Applied);
}

#[test]
fn a_failure_to_start_clears_for_good_once_the_client_runs() {
    let world = World::with("H100", "7g");
    world.host.state().failing.insert(format!("start {SLURMD}"));
    world.expect(&Request::new("3g"), JobResult::Degraded);
    world.engine().clear_mended_failure().unwrap();
    assert_eq!(world.state(), HostState::Degraded);
    world.install(SLURMD, true);
    world.engine().clear_mended_failure().unwrap();
    world.host.state().running.remove(SLURMD);
    assert_eq!(world.state(), HostState::Ready);
}

#[test]
fn doctor_names_a_service_that_runs_on_an_instance_and_is_in_no_list() {
    let world = World::with("H100", "7g");
    let pid = world.spawn(0, Some(0), UserKind::Compute, "vllm", "model.service");
    // A process on an instance need not be seen to have the GPU's node open.
    world.host.state().hides_open_nodes = true;
    let found = complaints(&world);
    assert_eq!(found.len(), 1, "{found:#?}");
    assert_says(&found[0].message, &[&format!("PID {pid}"), "model.service"]);
}

#[test]
fn reapply_starts_a_client_that_has_died_since_its_restart() {
    let world = World::with("H100", "7g");
    world.host.state().running.remove(SLURMD);
    world.host.state().crashed.insert(SLURMD.into());
    assert_eq!(world.state(), HostState::Degraded);
    world.submit(&reapply()).unwrap();
    assert_eq!(world.state(), HostState::Ready);
}
