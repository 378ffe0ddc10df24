//! Damaged state, a full disk, and requests that meet an unfinished job: each leaves a quiet host with a way out.

use std::io::ErrorKind;

use migd::gpu::sim::machine::{Call, Passthrough, Reset, Trap};
use migd::model::{FaultKind, GpuRef, HostState, JobKind, JobResult, RebootPolicy, Remedy, Request};

use crate::world::*;

const INTENT: &str = "/var/lib/migd/intent.json";

#[test]
fn a_disk_that_fills_in_mid_job_leaves_a_quiet_host_until_there_is_room() {
    let world = World::with("H100", "7g");
    let disk = world.disk.clone();
    world.trace.before("gpu", 1, move || disk.break_folder("/var", ErrorKind::StorageFull));
    let job = world.apply("3g");
    world.host.state().running.remove(KUBELET);
    world.trace.clear();
    for _ in 0..3 {
        world.check();
        world.restart();
    }
    assert_eq!((world.actions(), world.trace.count("open")), (vec![], 0));
    let status = world.status();
    assert_eq!((status.state, status.last_job.unwrap().id), (HostState::Degraded, job.id));
    assert_eq!(status.remedy, Some(Remedy::MendDisk { folder: "/var/lib/migd".into() }));
    assert_says(status.problems.concat(), &[INTENT, "free some space"]);
    assert_eq!(world.refusal(&Request::new("7g")).kind, FaultKind::Storage);

    world.disk.mend();
    world.check();
    assert_eq!((world.state(), world.status().warnings), (HostState::Ready, vec![]));
    world.reboot();
    assert!(world.engine().history().unwrap().iter().any(|kept| kept.id == job.id && kept.result == job.result));
}

#[test]
fn with_every_disk_full_a_job_is_still_ended_only_once() {
    let world = World::with("H100", "7g");
    let disk = world.disk.clone();
    world.trace.before("start", 0, move || disk.break_folder("/", ErrorKind::StorageFull));
    world.apply("3g");
    world.trace.clear();
    assert_eq!(world.engine().recover().unwrap_err().kind, FaultKind::Storage);
    assert_eq!((world.actions(), world.trace.count("open")), (vec![], 0));
    world.disk.mend();
    world.check();
    assert_eq!((world.actions(), world.state()), (vec![], HostState::Ready));
}

#[test]
fn state_that_is_damaged_in_mid_job_loses_neither_the_clients_nor_the_id() {
    for skip in [0, 2] {
        let world = World::with("H100", "7g");
        let disk = world.disk.clone();
        world.trace.before("gpu", skip, move || disk.put(INTENT, "{\"version\""));
        world.trace.kill_before("gpu", skip);
        let mut lost = 0;
        assert!(
            world.trace.unless_killed(|| world.engine().apply(&Request::new("3g"), "test", |id| lost = id)).is_none()
        );
        world.restart();
        assert_eq!((world.state(), world.status().remedy), (HostState::Degraded, Some(Remedy::ResetFailed)));
        assert_says(world.status().problems.concat(), &["damaged", KUBELET, SLURMD]);

        world.engine().reset_failed("test").unwrap();
        if skip > 0 {
            assert_eq!((world.running(), world.status().remedy), (vec![], Some(Remedy::Reapply)));
            world.expect(&reapply(), JobResult::Applied);
        }
        assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into()], HostState::Ready));
        world.assert_clients_run();
        assert!(world.engine().history().unwrap().iter().all(|job| job.id != lost));
    }
}

#[test]
fn nothing_is_forgotten_or_reset_while_the_host_reboots_for_a_job() {
    let world = World::new("A100");
    world.pass_through(Passthrough::default());
    world.expect(&Request::new("7g"), JobResult::Rebooting);
    for engine in [world.engine(), world.second_engine().into()] {
        let refusals = [engine.forget(&[], "test"), engine.reset_failed("test"), engine.cancel(None, "test")];
        assert_eq!(refusals.map(|refusal| refusal.unwrap_err().kind), [FaultKind::Busy; 3]);
    }
}

#[test]
fn forget_and_cancel_first_end_an_interrupted_job() {
    let interrupted = || {
        let world = World::with("A100", "7g");
        world.pass_through(Passthrough::default());
        world.trace.kill_before("gpu reset", 0);
        let job = || world.second_engine().apply(&Request::new("all-disabled"), "test", drop);
        assert!(world.trace.unless_killed(job).is_none());
        assert_eq!(world.status().remedy, Some(Remedy::Cancel));
        world
    };
    let world = interrupted();
    world.engine().forget(&[], "test").unwrap();
    world.assert_clients_run();
    assert_eq!((world.reboot(), world.saved(), world.hardware()), (None, None, vec!["on".into()]));

    let world = interrupted();
    world.engine().cancel(None, "test").unwrap();
    assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into()], HostState::Ready));
}

#[test]
fn a_crash_does_not_carry_a_repair_past_its_veto() {
    let world = World::with("H100", "7g");
    world.install("drain.service", false);
    world.configure(|settings| settings.clients.before = vec!["drain.service".into()]);
    world.machine(|machine| machine.destroy(0, 0)).unwrap();
    world.trace.kill_before("restart drain", 0);
    assert!(world.trace.unless_killed(|| world.engine().repair()).is_none());
    world.restart();
    assert_eq!((world.trace.only(&["gpu", "stop kubelet"]), world.state()), (vec![], HostState::Drifted));
}

#[test]
fn skip_reset_binds_the_rollback_and_the_recovery_too() {
    for is_killed in [false, true] {
        let world = World::new("A100");
        let outside = world.clone();
        // The mode changes, and from then on only a reset would change it back.
        let stick = move || outside.pass_through(Passthrough { reset: Reset::Works, ..Passthrough::default() });
        world.trace.before("gpu create", 0, stick);
        world.plant(Trap::new(Call::CreateGi, DRIVER_ERROR));
        if is_killed {
            world.trace.kill_before("gpu create", 0);
        }
        let report = world.trace.unless_killed(|| world.submit(&Request { skip_reset: true, ..Request::new("7g") }));
        let report = report.map_or_else(|| world.restart().unwrap(), Result::unwrap);
        assert_eq!((report.result, world.trace.count("gpu reset")), (JobResult::Degraded, 0));
    }
}

#[test]
fn every_change_of_the_stored_state_records_who_asked() {
    let world = World::with("2xA100", "7g");
    let engine = world.engine();
    world.trace.before("gpu", 0, move || engine.cancel(None, "first").unwrap());
    world.expect(&Request::new("3g"), JobResult::RolledBack);
    world.pass_through(Passthrough::default());
    let parked = Request { reboot: Some(RebootPolicy::Never), ..Request::new("all-disabled") };
    assert!(world.expect(&parked, JobResult::RebootRequired).reboot_helps);
    world.engine().cancel(None, "second").unwrap();
    world.engine().forget(&[GpuRef::Index(1)], "third").unwrap();
    world.engine().reset_failed("fourth").unwrap();

    world.restart();
    let history = world.engine().history().unwrap();
    let entries = history.iter().skip(1).map(|job| (job.kind, job.requested_by.as_str(), job.cancelled_by.as_deref()));
    let expected = [
        (JobKind::Apply, "test", Some("first")),
        (JobKind::Apply, "test", Some("second")),
        (JobKind::Cancel, "second", None),
        (JobKind::Forget, "third", None),
        (JobKind::ResetFailed, "fourth", None),
    ];
    assert_eq!(entries.collect::<Vec<_>>(), expected);
    assert_eq!(world.status().last_job.unwrap().kind, JobKind::Apply, "`last_job` is the last job on the layout");
}
