//! Jobs on a host that has leases.

use std::sync::mpsc;

use migd::gpu::sim::machine::Machine;
use migd::model::{DriftAction, FaultKind, HostState, JobResult, LeaseState, Request, Viewer};

use super::{pool, pool_beside};
use crate::world::*;

#[test]
fn a_lease_stays_where_the_new_layout_has_room_and_otherwise_refuses_it() {
    let world = pool("H100");
    let lease = world.acquire(7, named("3g", "infer")).unwrap();
    world.expect(&Request::new("all-on-demand"), JobResult::Unchanged);
    world.expect(&pool_beside("{2g.20gb: 2}"), JobResult::Applied);
    assert_eq!((world.leases(), world.hardware()), (vec![lease], vec!["2g.20gb@0 2g.20gb@2 3g.40gb@4".into()]));

    let keep = from_file("{devices: all, mig-enabled: true, mig-devices: keep}");
    let plain = ["all-disabled", "all-enabled", "2g:2,3g"].map(Request::new);
    for request in plain.into_iter().chain([pool_beside("{2g.20gb: 3}"), keep]) {
        let fault = world.refusal(&request);
        assert_eq!(fault.kind, FaultKind::InUse, "{fault}");
        assert_says(fault, &["infer", "user7"]);
    }
    assert_says(world.engine().forget(&[], "test").unwrap_err(), &["infer", "user7"]);
    world.release(7, "infer").unwrap();
    world.apply("all-disabled");
    assert_eq!(world.acquire(7, request("1g")).unwrap_err().kind, FaultKind::NoPool);
}

#[test]
fn an_instance_that_nobody_leased_is_drift_which_only_a_repair_destroys() {
    let world = pool("H100");
    world.acquire(7, request("3g")).unwrap();
    world.machine(|machine| machine.create(0, "2g.20gb", Some(0), None)).unwrap();
    assert_eq!(world.acquire(8, request("4g")).unwrap_err().kind, FaultKind::DoesNotFit);
    assert_eq!(world.acquire(8, request("2g")).unwrap().device.start, 2);
    assert_eq!(world.state(), HostState::Drifted);
    world.configure(|settings| settings.drift.action = DriftAction::Repair);
    world.engine().repair().unwrap();
    assert_eq!((world.hardware(), world.state()), (vec!["2g.20gb@2 3g.40gb@4".into()], HostState::Ready));
}

#[test]
fn a_jobs_gpus_give_no_lease_and_the_others_do() {
    for effect in ["stop", "gpu create"] {
        let world = pool("2xH100");
        let (outside, (sender, answers)) = (world.clone(), mpsc::channel());
        world.trace.before(effect, 0, move || {
            sender.send([on_gpu(0, request("1g")), request("1g")].map(|it| outside.acquire(7, it))).unwrap();
        });
        world.expect(&on(&[0], "7g"), JobResult::Applied);
        let [own, other] = answers.try_recv().unwrap();
        assert_eq!((own.unwrap_err().kind, other.unwrap().device.gpu), (FaultKind::Busy, 1), "ahead of {effect}");
        assert_eq!(world.state(), HostState::Ready);
    }
}

#[test]
fn a_job_that_waits_leaves_open_the_pools_that_it_does_not_change() {
    let world = pool("2xH100");
    let (outside, (sender, answers)) = (world.clone(), mpsc::channel());
    world.trace.before("stop", 0, move || sender.send(outside.acquire(7, request("1g"))).unwrap());
    let entries = "{devices: [0], mig-enabled: true, mig-devices: {7g.80gb: 1}}, \
                   {devices: [1], mig-enabled: true, on-demand: true}";
    world.expect(&from_file(entries), JobResult::Applied);
    assert_eq!(answers.try_recv().unwrap().unwrap().device.gpu, 1);
    assert_eq!((world.state(), world.trace.access().pools.len()), (HostState::Ready, 1));
}

