//! Nobody loses a device that they hold, with a process on it or without.

use std::time::Duration;

use migd::gpu::sim::machine::{Call, Trap};
use migd::model::{
    Change, FaultKind, Holder, HolderKind, HostState, JobResult, Plan, Remedy, Request, SelfTestOptions, Viewer,
};

use crate::world::*;

const TRAIN: &str = "train.service";

/// Two H100s with `3g,2g` each, where `train` has the `2g` of GPU 0.
fn node(manner: Manner) -> World {
    let world = World::with("2xH100", "3g,2g");
    world.scheduler.state().manner = Some(manner);
    world.give("train", 0, Some(0));
    assert_eq!(world.hardware()[0], "2g.20gb@0 3g.40gb@4");
    world.trace.clear();
    world
}

fn plan(world: &World, request: &Request) -> Plan {
    world.engine().plan(request, &world.engine().read().unwrap(), &Viewer::Root).unwrap()
}

fn forced(request: Request) -> Request {
    Request { force: true, ..request }
}

fn sparing_kubelet(request: Request) -> Request {
    Request { keep_running: vec![KUBELET.to_owned()], ..request }
}

#[test]
fn every_kind_of_request_is_refused_by_a_pod_with_no_process_and_its_plan_says_so() {
    let world = node(Manner::Pods);
    let selftest = Request { change: Change::SelfTest(SelfTestOptions { mode: false }), ..on(&[0], "") };
    let no_units = Request { manage_clients: false, ..on(&[0], "7g") };
    for request in [on(&[0], "7g"), on(&[0], "all-disabled"), remove(&[0], "2g"), undo(), selftest, no_units] {
        let request = sparing_kubelet(request);
        let fault = world.refusal(&request);
        assert_eq!((fault.kind, fault.kind.exit_code()), (FaultKind::InUse, 3), "{fault}");
        assert_says(&fault, &["train on GPU 0, 2g.20gb at 0", "kubectl drain", "--wait-idle", "kubectl label"]);
        let blockers = plan(&world, &request).blockers;
        assert_eq!(blockers, world.engine().history().unwrap().pop().unwrap().blockers);
        assert_eq!(blockers[0].holder, Holder::Pod("train".into()));
    }
}

#[test]
fn a_pod_on_another_gpu_is_in_the_way_only_of_a_job_that_would_restart_kubelet() {
    let world = node(Manner::Pods);
    assert_says(world.refusal(&on(&[1], "7g")), &["train on GPU 0", "would upset its scheduler"]);
    world.expect(&sparing_kubelet(on(&[1], "7g")), JobResult::Applied);
    assert_eq!(world.trace.count("stop kubelet"), 0);
}

#[test]
fn the_planner_and_remove_pick_the_instance_that_nobody_holds() {
    for (held, left) in [(0, "3g.40gb@0"), (4, "3g.40gb@4")] {
        for request in [on(&[0], "3g"), remove(&[0], "3g")] {
            let world = World::with("H100", "3g:2");
            world.scheduler.state().manner = Some(Manner::Pods);
            world.give("train", 0, Some(held));
            world.expect(&sparing_kubelet(request), JobResult::Applied);
            assert_eq!(world.hardware(), [left]);
        }
    }
}

#[test]
fn a_pod_that_is_admitted_while_the_clients_stop_keeps_its_device() {
    let world = node(Manner::Pods);
    let given = std::mem::take(&mut world.scheduler.state().given);
    let outside = world.clone();
    world.trace.before("stop", 0, move || outside.scheduler.state().given = given.clone());
    let report = world.expect(&on(&[0], "7g"), JobResult::Refused);
    assert_eq!((report.blockers[0].holder.kind(), world.trace.count("gpu")), (HolderKind::Pod, 0));
    world.assert_clients_run();
}

#[test]
fn wait_idle_waits_for_a_pod() {
    let world = node(Manner::Pods);
    let outside = world.clone();
    world.trace.before("ask", 3, move || outside.scheduler.state().given.clear());
    world.expect(&Request { wait_idle: Some(Duration::from_secs(60)), ..on(&[0], "7g") }, JobResult::Applied);
}

#[test]
fn a_scheduler_that_is_not_steered_objects_until_the_before_units_have_drained_it() {
    let world = node(Manner::Jobs);
    let patient = Request { wait_idle: Some(Duration::from_secs(3600)), ..add(&[1], "1g") };
    assert_says(world.refusal(&patient), &["train on GPU 0", "it is in service"]);
    world.scheduler.state().given.clear();
    assert_eq!(world.refusal(&add(&[1], "1g")).kind, FaultKind::Vetoed);
    assert_says(plan(&world, &add(&[1], "1g")).refusal.unwrap(), &["it is in service"]);

    world.install("drain.service", false);
    world.configure(|settings| settings.clients.before = vec!["drain.service".into()]);
    let outside = world.clone();
    world.trace.before("restart drain", 0, move || outside.scheduler.state().is_drained = true);
    world.expect(&add(&[1], "1g"), JobResult::Applied);
}

