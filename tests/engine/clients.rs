//! Which units a job stops and starts, and who may stand in its way.

use migd::gpu::sim::machine::{Call, Trap, UserKind};
use migd::model::{FaultKind, HostState, JobResult, RebootPolicy, Request};

use crate::world::*;

#[test]
fn the_order_of_a_job() {
    let world = with_hooks();
    world.apply("3g");
    let mut order = world.trace.only(&["stop", "gpu", "read", "disk rename /etc", "nodes", "restart", "start"]);
    order.iter_mut().filter(|effect| effect.starts_with("gpu")).for_each(|effect| effect.truncate(3));
    order.dedup();
    let expected = [
        "read",
        "restart drain.service",
        "read",
        "stop kubelet.service",
        "stop slurmd.service",
        "read",
        "gpu",
        "read",
        "disk rename /etc/migd/selected.toml",
        "nodes",
        "restart nvidia-cdi-refresh.service",
        "start kubelet.service",
        "start slurmd.service",
        "restart resume.service",
    ];
    assert_eq!(order, expected);
}

#[test]
fn a_before_unit_may_drain_the_blockers() {
    let world = with_hooks();
    world.occupy(0, Some(0));
    let outside = world.clone();
    world.trace.before("restart drain", 0, move || outside.end_processes());
    world.apply("3g");
}

#[test]
fn after_units_run_whatever_the_result_but_not_for_a_job_with_nothing_to_do() {
    let world = with_hooks();
    world.expect(&Request::new("7g"), JobResult::Unchanged);
    world.host.state().failing.insert("restart drain.service".into());
    assert_eq!(world.expect(&Request::new("3g"), JobResult::Refused).error.unwrap().kind, FaultKind::Vetoed);
    assert_eq!(world.actions(), ["restart drain.service", "stop drain.service", "restart resume.service"]);

    let world = with_hooks();
    world.plant(Trap::new(Call::CreateGi, DRIVER_ERROR));
    world.expect(&Request::new("3g"), JobResult::RolledBack);
    let expected = ["restart drain.service", "restart nvidia-cdi-refresh.service", "restart resume.service"];
    assert_eq!(world.trace.only(&["restart"]), expected);
}

#[test]
fn a_clients_own_process_is_no_blocker_but_a_job_step_is() {
    let world = World::with("H100", "7g");
    world.spawn(0, Some(0), UserKind::Compute, "probe", KUBELET);
    world.apply("3g");
    world.spawn(0, Some(4), UserKind::Compute, "step", SLURMD);
    assert_says(world.refusal(&Request::new("7g")), &["step, unit slurmd.service"]);
}

#[test]
fn a_blocker_that_appears_while_the_clients_stop_refuses_the_job() {
    let world = World::with("H100", "7g");
    let outside = world.clone();
    world.trace.before("stop slurmd", 0, move || _ = outside.occupy(0, Some(0)));
    let report = world.expect(&Request::new("3g"), JobResult::Refused);
    assert_eq!((report.exit_code(), report.blockers.len(), world.trace.count("gpu")), (3, 1, 0));
    world.assert_clients_run();
}

#[test]
fn a_blocker_that_appears_between_two_changes_rolls_the_job_back() {
    let world = World::with("H100", "3g:2");
    let outside = world.clone();
    world.trace.before("gpu", 1, move || _ = outside.occupy(0, Some(4)));
    assert_says(world.expect(&Request::new("7g"), JobResult::RolledBack).error.unwrap(), &["python"]);
    assert_eq!(world.hardware(), ["3g.40gb@0 3g.40gb@4"]);
}

#[test]
fn a_monitor_blocks_a_mode_change_only_where_that_takes_a_reset() {
    let world = World::new("A100,H100");
    (0..2).for_each(|gpu| _ = world.spawn(gpu, None, UserKind::Monitor, "nvtop", "session-3.scope"));
    assert_says(world.refusal(&on(&[0], "7g")), &["nvtop", "GPU 0"]);
    world.expect(&on(&[1], "7g"), JobResult::Applied);
}

#[test]
fn a_user_cannot_pass_for_a_daemon_of_nvidias_by_its_name() {
    for command in ["nvidia-persiste", "nv-fabricmanage"] {
        for (uid, unit, blocks) in [
            (1000, "user@1000.service", true),
            (1000, "slurmstepd.scope", true),
            (0, "docker-driver.scope", false),
            (110, "persistence.service", false),
            (5000, "nvidia-persistenced.service", false),
        ] {
            let world = World::new("A100");
            let pid = world.spawn(0, None, UserKind::Monitor, command, unit);
            world.host.state().processes.get_mut(&pid).unwrap().uid = Some(uid);
            let report = world.submit(&Request::new("7g")).unwrap();
            let blockers: Vec<u32> =
                report.blockers.iter().map(|blocker| blocker.holder.process().unwrap().pid).collect();
            assert_eq!(blockers, Vec::from_iter(blocks.then_some(pid)), "{command} as {uid} in {unit}");
            assert_eq!(world.actions().is_empty(), blocks, "{command} as {uid} in {unit}");
        }
    }
}

