//! What readers and clients see of a running job, in its process and in another.

use std::sync::Arc;
use std::time::Duration;

use migd::engine::Engine;
use migd::model::{FaultKind, HostState, JobResult, Process, Request, Requester, Status, Viewer};

use crate::world::*;

/// Runs `request`, and returns what both kinds of reader saw ahead of `effect`.
fn seen_at(world: &World, effect: &str, request: &Request) -> Vec<Status> {
    let (outside, (sender, seen)) = (world.clone(), std::sync::mpsc::channel());
    world.trace.before(effect, 0, move || {
        assert!(outside.machine(|machine| machine.sessions.is_empty()), "the job holds a session");
        let engines: [Arc<Engine>; 2] = [outside.engine(), outside.second_engine().into()];
        engines.iter().for_each(|engine| sender.send(engine.status(&engine.read())).unwrap());
    });
    world.expect(request, JobResult::Applied);
    seen.try_iter().collect()
}

#[test]
fn once_the_gpus_are_final_every_reader_gets_the_new_layout() {
    for effect in ["restart nvidia-cdi", "start kubelet", "restart resume"] {
        let seen = seen_at(&with_hooks(), effect, &Request::new("3g:2"));
        let summary = |status: &Status| (status.state, status.stable, status.gpus[0].devices.values().sum::<u32>());
        assert_eq!(seen.iter().map(summary).collect::<Vec<_>>(), [(HostState::Ready, true, 2); 2], "{effect}");
    }
}

#[test]
fn a_job_that_waits_for_a_drain_holds_no_session_and_blocks_no_reader() {
    let seen = seen_at(&with_hooks(), "restart drain", &Request::new("3g"));
    let summary = |status: &Status| (status.state, status.stable, status.gpus.len());
    assert_eq!(seen.iter().map(summary).collect::<Vec<_>>(), [(HostState::Applying, true, 1); 2]);
    assert_says(&seen[0].job.as_ref().unwrap().activity, &["drain.service"]);
}

#[test]
fn a_job_that_waits_for_a_process_opens_a_session_only_for_each_look() {
    let world = World::with("H100", "7g");
    world.occupy(0, Some(0));
    let outside = world.clone();
    world.trace.before("open", 3, move || {
        assert!(outside.machine(|machine| machine.sessions.is_empty()));
        assert!(outside.status().stable);
        outside.end_processes();
    });
    world.expect(&Request { wait_idle: Some(Duration::from_secs(60)), ..Request::new("3g") }, JobResult::Applied);
}

#[test]
fn a_client_that_starts_in_mid_job_is_restarted_after_the_readback() {
    for was_running in [true, false] {
        let world = World::with("H100", "7g");
        world.host.state().running.retain(|unit| was_running || unit != KUBELET);
        let outside = world.clone();
        world.trace.before("gpu create", 1, move || outside.install(KUBELET, true));
        assert_says(world.apply("all-1g.10gb").warnings.concat(), &[KUBELET, "restarted"]);
        let order = world.trace.only(&["gpu", "stop kubelet", "start kubelet"]);
        assert_eq!(order[order.len() - 2..], ["stop kubelet.service", "start kubelet.service"]);
        world.assert_clients_run();
    }
}

#[test]
fn a_job_that_would_stop_its_own_caller_is_refused() {
    let world = World::with("H100", "7g");
    world.host.state().processes.insert(7, Process { unit: Some(KUBELET.into()), ..Process::new(7) });
    let caller = || Requester { name: "test".into(), pid: Some(7) };
    let fault = world.engine().apply(&Request::new("3g"), caller(), drop).unwrap_err();
    assert_eq!((fault.kind, world.actions()), (FaultKind::Unit, vec![]));
    assert_says(fault, &[KUBELET, "After="]);
    assert_eq!(world.engine().apply(&Request::new("7g"), caller(), drop).unwrap().result, JobResult::Unchanged);
}

#[test]
fn under_hidepid_only_root_learns_what_a_process_is() {
    let world = World::with("H100", "7g");
    world.host.state().hides_processes = true;
    world.occupy(0, Some(0));
    let engine = world.engine();
    let shown_to = |viewer: Viewer| {
        let (reading, mut status) = (engine.read(), world.status());
        engine.redact(&mut status, &viewer);
        let plan = engine.plan(&Request::new("3g"), reading.as_ref().unwrap(), &viewer).unwrap();
        [format!("{status:?}"), format!("{plan:?}"), format!("{:?}", engine.doctor(&reading, &viewer))]
    };
    let report = world.expect(&Request::new("3g"), JobResult::Refused);
    assert!(shown_to(Viewer::Root).iter().all(|text| text.contains("python")));
    let public = [format!("{report:?}"), world.disk.text("/var/lib/migd/history.json").unwrap()];
    for text in shown_to(Viewer::User { uid: 1000, groups: Vec::new() }).iter().chain(&public) {
        assert!(text.contains("1000") && !text.contains("python") && !text.contains("train"), "{text}");
    }
}

#[test]
fn a_device_that_a_scheduler_has_allocated_is_busy_and_a_named_client_runs_on() {
    let world = World::with("H100", "3g:2");
    let uuid = world.status().gpus.remove(0).gpu.mig.unwrap().instances.remove(1).compute.remove(0).uuid.unwrap();
    let request = |layout| Request {
        allocated: [(uuid.clone(), "pod team/train".to_owned())].into(),
        keep_running: vec![KUBELET.into()],
        ..Request::new(layout)
    };
    assert_says(world.refusal(&request("7g")), &["pod team/train"]);
    assert_eq!(world.expect(&request("3g,2g"), JobResult::Applied).stopped, [SLURMD]);
    assert!(world.hardware()[0].ends_with("3g.40gb@4"));
}

#[test]
fn the_plans_of_many_layouts_share_one_read_of_the_files() {
    let world = World::new("H100");
    world.configure(|settings| settings.layout = Some("all-1g".to_owned()));
    let (engine, names) = (world.engine(), ["all-1g", "7g:2", "all-balanced"].map(str::to_owned));
    let (observation, reads) = (engine.read().unwrap(), world.layout_reads());
    let checked = engine.plan_each(&names, &Request::new(""), &observation, &Viewer::Root).unwrap();
    assert_eq!(world.layout_reads(), reads + 1);
    for (name, checked) in names.iter().zip(checked) {
        let alone = engine.plan(&Request::new(name), &observation, &Viewer::Root);
        assert_eq!((checked.plan, checked.error), (alone.clone().ok(), alone.err()), "{name}");
    }
}