#[test]
fn a_steered_scheduler_is_closed_and_updated_and_only_the_holder_of_what_must_go_is_waited_for() {
    let world = node(Manner::SteeredJobs);
    world.expect(&on(&[1], "7g"), JobResult::Applied);
    assert_eq!(world.trace.only(&["ask", "update"]), ["ask to close", "update Now"]);
    world.configure(|settings| settings.timeouts.hook = Duration::from_millis(10));
    assert_says(world.refusal(&on(&[0], "7g")), &["train on GPU 0", "scancel"]);
    assert!(!world.scheduler.state().is_drained);
    assert_says(world.refusal(&Request { manage_clients: false, ..on(&[1], "4g") }), &["it is in service"]);
}

#[test]
fn a_scheduler_that_cannot_be_asked_refuses_a_change_and_holds_up_no_boot_and_no_request_for_what_is_there() {
    for manner in [Manner::Pods, Manner::Jobs, Manner::SteeredJobs] {
        let world = node(manner);
        world.scheduler.state().is_down = true;
        let fault = world.refusal(&on(&[1], "7g"));
        assert_eq!((fault.kind, fault.details.remedy.clone()), (FaultKind::Vetoed, Some(Remedy::MendScheduler)));
        assert_says(fault, &["cannot be asked", "it is down"]);
        world.trace.clear();
        world.expect(&Request::new("3g,2g"), JobResult::Unchanged);
        assert_eq!(world.reboot().unwrap().result, JobResult::Applied);
        assert_eq!((world.state(), world.trace.count("ask")), (HostState::Ready, 0));
    }
}

#[test]
fn a_new_pool_is_refused_where_the_scheduler_would_hand_it_out_even_if_no_gpu_changes() {
    let world = World::with("H100", "all-enabled");
    world.scheduler.state().manner = Some(Manner::Pods);
    assert_eq!(world.refusal(&Request::new("all-on-demand")).details.remedy, Some(Remedy::DropPool));
    assert_says(&world.expect(&forced(Request::new("all-on-demand")), JobResult::Unchanged).forced[0], &["pool"]);
}

#[test]
fn a_pool_of_whole_gpus_takes_no_gpu_from_a_steered_schedulers_job_although_no_gpu_changes() {
    let world = World::new("2xH100");
    world.expect(&Request::new("all-disabled"), JobResult::Unchanged);
    world.scheduler.state().manner = Some(Manner::SteeredJobs);
    world.give("train", 0, None);
    world.configure(|settings| settings.timeouts.hook = Duration::from_millis(10));
    let pool = |gpu: u32| from_file(&format!("{{devices: [{gpu}], mig-enabled: false, on-demand: true}}"));

    assert_says(world.refusal(&pool(0)), &["train on GPU 0", "scancel"]);
    assert_eq!(plan(&world, &pool(0)).blockers[0].holder, Holder::SlurmJob("train".into()));
    assert_eq!(plan(&world, &forced(pool(0))).forced, ["train on GPU 0"]);
    assert_eq!(plan(&world, &pool(1)).units.before, ["close"]);
    world.trace.clear();
    world.expect(&pool(1), JobResult::Unchanged);
    assert_eq!(world.trace.only(&["ask to close", "update"]), ["ask to close", "update Now"]);
    world.trace.clear();
    world.expect(&pool(1), JobResult::Unchanged);
    assert_eq!(world.trace.count("ask"), 0);

    world.scheduler.state().given.clear();
    world.expect(&pool(0), JobResult::Unchanged);
    assert!(world.status().gpus.iter().all(|gpu| gpu.on_demand));
}

#[test]
fn force_overrides_the_scheduler_and_records_whom_it_harmed_but_never_overrides_a_process() {
    let world = node(Manner::Jobs);
    world.occupy(0, Some(0));
    let report = world.expect(&forced(on(&[0], "7g")), JobResult::Refused);
    assert_eq!((report.blockers.len(), report.blockers[0].holder.kind()), (1, HolderKind::Process));
    assert_eq!(report.forced, NOTHING);

    world.end_processes();
    let foreseen = plan(&world, &forced(on(&[0], "7g")));
    assert_eq!(foreseen.forced, ["train on GPU 0, 2g.20gb at 0", "it is in service"]);
    assert_eq!((foreseen.blockers, foreseen.refusal), (vec![], None));
    world.expect(&forced(on(&[0], "7g")), JobResult::Applied);
    assert_eq!(world.engine().history().unwrap().pop().unwrap().forced, foreseen.forced);
}

#[test]
fn force_overrides_neither_a_lease_nor_a_holder_that_the_caller_names() {
    let world = World::with("H100", "7g");
    let allocated = [(world.give("unused", 0, Some(0)), "the notebook".to_owned())].into();
    assert_says(world.refusal(&forced(Request { allocated, ..Request::new("4g") })), &["the notebook"]);
    world.apply("all-on-demand");
    world.acquire(7, named("1g", "infer")).unwrap();
    assert_says(world.refusal(&forced(Request::new("7g"))), &["lease 1"]);
}