#[test]
fn the_filter_comes_with_the_first_pool_opens_fixed_instances_and_goes_with_the_last() {
    let world = pool("H100");
    let open_minors = || world.trace.access().pools.iter().map(|gpu| gpu.open_cap_minors.len()).collect::<Vec<_>>();
    assert_eq!(open_minors(), [0]);
    world.expect(&pool_beside("{1g.10gb: 1}"), JobResult::Applied);
    assert_eq!(open_minors(), [2]);
    world.apply("7g");
    assert_eq!(open_minors(), [0; 0]);
}

#[test]
fn named_leases_are_back_in_place_before_the_clients_and_run_leases_are_not() {
    let ways: [fn(&World); 2] = [
        |world| _ = world.reboot(),
        |world| {
            world.machine(Machine::reload_driver);
            world.engine().boot().unwrap();
        },
    ];
    for (spec, way) in ["2xH100", "2xA100"].into_iter().flat_map(|spec| ways.map(|way| (spec, way))) {
        let world = World::new(spec);
        world.expect(&pool_beside("{1g.10gb: 1}"), JobResult::Applied);
        world.acquire(7, named("3g", "infer")).unwrap();
        world.acquire(8, request("2g")).unwrap();
        let before = world.hardware();
        world.acquire(9, bound("1g")).unwrap();
        world.exit(9);
        world.trace.clear();
        way(&world);
        assert_eq!((world.hardware(), world.state()), (before, HostState::Ready));
        assert_eq!(
            world.leases().iter().map(|it| (it.id, it.state)).collect::<Vec<_>>(),
            [1, 2].map(|id| (id, LeaseState::Active))
        );
        let effects = world.trace.only(&["give", "start"]);
        assert!(effects.len() >= 2 && effects[..2].iter().all(|effect| effect.starts_with("give")), "{effects:?}");
        assert!(world.disk.text("/run/migd/leases/infer.env").is_some());
    }
}

#[test]
fn a_lease_whose_card_was_swapped_says_so_and_can_be_released() {
    let world = pool("H100");
    world.acquire(7, named("7g", "infer")).unwrap();
    world.power_off(Loss::Nothing);
    world.swap_card(0, "A30");
    world.boot();
    assert_eq!(world.leases()[0].state, LeaseState::Missing);
    assert_says(world.status().warnings.concat(), &["infer", "no longer offers 7g.80gb", "migctl release 1"]);
    let findings = world.engine().doctor(&world.engine().read(), &Viewer::Root);
    assert!(findings.iter().any(|finding| finding.check == "leases"));
    world.release(7, "infer").unwrap();
    assert_eq!(world.acquire(7, named("4g", "infer")).unwrap().profiles(), "4g.24gb");
}

#[test]
fn a_run_lease_is_work_that_holds_off_a_reboot() {
    let world = World::new("2xA100");
    world.expect(&on(&[0], "all-on-demand"), JobResult::Applied);
    world.pass_through(Default::default());
    world.acquire(7, bound("1g")).unwrap();
    assert_says(world.expect(&on(&[1], "7g"), JobResult::RebootRequired).fault().unwrap(), &["lease 1"]);
    assert_eq!(world.acquire(8, named("1g", "infer")).unwrap().device.gpu, 0);
    world.exit(7);
    world.expect(&on(&[1], "7g"), JobResult::Rebooting);
    world.reboot();
    assert_eq!((world.leases()[0].state, world.state()), (LeaseState::Active, HostState::Ready));
}

#[test]
fn doctor_warns_of_a_pool_beside_a_scheduler_and_not_beside_a_unit_of_its_name() {
    let world = pool("H100");
    let finding =
        || world.engine().doctor(&world.engine().read(), &Viewer::Root).into_iter().find(|it| it.check == "pools");
    assert_eq!(finding(), None);
    world.scheduler.state().manner = Some(Manner::Pods);
    assert_says(finding().unwrap().message, &["the scheduler"]);
}
