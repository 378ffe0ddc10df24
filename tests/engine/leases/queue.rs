//! Requests that wait: their order, and everything that they wait through.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::Duration;

use migd::gpu::sim::machine::{Call, Machine};
use migd::lease::Receipt;
use migd::lease::queue::Wanted;
use migd::model::{Account, Change, FaultKind, JobResult, Lease, LeaseRequest, Remedy, Request, SmallChange};

use super::pool;
use crate::world::*;

fn in_line(world: &World) -> Vec<u32> {
    world.lease_list(0).waiting.iter().map(|request| request.uid).collect()
}

#[test]
fn requests_are_served_in_order_and_one_that_leaves_moves_the_rest_up() {
    let world = pool("H100");
    world.acquire(7, bound("7g")).unwrap();
    let [first, mut second, mut third] = [8, 9, 10].map(|uid| world.queue(uid, waiting("4g")));
    assert_eq!((in_line(&world), *third.position.borrow()), (vec![8, 9, 10], 3));
    world.pass(2);
    world.trace.clear();
    assert!(world.step().pause >= Some(Duration::from_secs(290)));
    assert_eq!(world.trace.only(&[""]), NOTHING, "a queue that stands still costs nothing");

    drop(first);
    world.step();
    assert_eq!((in_line(&world), *third.position.borrow()), (vec![9, 10], 2));
    world.exit(7);
    world.step();
    assert_eq!((served(&mut second).is_some(), served(&mut third), in_line(&world)), (true, None, vec![10]));
}

#[test]
fn a_wait_has_its_deadline_whatever_the_wall_clock_does() {
    for step in [0, 7200, -7200] {
        let world = pool("A30");
        world.acquire(7, lasting(3600, request("4g"))).unwrap();
        let mut receipt = world.queue(8, LeaseRequest { wait: Duration::from_secs(60), ..request("1g") });
        world.host.state().clock_step = step;
        assert_eq!((world.pass(59).pause, heard(&mut receipt)), (Some(Duration::from_secs(1)), None));
        world.pass(1);
        assert_says(heard(&mut receipt).unwrap().unwrap_err(), &["no room", "a longer --wait"]);
        world.pass(3539);
        assert_eq!(world.leases().len(), 1);
        world.pass(1);
        assert_eq!(world.leases(), []);
    }
}

/// Small leases end oldest first, and a newcomer asks for each place that comes free. `staying` never end.
fn newcomers_ahead_of_a_whole_gpu(staying: &[u32]) -> usize {
    let world = pool("2xH100");
    let mut held: VecDeque<u32> = (100..114).collect();
    held.iter().for_each(|uid| _ = world.acquire(*uid, bound("1g")).unwrap());
    held.retain(|uid| !staying.contains(uid));
    let mut whole = world.queue(7, waiting("7g"));
    let mut newcomers = 0;
    for uid in 200..300 {
        world.exit(held.pop_front().unwrap());
        world.step();
        if served(&mut whole).is_some() {
            return newcomers;
        }
        if world.acquire(uid, bound("1g")).is_ok() {
            held.push_back(uid);
            newcomers += 1;
        }
    }
    panic!("the request for a whole GPU starves");
}

#[test]
fn a_whole_gpu_is_served_while_small_requests_keep_arriving() {
    for staying in [100, 103, 107, 113] {
        // If the first place has the lease that stays, the request waits for its second.
        assert!(newcomers_ahead_of_a_whole_gpu(&[staying]) <= 8 + 16, "with the lease of {staying} staying");
    }
}