#[test]
fn a_rollback_is_not_held_up_by_a_pod_that_lists_a_new_instances_uuid() {
    let world = World::with("H100", "3g:2");
    world.give("stale", 0, Some(0));
    world.give("stale", 0, Some(4));
    world.apply("7g");
    world.scheduler.state().manner = Some(Manner::Pods);
    world.plant(Trap { nth: 2, ..Trap::new(Call::CreateCi, DRIVER_ERROR) });
    world.expect(&Request::new("3g:2"), JobResult::RolledBack);
    assert_eq!(world.hardware(), ["7g.80gb@0"]);
}

#[test]
fn status_and_top_show_the_last_answer_and_ask_nobody() {
    let world = node(Manner::Pods);
    let shown = || {
        let holdings = world.status().gpus.iter().flat_map(|each| each.gpu.holdings()).collect::<Vec<_>>();
        let in_top = world.engine().usage().unwrap().instances.into_iter().flat_map(|it| it.allocated_to);
        assert!(in_top.eq(holdings.iter().map(|held| held.holder.clone())));
        holdings
    };
    assert_eq!((shown(), world.trace.count("ask")), (vec![], 0));
    let blockers = plan(&world, &on(&[0], "7g")).blockers;
    world.scheduler.state().given.clear();
    assert_eq!((shown(), world.trace.count("ask")), (blockers, 1));
    world.engine().doctor(&world.engine().read(), &Viewer::Root);
    assert_eq!(shown(), []);

    world.give("train", 1, Some(4));
    assert!(world.engine().refresh_holders(&world.engine().read().unwrap()));
    assert_eq!(shown()[0].gpu, 1);
    world.scheduler.state().manner = None;
    assert!(!world.engine().refresh_holders(&world.engine().read().unwrap()));
    assert_eq!((shown(), world.status().allocated_usec), (vec![], None));
}

#[test]
fn a_caller_that_steers_the_scheduler_and_a_plan_of_the_hardware_alone_ask_nobody() {
    let world = node(Manner::Pods);
    assert_eq!(plan(&world, &Request { hardware_only: true, ..on(&[0], "7g") }).blockers, []);
    world.expect(&Request { steered: true, ..on(&[1], "7g") }, JobResult::Applied);
    assert_eq!(world.trace.count("ask"), 0);
    world.refusal(&Request { hardware_only: true, ..on(&[0], "7g") });
}

#[test]
fn a_repair_waits_until_it_would_harm_no_pod() {
    let world = node(Manner::Pods);
    world.machine(|machine| machine.destroy(1, 4)).unwrap();
    assert_eq!((world.engine().repair().unwrap(), world.actions()), (None, vec![]));
    world.scheduler.state().given.clear();
    assert_eq!(world.engine().repair().unwrap().unwrap().result, JobResult::Applied);
}

/// A host whose `train.service` requires DCGM through another unit, and has no work on a GPU yet.
fn with_dependent() -> World {
    let world = World::with("2xH100", "3g,2g");
    [DCGM, "metrics.service", TRAIN].into_iter().for_each(|unit| world.install(unit, true));
    let pairs = [(TRAIN, "metrics.service"), ("metrics.service", DCGM)];
    world.host.state().requires.extend(pairs.map(|(unit, required)| (unit.to_owned(), required.to_owned())));
    world
}

#[test]
fn an_unlisted_unit_that_would_stop_with_a_client_blocks_a_change_of_any_gpu_while_it_has_work() {
    let world = with_dependent();
    assert!(world.expect(&add(&[1], "1g"), JobResult::Applied).stopped.contains(&TRAIN.to_owned()));
    world.occupy(0, Some(0));
    let patient = Request { wait_idle: Some(Duration::from_millis(10)), ..on(&[1], "7g") };
    for request in [add(&[1], "1g"), forced(on(&[1], "7g")), patient] {
        let fault = world.refusal(&request);
        assert_eq!(fault.details.remedy, Some(Remedy::LoosenDependency));
        assert_says(fault, &["on GPU 0", "train.service would stop with metrics.service"]);
    }
    world.machine(|machine| machine.destroy(1, 4)).unwrap();
    assert_eq!(world.engine().repair().unwrap(), None);
    world.configure(|settings| settings.clients.stop.push(TRAIN.to_owned()));
    world.expect(&on(&[1], "7g"), JobResult::Applied);
}

#[test]
fn a_job_that_cannot_be_refused_leaves_such_a_unit_and_its_clients_running() {
    let world = with_dependent();
    world.occupy(0, Some(0));
    world.machine(|machine| machine.destroy(1, 4)).unwrap();
    let report = world.engine().boot().unwrap().unwrap();
    assert_eq!((report.result, report.stopped), (JobResult::Applied, vec![KUBELET.to_owned(), SLURMD.to_owned()]));
    assert_says(&report.warnings[0], &[TRAIN, DCGM]);
}

#[test]
fn a_unit_that_has_to_keep_running_is_not_stopped_through_a_client() {
    let world = with_dependent();
    let request = Request { keep_running: vec![TRAIN.to_owned()], ..add(&[1], "1g") };
    assert_says(world.refusal(&request), &["train.service has to keep running", "metrics.service"]);
}
