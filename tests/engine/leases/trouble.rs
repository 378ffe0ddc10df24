//! Trouble stays where it is: monitors that keep instances, sick GPUs, lost devices and lost accounts.

use migd::gpu::sim::machine::{Call, Effect, Machine, Trap, UserKind, code};
use migd::lease::queue::Wanted;
use migd::model::{Account, FaultKind, Grant, HostState, JobResult, LeaseState, Process, Request};

use super::{pool, pool_beside};
use crate::world::*;

fn watch_with_dcgm(world: &World) {
    world.install(DCGM, true);
    world.spawn(0, None, UserKind::Subscriber, "nv-hostengine", DCGM);
}

#[test]
fn an_instance_that_a_monitor_keeps_goes_to_the_next_request_for_its_profile() {
    let world = pool("H100");
    watch_with_dcgm(&world);
    for uid in 100..120 {
        world.acquire(uid, bound("1g")).unwrap();
        world.exit(uid);
        world.step();
    }
    let [spare] = &world.leases()[..] else { panic!("{:?}", world.leases()) };
    assert_eq!((spare.state, world.state(), world.trace.count("stop")), (LeaseState::Releasing, HostState::Ready, 0));
    assert_says(spare.problem.as_ref().unwrap(), &["nv-hostengine", "the next request"]);
    assert_eq!((world.lease_list(119).quota.unwrap().slices, world.trace.access().openings), (0, vec![]));
}

#[test]
fn monitors_are_restarted_when_their_place_is_needed_and_at_most_once_a_minute() {
    let world = pool("H100");
    let use_once = |uid, profile| {
        world.acquire(uid, named(profile, "job")).unwrap();
        world.release(uid, "job").unwrap();
    };
    watch_with_dcgm(&world);
    use_once(7, "1g");
    world.acquire(8, bound("7g")).unwrap();
    assert_eq!(world.trace.only(&["stop", "start"]), [format!("stop {DCGM}"), format!("start {DCGM}")]);

    watch_with_dcgm(&world);
    world.exit(8);
    let mut waiter = world.queue(9, waiting("3g"));
    world.pass(59);
    assert_eq!((served(&mut waiter), world.trace.count("stop")), (None, 1));
    world.pass(1);
    assert_eq!((served(&mut waiter).is_some(), world.trace.count("stop")), (true, 2));
    assert!(world.running().contains(&DCGM.to_owned()));
}

#[test]
fn no_monitor_is_restarted_whose_stop_would_spread() {
    let world = pool("H100");
    watch_with_dcgm(&world);
    world.install("train.service", true);
    world.host.state().requires.insert("train.service".into(), DCGM.into());
    world.acquire(7, bound("1g")).unwrap();
    world.exit(7);
    assert_eq!(world.acquire(8, bound("7g")).unwrap_err().kind, FaultKind::NoRoom);
    assert_eq!(world.trace.count("stop"), 0);
}

#[test]
fn a_monitor_that_a_killed_daemon_had_stopped_is_started() {
    let world = pool("H100");
    watch_with_dcgm(&world);
    world.acquire(7, bound("1g")).unwrap();
    world.exit(7);
    world.trace.kill_before("start", 0);
    assert!(world.trace.unless_killed(|| world.acquire(8, bound("7g"))).is_none());
    world.restart();
    world.step();
    assert!(world.running().contains(&DCGM.to_owned()));
}

#[test]
fn an_ended_lease_blocks_no_apply_and_has_no_claim_on_what_that_makes() {
    for layout in [Request::new("3g:2"), pool_beside("{3g.40gb: 2}")] {
        let world = pool("H100");
        watch_with_dcgm(&world);
        world.acquire(7, named("3g", "infer")).unwrap();
        world.release(7, "infer").unwrap();
        world.expect(&Request::new("all-on-demand"), JobResult::Unchanged);
        world.expect(&layout, JobResult::Applied);
        world.pass(3600);
        assert_eq!((world.leases(), world.hardware()), (vec![], vec!["3g.40gb@0 3g.40gb@4".into()]));
        assert_eq!(world.state(), HostState::Ready);
    }
}

#[test]
fn an_instance_that_something_else_keeps_goes_to_nobody_and_is_retried_with_backoff() {
    let world = pool("H100");
    world.acquire(7, named("7g", "infer")).unwrap();
    world.plant_for_ever(Call::Change, Effect::Code(code::IN_USE));
    world.release(7, "infer").unwrap();
    assert_says(world.leases()[0].problem.as_ref().unwrap(), &["the driver keeps the instance"]);
    assert_eq!(world.acquire(7, named("7g", "infer")).unwrap_err().kind, FaultKind::NoRoom);
    world.pass(2);
    let mut pause = world.step().pause.unwrap().as_secs();
    for next in [4, 8, 16, 32, 60, 60] {
        pause = world.pass(pause).pause.unwrap().as_secs();
        assert_eq!(pause, next);
    }
    world.clear_faults();
    world.pass(60);
    assert_eq!((world.leases(), world.hardware()), (vec![], vec!["on".into()]));
}

