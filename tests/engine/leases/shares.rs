//! Fair shares, quotas, each user's limits, overdue work, and the record of use.

use std::time::Duration;

use migd::lease::Receipt;
use migd::lease::queue::Wanted;
use migd::model::{Account, FaultKind, LeaseRequest, LeaseState, Limit, OnOverdue, UserSettings};

use super::pool;
use crate::world::*;

const HOUR: u64 = 3600;

fn with_quota(spec: &str, slices: u32) -> World {
    let world = pool(spec);
    world.configure(|settings| settings.leases.max_slices_per_user = Limit::set(slices));
    world
}

fn sweep(world: &World, uid: u32, profile: &str, jobs: u32) -> Vec<Receipt> {
    let ask =
        |job| world.ask(Account { pid: Some(uid * 1000 + job), ..account(uid) }, Wanted::Acquire(waiting(profile)));
    let receipts = (0..jobs).map(ask).collect();
    world.step();
    receipts
}

fn pids_of(world: &World, uid: u32) -> Vec<u32> {
    world.leases().iter().filter(|lease| lease.uid == uid).filter_map(|lease| lease.pid).collect()
}

#[test]
fn a_share_is_the_larger_of_compute_and_memory() {
    for (profiles, fitting) in
        [(&["4g", "3g", "1g"][..], 2), (&["1g.20gb"; 5], 4), (&["1g"; 8], 7), (&["gpu", "1g"], 1)]
    {
        let world = with_quota("2xH100", 7);
        let answers: Vec<_> = profiles.iter().map(|profile| world.acquire(7, request(profile))).collect();
        assert_eq!(answers.iter().filter(|answer| answer.is_ok()).count(), fitting, "{profiles:?}");
        let fault = answers.last().unwrap().clone().unwrap_err();
        assert_eq!(fault.kind, FaultKind::OverQuota);
        assert_says(fault, &["user7 holds 7", "max-slices-per-user", "--wait"]);
        let quota = world.lease_list(7).quota.unwrap();
        assert_eq!((quota.slices, quota.max_slices), (7, Some(7)));
    }
}

#[test]
fn a_request_that_could_never_fit_the_quota_fails_at_once_and_root_has_none() {
    let world = with_quota("2xH100", 7);
    assert_says(world.acquire(7, waiting("gpu:2")).unwrap_err(), &["takes 14 slices", "quota of 7", "ask for less"]);
    world.acquire(0, request("gpu:2")).unwrap();
}

#[test]
fn a_sweep_under_a_quota_runs_to_its_end_and_keeps_no_place_from_others() {
    let world = with_quota("2xH100", 7);
    let mut jobs = sweep(&world, 7, "20gb", 40);
    assert_eq!(pids_of(&world, 7).len(), 4);
    assert!(world.lease_list(7).waiting.iter().map(|it| it.is_over_quota).eq([true; 36]));
    world.acquire(8, bound("7g")).unwrap();
    while let Some(pid) = pids_of(&world, 7).first() {
        assert!(pids_of(&world, 7).len() <= 4);
        world.exit(*pid);
        world.step();
    }
    assert!(jobs.iter_mut().all(|job| served(job).is_some()));
}

#[test]
fn a_newcomer_is_served_at_the_next_free_place_behind_a_sweep() {
    let world = pool("H100");
    let _jobs = sweep(&world, 7, "1g", 40);
    let mut newcomer = world.queue(8, waiting("1g"));
    assert_eq!(*newcomer.position.borrow(), 1);
    world.exit(7000);
    world.step();
    assert!(served(&mut newcomer).is_some());
}

#[test]
fn a_users_large_request_is_not_starved_of_quota_by_their_own_small_ones() {
    let world = with_quota("2xH100", 7);
    world.acquire_as(7, 1, bound("1g")).unwrap();
    let mut large = world.queue_as(7, 2, waiting("7g"));
    let _jobs = sweep(&world, 7, "1g", 100);
    for _ in 0..10 {
        pids_of(&world, 7).first().into_iter().filter(|pid| **pid != 2).for_each(|pid| world.exit(*pid));
        world.step();
    }
    assert!(served(&mut large).is_some());
}

#[test]
fn a_user_has_limits_and_names_of_their_own() {
    let world = with_quota("2xH100", 1);
    world.configure(|settings| {
        settings.leases.max_time = Limit::set(Duration::from_secs(HOUR));
        let (no_quota, no_time) = (Some(Limit(None)), Some(Limit(None)));
        let names = vec!["infer".parse().unwrap()];
        let own = UserSettings { max_slices_per_user: no_quota, max_time: no_time, on_overdue: None, names };
        settings.leases.users.insert("user7".to_owned(), own);
    });
    assert_says(world.acquire(8, named("1g", "infer")).unwrap_err(), &["keep the name infer for user7"]);
    assert_eq!(world.acquire(7, named("7g", "infer")).unwrap().expires_usec, None);
    assert!(world.acquire(8, request("1g")).unwrap().expires_usec.is_some());
}

