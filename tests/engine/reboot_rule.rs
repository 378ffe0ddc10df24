//! migd never reboots under somebody's work, or where it could do so twice.

use migd::gpu::sim::machine::Passthrough;
use migd::model::{
    Change, FaultKind, HostState, JobReport, JobResult, Process, RebootPolicy, Remedy, Request, Requester,
    SelfTestOptions, Severity, Viewer,
};

use crate::world::*;

const CALLER: u32 = 500;

/// A virtual machine that holds a 7g, and cannot change its mode without a reboot.
fn vm() -> World {
    let world = World::with("A100", "7g");
    world.pass_through(Passthrough::default());
    world
}

fn disable_from_a_login(world: &World) -> JobReport {
    let by = Requester { name: "test".into(), pid: Some(CALLER) };
    world.engine().apply(&Request::new("all-disabled"), by, drop).unwrap()
}

#[test]
fn a_diskless_node_is_never_rebooted_and_doctor_says_so() {
    for policy in [RebootPolicy::IfIdle, RebootPolicy::Always] {
        let world = World::new("A100");
        world.disk.go_diskless();
        world.pass_through(Passthrough { reboot_helps: false, ..Passthrough::default() });
        world.configure(|settings| (settings.layout, settings.reboot) = (Some("3g,3g".into()), policy));
        for _ in 0..3 {
            assert_says(world.reboot().unwrap().error.unwrap(), &["/var/lib/migd is in memory"]);
            assert_eq!((world.state(), world.trace.count("reboot")), (HostState::RebootRequired, 0));
        }
        let finding = || {
            let findings = world.engine().doctor(&world.engine().read(), &Viewer::Root);
            findings.into_iter().find(|finding| finding.check == "reboot").map(|finding| finding.severity)
        };
        assert_eq!(finding(), Some(Severity::Warning));
        world.configure(|settings| settings.reboot = RebootPolicy::Never);
        assert_eq!(finding(), None);
    }
}

#[test]
fn another_users_login_is_work_and_the_callers_own_is_not() {
    let world = vm();
    world.host.state().logins.extend([(CALLER, 1000), (501, 1000), (600, 1001)]);
    let report = disable_from_a_login(&world);
    assert_eq!(report.result, JobResult::RebootRequired);
    assert_says(report.error.unwrap(), &["PID 600", "uid 1001"]);
    world.host.state().logins.remove(&600);
    assert_eq!(disable_from_a_login(&world).result, JobResult::Rebooting);
}

#[test]
fn to_the_boot_job_every_login_is_work() {
    let world = World::new("A100");
    world.pass_through(Passthrough::default());
    world.configure(|settings| settings.layout = Some("7g".into()));
    world.host.state().logins.insert(CALLER, 0);
    assert_eq!(world.reboot().unwrap().result, JobResult::RebootRequired);
}

#[test]
fn a_caller_that_lists_the_working_pods_is_held_by_those_and_by_work_outside_pods() {
    let world = vm();
    world.host.state().workload = Some(Process { pod: Some("a-daemon".into()), ..Process::new(77) });
    let listing = |pods: &[&str]| Request {
        working_pods: Some(pods.iter().map(|pod| pod.to_string()).collect()),
        ..Request::new("all-disabled")
    };
    let reason = |request: &Request| world.expect(request, JobResult::RebootRequired).error.unwrap();
    assert_says(reason(&Request::new("all-disabled")), &["a-daemon"]);
    assert_says(reason(&listing(&["team/etl"])), &["pod team/etl"]);
    world.host.state().logins.insert(600, 1001);
    assert_says(reason(&listing(&[])), &["PID 600"]);
    world.host.state().logins.clear();
    world.expect(&listing(&[]), JobResult::Rebooting);
}

#[test]
fn whoever_holds_a_device_of_another_gpu_is_work_even_with_no_process() {
    for manner in [Some(Manner::Pods), Some(Manner::SteeredJobs), None] {
        let world = World::with("2xA100", "7g");
        world.pass_through(Passthrough::default());
        world.scheduler.state().manner = manner;
        world.give("train", 1, Some(0));
        let free = Request { keep_running: vec![KUBELET.to_owned()], ..on(&[0], "all-disabled") };
        let allocated = if manner.is_none() { world.scheduler.state().given.clone() } else { Default::default() };
        let report = world.expect(&Request { allocated, ..free.clone() }, JobResult::RebootRequired);
        assert_says(report.error.unwrap(), &["work is running: train, which holds a device"]);
        world.scheduler.state().given.clear();
        world.expect(&free, JobResult::Rebooting);
    }
}

#[test]
fn a_request_that_allows_no_reboot_does_not_blame_the_setting() {
    let request = Request { reboot: Some(RebootPolicy::Never), ..Request::new("all-disabled") };
    assert_says(vm().expect(&request, JobResult::RebootRequired).error.unwrap(), &["this request does not allow it"]);
}

#[test]
fn a_self_test_never_sets_the_mode_of_a_passed_through_ampere_gpu() {
    let test = Request { change: Change::SelfTest(SelfTestOptions { mode: true }), ..on(&[0], "") };
    let world = World::new("A30");
    world.pass_through(Passthrough::default());
    let fault = world.refusal(&test);
    let remedy = Remedy::Apply { layout: "all-enabled".into(), gpu: 0 };
    assert_eq!((fault.kind, fault.details.remedy), (FaultKind::InvalidArgs, Some(remedy)));

    world.set_hardware(0, "on");
    let plan = world.engine().plan(&test, &world.engine().read().unwrap(), &Viewer::Root).unwrap();
    let report = world.expect(&test, JobResult::Unchanged);
    for warnings in [plan.warnings, report.warnings] {
        assert_says(warnings.concat(), &["the mode checks are left out on GPU 0"]);
    }
    assert!(report.selftest.unwrap().checks.iter().all(|check| !check.check.starts_with("mode")));
    assert_eq!(world.trace.only(&["gpu turn", "gpu reset"]), NOTHING);
}