#[test]
fn some_units_stop_only_for_a_mode_change() {
    let world = World::with("A100", "7g");
    world.install("nvsm-core.service", true);
    assert_eq!(world.apply("3g").stopped, [KUBELET, SLURMD]);
    assert_eq!(world.apply("all-disabled").stopped, [KUBELET, "nvsm-core.service", SLURMD]);
}

#[test]
fn without_manage_clients_no_unit_is_touched() {
    let world = with_hooks();
    world.expect(&Request { manage_clients: false, ..Request::new("3g") }, JobResult::Applied);
    assert_eq!(world.trace.only(&["stop", "start", "restart"]), NOTHING);
}

#[test]
fn exactly_the_units_that_ran_come_back() {
    let world = World::new("A100");
    world.host.state().running.remove(SLURMD);
    world.install("nvsm.service", true);
    world.apply("all-enabled");
    assert_eq!(world.running(), [KUBELET, "nvsm.service"]);
}

#[test]
fn nvidia_drm_is_named_with_its_remedy() {
    let world = World::new("A100");
    world.machine(|machine| machine.host.nvidia_drm = true);
    world.configure(|settings| settings.reboot = RebootPolicy::Never);
    let report = world.expect(&Request::new("7g"), JobResult::RebootRequired);
    assert_says(report.error.unwrap(), &["modprobe -r nvidia_drm"]);
    assert_eq!((world.hardware(), world.trace.count("reboot")), (vec!["off (pending)".to_owned()], 0));
}

#[test]
fn persistenced_can_be_made_a_client() {
    const UNIT: &str = "nvidia-persistenced.service";
    let world = World::with("A100", "7g");
    world.install(UNIT, true);
    world.spawn(0, None, UserKind::Monitor, "nvidia-persiste", UNIT);
    let report = world.expect(&Request::new("all-disabled"), JobResult::RebootRequired);
    assert_says(report.error.unwrap(), &["clients.extend-stop-for-mode"]);
    assert_eq!((world.hardware(), world.trace.count("reboot")), (vec!["7g.80gb@0 (pending)".into()], 0));
    world.configure(|settings| settings.clients.stop_for_mode.push(UNIT.into()));
    world.apply("all-disabled");
    assert_eq!(world.running(), [KUBELET, UNIT, SLURMD]);
}

#[test]
fn an_unlisted_holder_is_stopped_if_it_is_a_client_and_else_named() {
    let world = World::with("H200", "7g");
    world.install(DCGM, true);
    world.spawn(0, None, UserKind::Subscriber, "nv-hostengine", DCGM);
    world.apply("3g");
    let pid = world.spawn(0, None, UserKind::Subscriber, "telegraf", "telegraf.service");
    let fault = world.expect(&Request::new("7g"), JobResult::RolledBack).error.unwrap();
    assert_says(fault, &[&format!("PID {pid} (telegraf, unit telegraf.service)")]);
}

#[test]
fn a_client_that_will_not_stop_fails_the_job_and_the_others_come_back() {
    let world = World::new("A100");
    world.host.state().failing.insert(format!("stop {SLURMD}"));
    assert_says(world.expect(&Request::new("7g"), JobResult::RolledBack).error.unwrap(), &[SLURMD]);
    assert_eq!(world.trace.count("gpu"), 0);
    world.assert_clients_run();
    world.host.state().failing.clear();
    world.apply("7g");
}

#[test]
fn a_client_that_will_not_start_is_reported_apart_from_the_layout() {
    let world = World::new("A100");
    world.host.state().failing.insert(format!("start {KUBELET}"));
    let report = world.expect(&Request::new("7g"), JobResult::Degraded);
    assert_eq!((report.error, report.unit_errors), (None, vec![format!("cannot start {KUBELET}")]));
    assert_eq!((world.saved().unwrap().layout, world.running()), ("7g".into(), vec![SLURMD.into()]));
    assert_eq!(world.state(), HostState::Degraded);
}

#[test]
fn only_an_empty_layout_tolerates_a_failed_refresh() {
    let world = World::new("H100");
    world.host.state().failing.insert(format!("restart {CDI_REFRESH}"));
    assert_says(world.apply("all-enabled").warnings.concat(), &[CDI_REFRESH]);
    world.expect(&Request::new("7g"), JobResult::Degraded);
    world.assert_clients_run();
}

#[test]
fn what_failed_after_the_change_is_tried_again_by_the_next_apply() {
    for effect in [format!("restart {CDI_REFRESH}"), format!("start {SLURMD}"), "restart resume.service".to_owned()] {
        let world = World::with("H100", "7g");
        world.install("resume.service", false);
        world.configure(|settings| settings.clients.after = vec!["resume.service".into()]);
        world.host.state().failing.insert(effect.clone());
        world.expect(&Request::new("3g"), JobResult::Degraded);
        world.expect(&Request::new("3g"), JobResult::Degraded);
        world.expect(&Request { manage_clients: false, ..Request::new("3g") }, JobResult::Unchanged);
        assert_eq!(world.state(), HostState::Degraded);

        world.host.state().failing.clear();
        world.trace.clear();
        world.expect(&Request::new("3g"), JobResult::Unchanged);
        assert_eq!((world.actions(), world.state()), (vec![effect], HostState::Ready));
        world.assert_clients_run();
    }
}