#[test]
fn a_gpu_whose_task_hangs_delays_no_lease_on_another() {
    let world = pool("2xH100");
    world.acquire(7, on_gpu(0, bound("1g"))).unwrap();
    world.exit(7);
    world.engine().lease_keeper().post(migd::lease::queue::Event::Exited);
    world.engine().step_leases().0.into_iter().for_each(migd::lease::Work::run);
    let (hanging, _) = world.engine().step_leases();
    assert_eq!(hanging.len(), 1, "the read of GPU 0");
    let mut receipt = world.ask(account(8), Wanted::Acquire(bound("1g")));
    (0..3).for_each(|_| world.engine().step_leases().0.into_iter().for_each(migd::lease::Work::run));
    assert_eq!(served(&mut receipt).unwrap().device.gpu, 1);
}

#[test]
fn a_gpu_that_fails_to_create_costs_no_waiter_its_place() {
    let world = pool("2xH100");
    (0..2).for_each(|gpu| _ = world.acquire(7 + gpu, on_gpu(gpu, bound("7g"))).unwrap());
    let mut waiters = [10, 11, 12].map(|uid| world.queue(uid, waiting("7g")));
    world.plant(Trap { nth: 3, ..Trap::new(Call::Change, DRIVER_ERROR) });
    world.exit(8);
    world.step();
    world.exit(7);
    world.step();
    assert_eq!(waiters.each_mut().map(|it| served(it).map(|lease| lease.device.gpu)), [Some(0), None, None]);
    world.pass(1);
    assert_eq!(waiters.each_mut().map(|it| served(it).map(|lease| lease.device.gpu)), [None, Some(1), None]);
}

#[test]
fn a_lease_on_a_lost_gpu_simply_ends_and_frees_its_name() {
    let world = pool("2xH100");
    world.acquire(7, on_gpu(0, named("3g", "infer"))).unwrap();
    world.set_lost(0, true);
    world.release(7, "infer").unwrap();
    assert_eq!(world.leases(), []);
    assert_eq!(world.acquire(7, named("3g", "infer")).unwrap().device.gpu, 1);
    assert_eq!(world.trace.access().pools.len(), 2, "the lost GPU stays closed");
    world.set_lost(0, false);
    world.pass(60);
    assert_eq!(world.hardware()[0], "on");
}

#[test]
fn a_service_whose_device_is_lost_gets_it_back_and_is_restarted() {
    let world = pool("H100");
    world.install("infer.service", true);
    world.host.state().processes.insert(7, Process { unit: Some("infer.service".into()), ..Process::new(7) });
    world.host.state().main_pids.insert("infer.service".into(), 7);
    world.acquire(7, bound("3g")).unwrap();
    world.machine(Machine::reload_driver);
    world.engine().boot().unwrap();
    assert_eq!(world.trace.only(&["stop infer", "start infer"]), ["stop infer.service", "start infer.service"]);
    assert_eq!(world.leases()[0].state, LeaseState::Active);
}

#[test]
fn an_instance_that_another_tool_has_replaced_is_not_the_leases() {
    let world = pool("H100");
    let lease = world.acquire(7, named("3g", "infer")).unwrap();
    world.machine(|machine| {
        machine.gpus[0].instances[0].id += 1;
    });
    assert_eq!(world.status().leases.leases[0].state, LeaseState::Missing);
    world.step();
    let now = world.leases().remove(0);
    assert_eq!((now.state, now.device.start, world.state()), (LeaseState::Active, 0, HostState::Drifted));
    assert_ne!(now.device.start, lease.device.start);
}

#[test]
fn a_lease_moves_aside_for_a_fixed_instance_that_took_its_place_at_a_boot() {
    let world = pool("H100");
    world.acquire(7, named("3g", "infer")).unwrap();
    world.define("{devices: all, mig-enabled: true, on-demand: true, mig-devices: {3g.40gb: 1}}");
    world.configure(|settings| settings.layout = Some("site".into()));
    world.reboot();
    assert_eq!((world.hardware(), world.state()), (vec!["3g.40gb@0 3g.40gb@4".into()], HostState::Ready));
    assert_eq!(world.leases()[0].state, LeaseState::Active);
}

#[test]
fn the_instance_of_a_lease_that_a_damaged_ledger_has_lost_stays_while_its_work_lives() {
    let world = pool("H100");
    let lease = world.acquire(7, bound("3g")).unwrap();
    world.host.state().grants.insert(7, Grant::of_lease(&lease));
    world.disk.put("/run/migd/ledger.json", "{");
    world.restart();
    assert_says(world.refusal(&reapply()), &["PID 7"]);
    world.exit(7);
    world.expect(&reapply(), JobResult::Applied);
}

#[test]
fn no_id_repeats_after_a_power_cut() {
    let world = pool("H100");
    let mut last = 0;
    for _ in 0..3 {
        let id = world.acquire(7, bound("1g")).unwrap().id;
        assert!(id > std::mem::replace(&mut last, id));
        world.reboot();
    }
}

#[test]
fn a_new_account_does_not_get_the_lease_of_its_uids_last_owner() {
    for asks in [true, false] {
        let world = pool("H100");
        world.acquire(7, named("3g", "infer")).unwrap();
        if asks {
            world.call(Account { user: "new".into(), ..account(7) }, Wanted::Acquire(bound("7g"))).unwrap();
        } else {
            world.host.state().user_names.insert(7, "new".into());
            world.pass(300);
        }
        assert!(world.leases().iter().all(|lease| lease.user == "new"));
    }
}
