//! What a request gets, how long that lasts, and what it is told when it gets nothing.

use std::time::Duration;

use migd::model::{FaultKind, GpuRef, HostState, LeaseRequest, LeaseState, Limit};

use super::pool;
use crate::world::*;

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn a_lease_changes_one_instance_and_leaves_no_job_behind() {
    let world = pool("4xH100");
    world.acquire(7, request("1g")).unwrap();
    let jobs = world.engine().history().unwrap().len();
    world.trace.clear();

    let lease = world.acquire(8, bound("20gb")).unwrap();
    assert_eq!(
        (lease.device.profile.to_string(), lease.pid, lease.state),
        ("1g.20gb".into(), Some(8), LeaseState::Active)
    );
    assert!(lease.device.uuid.as_ref().unwrap().starts_with("MIG-"));
    assert!(world.trace.only(&["give"]).contains(&format!("give lease {} to 8", lease.id)));
    assert_eq!((world.actions().len(), world.trace.count("open"), world.trace.count("read")), (2, 1, 2));
    assert_eq!(world.trace.count("disk sync /var"), 0, "a lease that no reboot brings back waits for no disk");
    assert_eq!(world.state(), HostState::Ready);

    assert_eq!(world.step().processes.len(), 1);
    world.exit(8);
    world.step();
    assert_eq!(world.leases().len(), 1);
    assert_eq!(world.hardware().concat().matches('@').count(), 1);
    assert_eq!(world.engine().history().unwrap().len(), jobs);
    assert!(world.machine(|machine| machine.sessions.is_empty()));
}

#[test]
fn a_size_is_the_smallest_plain_profile_that_has_it() {
    for (board, size, profile) in [
        ("H100", "1gb", "1g.10gb"),
        ("H100", "11GB", "1g.20gb"),
        ("H100", "21gb", "3g.40gb"),
        ("H100", "79 GiB", "7g.80gb"),
        ("A30", "7gb", "2g.12gb"),
        ("RTX-PRO-6000", "24gb", "1g.24gb"),
    ] {
        assert_eq!(pool(board).acquire(7, request(size)).unwrap().profiles(), profile, "{size} on {board}");
    }
    assert_eq!(pool("A30,H100").acquire(7, request("40gb")).unwrap().device.gpu, 1);
}

#[test]
fn each_refusal_says_what_would_work() {
    let refused = |world: &World, request, kind, words: &[&str]| {
        let before = world.hardware();
        let fault = world.acquire(7, request).unwrap_err();
        assert_eq!((fault.kind, world.hardware()), (kind, before), "{fault}");
        assert_says(fault, words);
    };
    refused(&World::with("H100", "7g"), request("1g"), FaultKind::NoPool, &["migctl apply all-on-demand"]);

    let world = World::new("2xH100");
    let entry = "{devices: [0], mig-enabled: true, on-demand: true, mig-devices: {3g.40gb: 1}}";
    world.submit(&from_file(entry)).unwrap();
    refused(&world, request("5g"), FaultKind::DoesNotFit, &["5g", "A lease can be", "4g.40gb"]);
    refused(&world, request("100gb"), FaultKind::DoesNotFit, &["100gb", "its largest is 7g.80gb"]);
    refused(&world, request("7g"), FaultKind::DoesNotFit, &["not leased", "1g.10gb"]);
    let second = LeaseRequest { gpus: vec![GpuRef::Index(1)], ..request("1g") };
    refused(&world, second, FaultKind::NoPool, &["--gpu 0"]);
    world.acquire(8, request("2g")).unwrap();
    refused(&world, request("4g"), FaultKind::NoRoom, &["--wait", "What fits now", "2g.20gb"]);
}

#[test]
fn a_name_gives_its_owner_the_same_lease_and_is_refused_to_others() {
    let world = pool("H100");
    let lease = world.acquire(7, named("3g", "infer")).unwrap();
    for again in ["3g", "3g.40gb", "40gb"] {
        assert_eq!(world.acquire(7, named(again, "infer")).unwrap(), lease);
    }
    assert_says(world.acquire(7, named("1g", "infer")).unwrap_err(), &["is 3g.40gb", "release it"]);
    assert_says(world.acquire(8, named("3g", "infer")).unwrap_err(), &["user7", "choose another"]);
    let files = ["/run/migd/leases/infer.env", "/run/cdi/migd-infer.json"];
    for file in files {
        assert_says(world.disk.text(file).unwrap(), &[lease.device.uuid.as_ref().unwrap()]);
    }

    assert_eq!(world.release(8, "infer").unwrap_err().kind, FaultKind::AccessDenied);
    assert_eq!(world.release(7, "other").unwrap_err().kind, FaultKind::NoLease);
    let pid = world.occupy(0, Some(lease.device.start));
    assert_says(world.release(0, lease.id).unwrap_err(), &["in use", &pid.to_string()]);
    world.end_processes();
    world.release(0, lease.id).unwrap();
    assert_eq!((world.hardware(), files.map(|file| world.disk.text(file))), (vec!["on".into()], [None, None]));
}

#[test]
fn a_lease_ends_at_its_time_or_once_it_is_idle_after_that() {
    let world = pool("H100");
    world.configure(|settings| settings.leases.max_time = Limit::set(2 * HOUR));
    let lasting = |duration| LeaseRequest { duration: Some(duration), ..request("1g") };
    assert_says(world.acquire(7, lasting(3 * HOUR)).unwrap_err(), &["max-time", "2h or less"]);
    assert_eq!(world.acquire(0, request("1g")).unwrap().expires_usec, None);
    world.acquire(7, lasting(HOUR)).unwrap();
    let busy = world.acquire(8, request("1g")).unwrap();
    let pid = world.occupy(0, Some(busy.device.start));
    let states = || world.leases().iter().map(|lease| lease.state).collect::<Vec<_>>();

    assert_eq!((world.pass(3599).pause, states().len()), (Some(Duration::from_secs(1)), 3));
    world.pass(1);
    assert_eq!(states().len(), 2);
    let outlook = world.pass(3600);
    assert_eq!(states(), [LeaseState::Active, LeaseState::Overdue]);
    assert_eq!(outlook.processes.iter().map(|process| process.pid).collect::<Vec<_>>(), [pid]);
    world.exit(pid);
    world.step();
    assert_eq!(states().len(), 1);
}

#[test]
fn a_run_lease_outlasts_its_process_while_a_child_is_on_the_instance() {
    let world = pool("H100");
    let lease = world.acquire(7, bound("3g")).unwrap();
    let child = world.occupy(0, Some(lease.device.start));
    world.exit(7);
    world.step();
    assert_says(world.leases()[0].problem.as_ref().unwrap(), &["exited", &child.to_string()]);
    world.exit(child);
    world.step();
    assert_eq!((world.leases(), world.hardware()), (vec![], vec!["on".into()]));
}

#[test]
fn a_host_with_no_pool_pays_nothing() {
    let world = World::with("H100", "7g");
    let outlook = world.step();
    assert_eq!((outlook.pause, world.trace.only(&[""])), (None, vec![]));
    assert!(world.disk.files().iter().all(|file| !file.contains("leases") && !file.contains("ledger")));
}