#[test]
fn extend_sets_the_end_from_now_within_the_limit_and_revives_an_overdue_lease() {
    let world = pool("H100");
    world.configure(|settings| settings.leases.max_time = Limit::set(Duration::from_secs(2 * HOUR)));
    let id = world.acquire(7, bound("3g")).unwrap().id;
    world.pass(2 * HOUR);
    assert_eq!(world.leases()[0].state, LeaseState::Overdue);
    assert_says(world.extend(7, id, 3 * HOUR).unwrap_err(), &["max-time", "2h or less"]);
    assert_eq!(world.extend(8, id, HOUR).unwrap_err().kind, FaultKind::AccessDenied);
    assert_eq!(world.extend(7, id, HOUR).unwrap().state, LeaseState::Active);
    world.pass(HOUR - 1);
    assert_eq!(world.leases()[0].state, LeaseState::Active);
    world.pass(1);
    assert_eq!(world.leases()[0].state, LeaseState::Overdue);
    world.extend(0, id, 100 * HOUR).unwrap();
}

fn signals(world: &World) -> Vec<String> {
    world.trace.only(&["signal"])
}

#[test]
fn overdue_work_is_stopped_only_where_that_is_set_and_only_for_a_waiter() {
    let world = pool("H100");
    world.acquire(7, lasting(HOUR, bound("4g"))).unwrap();
    let lease = world.acquire(8, lasting(HOUR, bound("3g"))).unwrap();
    let on_device = world.occupy(0, Some(lease.device.start));
    world.host.state().grants.insert(500, migd::model::Grant::of_lease(&lease));
    world.host.state().ignores_term.insert(on_device);
    world.pass(2 * HOUR);
    drop(world.queue(9, waiting("3g")));
    world.configure(|settings| settings.leases.on_overdue = OnOverdue::Stop);
    world.pass(HOUR);
    assert_eq!(world.acquire(9, bound("3g")).unwrap_err().kind, FaultKind::NoRoom);
    assert_eq!(signals(&world), NOTHING);

    world.extend(7, 1, HOUR).unwrap();
    let mut waiter = world.queue(9, waiting("3g"));
    world.pass(299);
    assert_eq!(signals(&world), ["signal TERM 8".to_owned(), format!("signal TERM {on_device}")]);
    world.pass(1);
    assert_eq!(signals(&world)[2..], [format!("signal KILL {on_device}")]);
    world.pass(60);
    assert_eq!(served(&mut waiter), None, "a process that only has the variables holds the lease, and gets no signal");
    world.exit(500);
    world.step();
    assert_eq!((served(&mut waiter).is_some(), signals(&world).len()), (true, 3));
}

#[test]
fn a_lease_that_outlives_its_signals_neither_shields_other_overdue_work_nor_its_own_next_job() {
    let world = pool("H100");
    world.configure(|settings| settings.leases.on_overdue = OnOverdue::Stop);
    let first = world.acquire(7, lasting(HOUR, bound("3g"))).unwrap();
    world.host.state().grants.insert(500, migd::model::Grant::of_lease(&first));
    world.acquire(8, lasting(2 * HOUR, bound("3g"))).unwrap();
    world.pass(HOUR);
    let mut waiter = world.queue(9, waiting("3g"));
    for seconds in [300, 60, HOUR - 361] {
        world.pass(seconds);
    }
    assert_eq!((served(&mut waiter), signals(&world)), (None, vec!["signal TERM 7".to_owned()]));
    world.pass(10);
    world.step();
    assert_eq!((served(&mut waiter).is_some(), &signals(&world)[1..]), (true, &["signal TERM 8".to_owned()][..]));

    let next_job = world.occupy(0, Some(first.device.start));
    let _second = world.queue(10, waiting("3g"));
    world.pass(120);
    assert_eq!(signals(&world)[2..], [format!("signal TERM {next_job}")]);
}