#[test]
fn of_two_gpus_with_as_many_leases_the_one_with_the_younger_is_kept() {
    for (older, younger) in [(0, 1), (1, 0)] {
        let world = pool("2xH100");
        world.acquire(100, on_gpu(older, bound("1g"))).unwrap();
        world.acquire(101, on_gpu(younger, bound("1g"))).unwrap();
        let _whole = world.queue(7, waiting("7g"));
        for uid in 200..208 {
            world.acquire(uid, bound("1g")).unwrap();
            world.exit(uid);
            world.step();
        }
        assert_eq!(world.acquire(300, on_gpu(younger, bound("1g"))).unwrap_err().kind, FaultKind::NoRoom);
        world.acquire(300, on_gpu(older, bound("1g"))).unwrap();
    }
}

/// Each GPU in turn has the fewer leases as a newcomer asks, and no newcomer's lease ends.
#[test]
fn a_request_that_keeps_its_place_never_waits_for_a_newcomer() {
    let world = pool("2xH100");
    let small = |uid| world.acquire(uid, bound("1g")).unwrap();
    let mut held: Vec<Lease> = (100..114).map(small).collect();
    let mut whole = world.queue(7, waiting("7g"));
    for uid in 300..308 {
        world.exit(held.pop().unwrap().uid);
        held.push(small(uid));
    }
    let (mut on_0, mut on_1): (Vec<_>, Vec<_>) = held.into_iter().partition(|lease| lease.device.gpu == 0);
    let end = |leases: &mut Vec<Lease>, count| leases.drain(..count).for_each(|lease| world.exit(lease.uid));
    end(&mut on_0, 2);
    end(&mut on_1, 1);
    assert_eq!(small(200).device.gpu, 1);
    end(&mut on_1, 3);
    assert_eq!(small(201).device.gpu, 1);
    end(&mut on_0, 5);
    world.step();
    assert!(served(&mut whole).is_some());
}

#[test]
fn no_place_is_kept_behind_leases_that_never_end_and_a_waiter_can_be_removed() {
    let world = pool("2xH100");
    (0..2).for_each(|gpu| _ = world.acquire(7, on_gpu(gpu, request("1g"))).unwrap());
    let mut waits = [80, 81].map(|pid| world.queue_as(8, pid, waiting("7g")));
    (100..112).for_each(|uid| _ = world.acquire(uid, bound("1g")).unwrap());

    let id = world.lease_list(0).waiting[0].id;
    assert_eq!(world.release(9, id).unwrap_err().kind, FaultKind::AccessDenied);
    world.release(0, id).unwrap();
    assert_says(heard(&mut waits[0]).unwrap().unwrap_err(), &["user0 has removed this request"]);
    assert_eq!((in_line(&world), heard(&mut waits[1])), (vec![8], None));
}

#[test]
fn a_user_may_have_200_requests_waiting_and_only_the_first_hear_of_each_move() {
    let world = pool("A30");
    world.acquire(7, bound("4g")).unwrap();
    let ask = |pid| world.ask(Account { pid: Some(pid), ..account(8) }, Wanted::Acquire(waiting("4g")));
    let mut waits: Vec<Receipt> = (1000..1200).map(ask).collect();
    let fault = world.acquire(8, waiting("1g")).unwrap_err();
    assert_eq!(fault.kind, FaultKind::OverQuota);
    assert_says(fault, &["200"]);
    waits.iter_mut().for_each(|receipt| receipt.position.mark_unchanged());
    world.exit(7);
    world.step();
    assert_eq!(waits.iter().filter(|receipt| receipt.position.has_changed().unwrap_or(false)).count(), 10);
}

#[test]
fn requests_keep_their_order_through_a_restart_in_whatever_order_they_come_back() {
    let world = pool("H100");
    world.acquire(7, bound("7g")).unwrap();
    let before = [8, 9, 10, 11].map(|uid| world.queue(uid, waiting("7g")));
    world.restart();
    drop(before);
    [7, 8].into_iter().for_each(|pid| world.exit(pid));
    let [mut last, mut middle] = [11, 10].map(|uid| world.queue(uid, waiting("7g")));
    assert_eq!((in_line(&world), world.leases()), (vec![9, 10, 11], vec![]), "the first keeps its place");
    world.acquire(9, waiting("7g")).unwrap();
    world.exit(9);
    world.step();
    assert_eq!((served(&mut middle).is_some(), served(&mut last)), (true, None));

    world.restart();
    world.exit(10);
    let mut newcomer = world.queue(12, waiting("7g"));
    world.pass(61);
    assert!(served(&mut newcomer).is_some(), "one that does not come back loses its place");
}

