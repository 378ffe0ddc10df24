//! A kill, and a power cut, ahead of every effect of a job.

use migd::gpu::sim::machine::{Call, Passthrough, Trap};
use migd::model::{HostState, JobResult, OnFailure, RebootPolicy, Request};

use crate::apply::mixed_job;
use crate::world::*;

/// Kills `job` at each of its effects in turn, on a new world each time, and lets `check` judge what follows.
fn at_every_point<T>(set_up: impl Fn() -> (World, T), job: impl Fn(&World, &T), check: impl Fn(&World, &str)) {
    for point in 0.. {
        let (world, input) = set_up();
        world.trace.clear();
        world.trace.kill_before("", point);
        if world.trace.unless_killed(|| job(&world, &input)).is_some() {
            return assert!(point > 3, "the job did next to nothing");
        }
        let case = format!("killed after {:#?}", world.trace.only(&[""]));
        world.clear_faults();
        check(&world, &case);
    }
}

fn submit(world: &World, request: &Request) {
    world.submit(request).unwrap();
}

/// What may follow a kill.
const AFTERMATHS: [fn(&World); 4] = [
    |world| _ = world.restart(),
    |world| _ = world.reboot(),
    |world| {
        world.power_off(Loss::Data);
        world.boot();
    },
    // What a recovery has settled must itself be on disk.
    |world| {
        world.restart();
        let settled = world.saved();
        world.reboot();
        assert_eq!(world.saved(), settled);
    },
];

fn assert_old_or_new(set_up: impl Fn() -> (World, Request), aftermaths: &[fn(&World)]) {
    let (world, request) = set_up();
    let old = (world.hardware(), world.saved());
    submit(&world, &request);
    let new = (world.hardware(), world.saved());
    for aftermath in aftermaths {
        at_every_point(&set_up, submit, |world, case| {
            aftermath(world);
            let now = (world.hardware(), world.saved());
            assert!(now == old || now == new, "{now:#?} {case}");
            assert!(world.state().is_healthy(), "{:?} {case}", world.status().problems);
            world.assert_clients_run();
            assert_eq!(world.restart(), None, "the job is over: {case}");
        });
    }
}

#[test]
fn a_job() {
    assert_old_or_new(|| mixed_job(false), &AFTERMATHS);
}

#[test]
fn a_rollback() {
    let set_up = || {
        let (world, request) = mixed_job(true);
        world.plant(Trap { nth: 15, ..Trap::new(Call::Change, DRIVER_ERROR) });
        (world, request)
    };
    assert_old_or_new(set_up, &AFTERMATHS[..2]);
}

#[test]
fn the_first_job_of_a_host() {
    assert_old_or_new(|| (World::new("A100"), Request::new("3g")), &AFTERMATHS);
}

#[test]
fn a_recovery() {
    let set_up = || {
        let (world, request) = mixed_job(false);
        world.trace.kill_before("gpu", 12);
        assert!(world.trace.unless_killed(|| submit(&world, &request)).is_none());
        (world, ())
    };
    let old = mixed_job(false).0.hardware();
    at_every_point(
        set_up,
        |world, ()| _ = world.restart(),
        |world, case| {
            world.restart();
            assert_eq!(world.hardware(), old, "{case}");
            assert_eq!(world.engine().history().unwrap().last().unwrap().result, JobResult::RolledBack);
            world.assert_clients_run();
        },
    );
}

#[test]
fn a_job_with_a_drain_is_always_followed_by_its_after_unit() {
    let set_up = || {
        let world = World::with("A30", "4g");
        ["drain.service", "resume.service"].into_iter().for_each(|unit| world.install(unit, false));
        world.configure(|it| {
            (it.clients.before, it.clients.after) = (vec!["drain.service".into()], vec!["resume.service".into()])
        });
        (world, Request::new("2g"))
    };
    for aftermath in &AFTERMATHS[..2] {
        at_every_point(set_up, submit, |world, case| {
            aftermath(world);
            assert!(world.trace.count("restart resume") >= world.trace.count("restart drain"), "{case}");
        });
    }
}

