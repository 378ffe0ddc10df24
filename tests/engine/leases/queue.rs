//! Requests that wait.

use std::collections::VecDeque;
use std::time::Duration;

use migd::lease::Receipt;
use migd::model::{FaultKind, Lease, LeaseRequest};

use super::pool;
use crate::world::*;

fn is_served(receipt: &mut Receipt) -> bool {
    receipt.answer.try_recv().map(Result::unwrap).is_ok()
}

#[test]
fn requests_are_served_in_order_and_one_that_leaves_moves_the_rest_up() {
    let world = pool("H100");
    world.acquire(7, bound("7g")).unwrap();
    let [first, mut second, mut third] = [8, 9, 10].map(|uid| world.queue(uid, waiting("4g")));
    let shown = || world.engine().leases().unwrap().waiting.iter().map(|it| (it.position, it.uid)).collect::<Vec<_>>();
    assert_eq!((shown(), *third.position.borrow()), (vec![(1, 8), (2, 9), (3, 10)], 3));
    world.trace.clear();
    world.turn();
    assert_eq!(world.trace.only(&[""]), NOTHING, "a queue that stands still costs nothing");

    drop(first);
    world.turn();
    assert_eq!((shown(), *third.position.borrow()), (vec![(1, 9), (2, 10)], 2));
    world.exit(7);
    world.turn();
    assert_eq!((is_served(&mut second), is_served(&mut third), shown()), (true, false, vec![(1, 10)]));
}

#[test]
fn a_wait_has_its_deadline() {
    let world = pool("A30");
    world.acquire(7, bound("4g")).unwrap();
    let mut receipt = world.queue(8, LeaseRequest { wait: Duration::from_secs(60), ..request("1g") });
    assert_eq!(world.turn().pause, Some(Duration::from_secs(60)));
    world.pass(60);
    assert_says(receipt.answer.try_recv().unwrap().unwrap_err(), &["no room", "a longer --wait"]);
}

/// Small leases end oldest first, and a newcomer asks for each place that comes free. `staying` never end.
fn newcomers_ahead_of_a_whole_gpu(staying: &[u32]) -> usize {
    let world = pool("2xH100");
    let mut held: VecDeque<u32> = (100..114).collect();
    held.iter().for_each(|uid| _ = world.acquire(*uid, bound("1g")).unwrap());
    held.retain(|uid| !staying.contains(uid));
    let mut whole = world.queue(7, waiting("7g"));
    let mut served = 0;
    for uid in 200..300 {
        world.exit(held.pop_front().unwrap());
        world.turn();
        if is_served(&mut whole) {
            return served;
        }
        if world.acquire(uid, bound("1g")).is_ok() {
            held.push_back(uid);
            served += 1;
        }
    }
    panic!("the request for a whole GPU starves");
}

#[test]
fn a_whole_gpu_is_served_while_small_requests_keep_arriving() {
    for staying in 100..114 {
        assert!(newcomers_ahead_of_a_whole_gpu(&[staying]) <= 8, "with the lease of {staying} staying");
    }
}

/// Each GPU in turn has the fewer leases as a newcomer asks, and no newcomer's lease ends.
#[test]
fn the_first_in_line_never_waits_for_a_newcomer() {
    for bind in [true, false] {
        let world = pool("2xH100");
        let small = |uid| world.acquire(uid, LeaseRequest { bind, ..request("1g") }).unwrap();
        let (mut on_0, mut on_1): (Vec<_>, Vec<_>) = (100..114).map(small).partition(|lease| lease.gpu == 0);
        let end = |leases: &mut Vec<Lease>, count| {
            leases.drain(..count).for_each(|lease| _ = world.release(lease.uid, lease.id).unwrap());
            world.pass(1);
        };
        let mut whole = world.queue(7, waiting("7g"));
        end(&mut on_0, 2);
        end(&mut on_1, 1);
        assert_eq!(small(200).gpu, 1);
        end(&mut on_1, 3);
        assert_eq!(small(201).gpu, 1, "with bind = {bind}");
        end(&mut on_0, 5);
        assert!(is_served(&mut whole), "with bind = {bind}");
    }
}

#[test]
fn a_later_request_takes_what_the_first_does_not_need() {
    let world = pool("2xH100");
    world.acquire(7, bound("7g")).unwrap();
    world.acquire(8, bound("4g")).unwrap();
    let _whole = world.queue(9, waiting("7g"));
    assert_eq!(world.acquire(10, bound("1g")).unwrap().gpu, 1);
}

#[test]
fn one_user_cannot_fill_the_queue() {
    let world = pool("A30");
    world.acquire(7, bound("4g")).unwrap();
    let order = || world.order(account(8), migd::lease::Wanted::Acquire(waiting("1g")));
    let _waiting: Vec<Receipt> = (0..64).map(|_| order()).collect();
    let fault = world.acquire(8, waiting("1g")).unwrap_err();
    assert_eq!(fault.kind, FaultKind::OverQuota);
    assert_says(fault, &["64"]);
    assert_eq!(*world.queue(9, waiting("1g")).position.borrow(), 65);
}