#[test]
fn a_stopped_process_keeps_its_place_and_is_passed_over() {
    let world = pool("H100");
    world.acquire(7, bound("7g")).unwrap();
    let [mut stopped, mut second, mut third] = [8, 9, 10].map(|uid| world.queue(uid, waiting("7g")));
    world.host.state().stopped.insert(8);
    world.exit(7);
    world.step();
    assert_eq!((served(&mut stopped), served(&mut second).is_some()), (None, true));
    world.host.state().stopped.clear();
    world.exit(9);
    world.step();
    assert_eq!((served(&mut stopped).is_some(), served(&mut third)), (true, None));
}

#[test]
fn a_lease_that_its_caller_never_heard_of_ends() {
    let world = pool("H100");
    let unheard = world.ask(account(7), Wanted::Acquire(named("3g", "infer")));
    world.step();
    assert_eq!(world.leases().len(), 1);
    drop(unheard);
    world.step();
    assert_eq!((world.leases(), world.hardware()), (vec![], vec!["on".into()]));
    world.reboot();
    assert_eq!(world.leases(), []);
}

#[test]
fn a_request_waits_through_trouble_of_every_kind() {
    type Trouble = (&'static str, fn(&World), fn(&World));
    let troubles: [Trouble; 6] = [
        ("a failing GPU", |world| world.plant_for_ever(Call::Change, DRIVER_ERROR), World::clear_faults),
        ("a lost GPU", |world| world.set_lost(0, true), |world| world.set_lost(0, false)),
        ("a reload", |world| world.machine(Machine::reload_driver), |world| _ = world.engine().boot().unwrap()),
        ("a full disk", |world| world.disk.break_folder("/var", ErrorKind::StorageFull), |world| world.disk.mend()),
        ("a full /run", |world| world.disk.break_folder("/run", ErrorKind::StorageFull), |world| world.disk.mend()),
        (
            "maintenance",
            |world| {
                _ = world
                    .submit(&Request { change: Change::BeginMaintenance(String::new()), ..Request::new("") })
                    .unwrap()
            },
            |world| _ = world.submit(&Request::small(SmallChange::EndMaintenance)).unwrap(),
        ),
    ];
    for (name, begin, end) in troubles {
        let world = pool("H100");
        world.acquire(7, bound("7g")).unwrap();
        let [mut first, mut second] = [8, 9].map(|uid| world.queue(uid, LeaseRequest { bind: false, ..waiting("7g") }));
        world.exit(7);
        begin(&world);
        for _ in 0..5 {
            world.pass(60);
            assert_eq!((heard(&mut first), heard(&mut second)), (None, None), "{name}");
        }
        end(&world);
        world.pass(60);
        assert_eq!((served(&mut first).is_some(), heard(&mut second)), (true, None), "{name}");
    }
}

#[test]
fn a_request_that_an_apply_has_made_impossible_ends_with_the_cause() {
    let world = pool("H100");
    world.acquire(7, bound("3g")).unwrap();
    let mut whole = world.queue(8, waiting("7g"));
    let refusal = world.refusal(&Request::new("7g"));
    assert_eq!(refusal.details.remedy, Some(Remedy::AwaitLeases));
    assert_says(refusal, &["--wait-idle"]);
    world.expect(&super::pool_beside("{1g.10gb: 1}"), JobResult::Applied);
    world.step();
    assert_says(heard(&mut whole).unwrap().unwrap_err(), &["no pool can hold 7g", "A lease can be"]);
}