#[test]
fn a_boot_job() {
    for layout in ["all-balanced", "all-disabled"] {
        let set_up = || {
            let world = World::new("H100");
            submit(&world, &Request::new(layout));
            world.configure(|settings| settings.boot.on_failure = OnFailure::HoldClients);
            world.power_off(Loss::Everything);
            (world, ())
        };
        at_every_point(
            set_up,
            |world, ()| _ = world.restart(),
            |world, case| {
                world.boot();
                assert_eq!(world.state(), HostState::Ready, "{case}");
                world.assert_clients_run();
            },
        );
    }
}

#[test]
fn a_repair_that_passes_over_a_busy_gpu() {
    let set_up = || {
        let world = World::with("2xH100", "7g");
        crate::drift::squat(&world, 0);
        world.machine(|machine| machine.destroy(1, 0)).unwrap();
        (world, ())
    };
    at_every_point(
        set_up,
        |world, ()| _ = world.engine().repair(),
        |world, case| {
            world.restart();
            assert_eq!(world.state(), HostState::Drifted, "{case}");
            world.assert_clients_run();
        },
    );
}

#[test]
fn a_job_that_needs_a_reboot_never_gets_two() {
    for (policy, reboot_helps) in
        [(RebootPolicy::IfIdle, true), (RebootPolicy::IfIdle, false), (RebootPolicy::Never, true)]
    {
        let set_up = || {
            let world = World::with("A30", "4g");
            world.pass_through(Passthrough { reboot_helps, ..Passthrough::default() });
            world.configure(|settings| settings.reboot = policy);
            (world, Request::new("all-disabled"))
        };
        at_every_point(set_up, submit, |world, case| {
            world.restart();
            if !world.host.state().reboot_asked {
                world.assert_clients_run();
            }
            world.reboot();
            let expected = if world.saved().unwrap().layout == "4g" { "4g.24gb@0" } else { "off" };
            assert_eq!(world.hardware(), [expected], "{case}");
            world.reboot();
            assert!(world.trace.count("reboot") <= 1, "{case}");
            world.assert_clients_run();
        });
    }
}

#[test]
fn a_power_cut_that_brings_a_pending_mode_about() {
    for policy in [RebootPolicy::IfIdle, RebootPolicy::Never] {
        let set_up = || {
            let world = World::with("A30", "4g");
            world.pass_through(Passthrough::default());
            world.configure(|settings| settings.reboot = policy);
            (world, Request::new("all-disabled"))
        };
        at_every_point(set_up, submit, |world, case| {
            world.trace.clear();
            world.reboot();
            assert_eq!((world.trace.count("reboot"), world.state()), (0, HostState::Ready), "{case}");
            world.assert_clients_run();
        });
    }
}

#[test]
fn a_job_killed_ahead_of_the_boot_job_does_not_stand_in_for_it() {
    let world = World::with("2xH100", "7g");
    world.power_off(Loss::Everything);
    world.trace.kill_before("gpu", 1);
    assert!(world.trace.unless_killed(|| world.second_engine().apply(&on(&[0], "3g"), "direct", drop)).is_none());
    world.boot();
    assert_eq!(world.hardware(), ["7g.80gb@0"; 2]);
}

#[test]
fn a_job_whose_process_died_shows_in_the_status_until_it_is_ended() {
    let world = World::with("H100", "7g");
    world.trace.kill_before("gpu", 0);
    assert!(world.trace.unless_killed(|| world.second_engine().apply(&Request::new("3g"), "test", drop)).is_none());
    assert_says(world.status().problems.concat(), &["job 2 was interrupted"]);
    assert_eq!(world.state(), HostState::Degraded);
    world.engine().recover().unwrap();
    assert_eq!(world.state(), HostState::Ready);
}
