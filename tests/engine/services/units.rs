//! Which services a job stops and starts, and the rollback for one that does not come back.

use migd::gpu::sim::machine::{Call, Trap, UserKind};
use migd::model::{
    Change, FaultKind, GpuRef, HostState, JobResult, Process, Request, SelfTestOptions, Severity, Viewer,
};

use super::{LAYOUT, serving_host};
use crate::world::*;

#[test]
fn a_resize_stops_one_service_just_before_its_instance_goes_and_saves_once_it_is_up() {
    let world = serving_host();
    let others = world.services()[1..].to_vec();
    let report = world.change(&resize("asr", "1g"));
    let effects = world.trace.only(&[
        "stop",
        "start",
        "restart",
        "reload",
        "await",
        "gpu",
        "disk rename /etc",
        "disk remove /run/migd/instances/asr",
    ]);
    let mut steps: Vec<&str> = effects.iter().map(|it| if it.starts_with("gpu") { "gpu" } else { it }).collect();
    steps.dedup();
    let removal = "disk remove /run/migd/instances/asr.env";
    let expected = [
        "stop model@asr.service",
        removal,
        "gpu",
        removal,
        "restart nvidia-cdi-refresh.service",
        "start model@asr.service",
        "await model@asr.service",
        "disk rename /etc/migd/selected.toml",
    ];
    assert_eq!(steps, expected);
    assert_eq!((report.stopped, report.started), (vec![model("asr")], vec![model("asr")]));
    assert!(world.services()[0].starts_with("asr 0:1g.10gb") && world.services()[1..] == others);

    world.change(&undo());
    assert!(world.services()[0].starts_with("asr 0:2g.20gb") && world.stopped_models() == ["asr"]);
}

#[test]
fn a_change_a_failure_a_repair_or_a_self_test_elsewhere_stops_none() {
    let world = World::with_models("2xH100", &["chat"]);
    world.configure(|settings| settings.clients.stop.push("model@*.service".into()));
    world.change(&serve(&["3g:chat", "3g"]));
    world.change(&add(&[0], "1g"));
    world.submit(&on(&[1], "all-1g.10gb")).unwrap();
    world.plant(Trap { nth: 3, ..Trap::new(Call::Change, DRIVER_ERROR) });
    world.expect(&on(&[1], "7g"), JobResult::RolledBack);
    world.set_hardware(1, "on");
    assert_eq!(world.engine().repair().unwrap().unwrap().result, JobResult::Applied);
    let selftest = |gpu| Request { change: Change::SelfTest(SelfTestOptions { mode: false }), ..on(&[gpu], "") };
    world.expect(&selftest(1), JobResult::Unchanged);
    assert_eq!((world.stopped_models(), world.trace.count("reload")), (vec![], 0));

    let before = world.services();
    world.expect(&selftest(0), JobResult::Unchanged);
    assert_eq!((world.stopped_models(), world.services()), (vec!["chat".to_owned()], before));
}

#[test]
fn a_service_that_does_not_come_back_gets_its_old_instance() {
    let world = serving_host();
    world.host.state().needs.insert(model("chat"), 3);
    let (before, saved) = (world.services(), world.saved());
    let report = world.expect(&resize("chat", "2g"), JobResult::RolledBack);
    assert_says(report.fault().unwrap(), &["model@chat.service did not come up"]);
    assert_eq!((report.exit_code(), world.services(), world.saved()), (4, before, saved));
    assert!(world.stopped_models().iter().all(|name| name == "chat") && world.state() == HostState::Ready);
}

#[test]
fn a_rollback_stops_the_new_services_and_the_clients_that_it_had_started() {
    let world = serving_host();
    world.install(DCGM, true);
    world.install(&model("new"), false);
    world.host.state().enabled.insert(model("new"));
    world.host.state().needs.insert(model("embed"), 2);
    let running = world.running();
    let report = world.expect(&serve(&[LAYOUT[0], "1g:embed 1g:tts 3g:new"]), JobResult::RolledBack);
    assert_eq!((world.running(), report.warnings), (running, vec![]));
    assert!(!world.host.state().bindings.contains_key(&model("new")));
    let order = world.trace.only(&["start nvidia-dcgm", "stop nvidia-dcgm", "await"]);
    assert_eq!(
        order.iter().map(|it| &it[..5]).collect::<Vec<_>>(),
        ["stop ", "start", "await", "stop ", "start", "await"]
    );
}

#[test]
fn a_cancel_ends_the_wait_and_readers_see_the_new_layout_until_then() {
    let world = serving_host();
    let (before, own) = (world.services(), world.clone());
    world.host.state().slow.insert(model("asr"));
    world.trace.before("await", 0, move || {
        for status in [own.status(), own.second_engine().status(&own.second_engine().read())] {
            assert_eq!(status.state, HostState::Ready, "{:?}", status.problems);
            assert_eq!(status.names[0].devices[0].profile.as_ref().unwrap().to_string(), "1g.10gb");
        }
        own.engine().cancel(None, "test").unwrap();
    });
    let report = world.expect(&resize("asr", "1g"), JobResult::RolledBack);
    assert_eq!((report.error.unwrap().kind, world.services()), (FaultKind::Cancelled, before));
}