#[test]
fn one_waiter_stops_one_lease_and_none_is_killed_once_the_waiter_has_left() {
    let world = pool("H100");
    world.configure(|settings| settings.leases.on_overdue = OnOverdue::Stop);
    (100..107).for_each(|uid| _ = world.acquire(uid, lasting(HOUR, bound("1g"))).unwrap());
    world.host.state().ignores_term.extend(100..107);
    world.pass(HOUR);
    let waiter = world.queue(9, waiting("1g"));
    world.pass(10);
    drop(waiter);
    world.pass(HOUR);
    assert_eq!((signals(&world).len(), world.leases().len()), (1, 7));
}

#[test]
fn a_forced_release_stops_the_work_at_once_and_kills_it_after_the_grace() {
    let world = pool("H100");
    let force = |uid, id: u64| Wanted::Release { lease: id.to_string(), is_admin: uid == 0, force: true };
    let first = world.acquire_as(7, 70, bound("1g")).unwrap();
    assert_eq!(world.call(account(8), force(8, first.id)).unwrap_err().kind, FaultKind::AccessDenied);
    let mut done = world.ask(account(7), force(7, first.id));
    world.step();
    world.step();
    assert_eq!((heard(&mut done), world.leases()), (Some(Ok(None)), vec![]));

    let stubborn = world.acquire_as(7, 71, bound("1g")).unwrap();
    world.host.state().ignores_term.insert(71);
    let mut slow = world.ask(account(0), force(0, stubborn.id));
    world.step();
    world.pass(10);
    assert_says(heard(&mut slow).unwrap().unwrap_err(), &["has not ended yet", "SIGKILL after 5m"]);
    world.pass(290);
    world.step();
    assert_eq!(signals(&world), ["signal TERM 70", "signal TERM 71", "signal KILL 71"]);
    assert_eq!(world.leases(), []);
}

/// Each user's GPU-hours to three places, leases, and mean wait in seconds.
fn usage(world: &World, since_usec: u64, until_usec: Option<u64>) -> Vec<(String, f64, u64, f64)> {
    let accounting = world.engine().accounting(since_usec, until_usec).unwrap();
    assert_eq!(accounting.warnings, NOTHING);
    let line = |it: migd::model::UserUsage| {
        (it.user, (it.gpu_hours * 1e3).round() / 1e3, it.leases, it.mean_wait_seconds.round())
    };
    accounting.users.into_iter().map(line).collect()
}

#[test]
fn usage_is_share_times_time_and_adds_up_across_days_restarts_and_power_cuts() {
    let world = pool("H100");
    let began = world.acquire(7, named("3g", "infer")).unwrap().since_usec;
    world.acquire(8, bound("4g")).unwrap();
    let mut waiter = world.queue(9, waiting("2g"));
    world.pass(7 * HOUR);
    world.exit(8);
    world.step();
    served(&mut waiter).unwrap();
    world.restart();
    world.pass(35 * HOUR);
    let expected = [("user7", 21.0, 1, 0.0), ("user9", 10.0, 1, 25200.0), ("user8", 4.0, 1, 0.0)];
    let expected = expected.map(|(user, hours, leases, wait)| (user.to_owned(), hours, leases, wait));
    assert_eq!(usage(&world, 0, None), expected);

    world.pass(2);
    world.power_off(Loss::Everything);
    world.host.state().elapsed += Duration::from_secs(100 * HOUR);
    world.boot();
    assert_eq!(usage(&world, 0, None), expected, "the time for which the host was off is nobody's");
    world.pass(2 * HOUR);
    assert_eq!(usage(&world, 0, None)[0].1, 22.0);
    let hour = |count: u64| began + count * HOUR * 1_000_000;
    assert_eq!(usage(&world, hour(8), Some(hour(15))), [("user7".into(), 3.5, 0, 0.0), ("user9".into(), 2.0, 0, 0.0)]);
}

#[test]
fn use_is_kept_for_400_days_and_a_damaged_day_is_named() {
    let world = pool("H100");
    let days = || world.disk.files().into_iter().filter(|file| file.contains("/usage/")).collect::<Vec<_>>();
    world.acquire(7, lasting(HOUR, request("gpu"))).unwrap();
    world.pass(HOUR);
    world.pass(2);
    for (wait, is_kept) in [(100, true), (299, true), (3, false)] {
        world.pass(wait * 24 * HOUR);
        world.acquire(8, LeaseRequest { bind: true, ..request("1g") }).unwrap();
        world.release(8, world.leases()[0].id).unwrap();
        world.pass(2);
        assert_eq!(usage(&world, 0, None).iter().any(|(user, hours, ..)| user == "user7" && *hours == 1.0), is_kept);
    }
    world.disk.put(&days()[0], "{");
    assert_says(world.engine().accounting(0, None).unwrap().warnings.concat(), &[&days()[0], "damaged"]);
}
