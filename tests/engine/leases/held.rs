//! A lease lasts as long as its work, also while none of that is on the GPU.

use migd::model::{FaultKind, Grant, Lease, LeaseState};

use super::pool;
use crate::world::*;

const WORKER: u32 = 500;

fn inherit(world: &World, lease: &Lease, pid: u32) {
    world.host.state().grants.insert(pid, Grant::of_lease(lease));
}

/// Checks that the one lease is overdue and waits for each of these in turn, and that it ends with the last.
#[track_caller]
fn assert_ends_with(world: &World, pids: &[u32]) {
    for pid in pids {
        let outlook = world.step();
        let lease = world.leases().remove(0);
        assert_eq!((lease.state, outlook.processes[0].pid), (LeaseState::Overdue, *pid));
        assert_says(lease.problem.unwrap(), &[&format!("PID {pid}")]);
        assert_eq!(world.acquire(9, request("7g")).unwrap_err().kind, FaultKind::NoRoom);
        world.exit(*pid);
    }
    world.step();
    assert_eq!((world.leases(), world.hardware()), (vec![], vec!["on".into()]));
}

#[test]
fn a_lease_outlasts_its_process_until_the_last_that_has_its_variables_exits() {
    let world = pool("H100");
    let lease = world.acquire(7, bound("3g")).unwrap();
    [WORKER, WORKER + 1].into_iter().for_each(|pid| inherit(&world, &lease, pid));
    world.exit(7);
    assert_ends_with(&world, &[WORKER, WORKER + 1]);
}

#[test]
fn a_lease_outlasts_its_time_while_its_process_runs() {
    let world = pool("H100");
    world.acquire(7, lasting(60, bound("3g"))).unwrap();
    world.pass(60);
    assert_ends_with(&world, &[7]);
}

#[test]
fn a_held_lease_that_is_released_ends_with_its_holder_and_the_caller_is_none() {
    let world = pool("H100");
    let lease = world.acquire(7, named("3g", "infer")).unwrap();
    [7, WORKER].into_iter().for_each(|pid| inherit(&world, &lease, pid));
    let refusal = world.release(7, "infer").unwrap_err();
    assert_eq!(refusal.kind, FaultKind::InUse);
    assert_says(refusal, &["held by PID 500;"]);
    world.exit(7);
    assert_ends_with(&world, &[WORKER]);

    let own = world.acquire(8, bound("3g")).unwrap();
    world.release(8, own.id).unwrap();
}

#[test]
fn a_lease_stays_while_its_holders_cannot_be_found() {
    let world = pool("H100");
    world.acquire(7, bound("3g")).unwrap();
    world.host.state().failing.insert("search".to_owned());
    world.exit(7);
    world.step();
    assert_says(world.leases()[0].problem.as_ref().unwrap(), &["the search hangs"]);
    world.host.state().failing.clear();
    world.pass(2);
    assert_eq!(world.leases(), []);
}