#[test]
fn a_service_that_did_not_run_before_gives_exit_6_and_leaves_the_host_ready() {
    let world = World::with_models("H100", &["chat", "asr"]);
    world.host.state().needs.insert(model("chat"), 4);
    let report = world.expect(&serve(&["3g:chat 1g:asr"]), JobResult::Degraded);
    assert_eq!((report.exit_code(), world.state(), world.services().len()), (6, HostState::Ready, 1));
    assert!(!world.engine().is_serving());
    let findings = world.engine().doctor(&world.engine().read(), &Viewer::Root);
    let errors: Vec<_> =
        findings.iter().filter(|it| it.severity == Severity::Error).map(|it| &it.message[..]).collect();
    assert_eq!(errors, ["model@chat.service on chat has failed"]);

    world.host.state().needs.clear();
    world.change(&reapply());
    assert!(world.engine().is_serving() && world.stopped_models().is_empty());
    world.change(&undo());
    assert_eq!((world.hardware(), world.running()), (vec!["off".to_owned()], vec![]));
}

#[test]
fn a_new_name_starts_only_enabled_units_and_an_absent_one_is_refused() {
    let world = World::with_models("H100", &["a"]);
    world.install(&model("b"), false);
    assert_says(world.refusal(&serve(&["1g:a 1g:b 1g:c"])), &["no unit model@c.service"]);
    assert_eq!(world.hardware(), ["off"]);
    let report = world.change(&serve(&["1g:a 1g:b"]));
    assert_eq!(world.running(), [model("a")]);
    assert_says(report.warnings.join("\n"), &["model@b.service is not enabled"]);
    world.host.state().enabled.insert(model("b"));
    world.change(&reapply());
    assert_eq!(world.running(), ["a", "b"].map(model));

    world.host.stop(&model("b")).unwrap();
    world.host.state().installed.remove(&model("b"));
    let report = world.change(&serve(&["2g:a 1g:b"]));
    assert_says(report.warnings.join("\n"), &["model@b.service, which is absent"]);
}

#[test]
fn the_units_of_a_name_that_has_gone_stay_down_until_it_is_back_or_they_are_disabled() {
    let world = serving_host();
    world.change(&remove(&[], "tts"));
    world.change(&serve(&[LAYOUT[0], "2g:embed 1g:_tts"]));
    world.reboot();
    assert!(!world.running().contains(&model("tts")));
    world.change(&serve(&LAYOUT));
    assert!(world.running().contains(&model("tts")));

    world.change(&remove(&[], "tts"));
    world.host.state().enabled.remove(&model("tts"));
    world.expect(&reapply(), JobResult::Unchanged);
    assert!(!world.host.state().bindings.contains_key(&model("tts")));
}

#[test]
fn forget_unbinds_and_stops_nothing_and_undo_binds_again() {
    let world = serving_host();
    world.engine().forget(&[GpuRef::Index(1)], "test").unwrap();
    assert_eq!(world.host.state().bindings.len(), 3);
    assert_eq!(world.status().names.len(), 3);
    world.engine().forget(&[], "test").unwrap();
    assert!(world.host.state().bindings.is_empty() && world.disk.files().iter().all(|file| !file.contains("instance")));
    world.expect(&undo(), JobResult::Unchanged);
    assert_eq!((world.status().names.len(), world.stopped_models(), world.state()), (3, vec![], HostState::Ready));
}

#[test]
fn a_container_on_a_bound_instance_is_taken_for_the_services_until_it_outlasts_the_stop() {
    for ends_with_unit in [true, false] {
        let world = serving_host();
        let (gpu, at) = world.serving()[&model("asr")].places[0];
        let pid = world.spawn(gpu, at, UserKind::Compute, "python", "docker-1.scope");
        world.host.state().processes.insert(pid, Process { container: Some("abc".into()), ..Process::new(pid) });
        let (before, own) = (world.services(), world.clone());
        world.trace.before("stop model@asr", 0, move || {
            own.machine(|it| it.users.retain(|it| !ends_with_unit || it.pid != pid))
        });
        let report = world.submit(&resize("asr", "1g")).unwrap();
        assert_eq!(report.exit_code(), if ends_with_unit { 0 } else { 3 });
        assert_eq!((world.services() == before, world.services().len()), (!ends_with_unit, 5));
    }
}

#[test]
fn a_service_that_may_not_be_stopped_is_in_the_way_even_with_no_process() {
    let world = serving_host();
    world.end_processes();
    assert_says(
        world.refusal(&Request { manage_clients: false, ..on(&[1], "7g") }),
        &["model@tts.service", "stop these services"],
    );
    assert_says(
        world.refusal(&Request { keep_running: vec![model("asr")], ..resize("asr", "1g") }),
        &["model@asr.service"],
    );

    world.install(DCGM, true);
    world.host.state().requires.insert(model("chat"), DCGM.to_owned());
    assert_says(world.refusal(&resize("asr", "1g")), &["model@chat.service would stop with nvidia-dcgm.service"]);
    world.change(&resize("chat", "2g"));
    assert_eq!(world.services().len(), 5);
}
