//! A kill, a power cut, a reload, a driver error and a disk error, ahead of every effect of every step of a lease.

use migd::gpu::sim::machine::{Call, Effect, Machine, Trap};
use migd::model::{HostState, LeaseState};

use super::pool;
use crate::world::*;

/// Something that happens to the lease `own` or to a `run` lease. It says whether `own` must exist afterwards, if
/// its user has been told.
type Step = (&'static str, fn(&World), fn(&World) -> Option<bool>);

const STEPS: [Step; 5] = [
    ("acquire", |_| (), |world| world.acquire(7, named("3g", "own")).ok().map(|_| true)),
    ("run", |_| (), |world| world.acquire(7, bound("3g")).ok().map(|_| false)),
    (
        "release",
        |world| _ = world.acquire(7, named("3g", "own")).unwrap(),
        |world| world.release(7, "own").ok().map(|_| false),
    ),
    (
        "exit",
        |world| _ = world.acquire(7, bound("3g")).unwrap(),
        |world| {
            world.exit(7);
            world.step();
            Some(false)
        },
    ),
    (
        "restore",
        |world| {
            world.acquire(7, named("3g", "own")).unwrap();
            world.power_off(Loss::Everything);
        },
        |world| Some(world.restart().is_some()),
    ),
];

/// `plant` sets up a fault at a point, and `mend` is what follows it by itself.
fn at_every_point(count: &str, plant: impl Fn(&World, usize), mend: impl Fn(&World)) {
    for (name, prepare, step) in STEPS {
        let scene = || {
            let world = pool("H100");
            let bystander = world.acquire(8, named("2g", "bystander")).unwrap();
            prepare(&world);
            world.trace.clear();
            (world, bystander)
        };
        let (clean, _) = scene();
        step(&clean);
        assert!(clean.trace.count(count) > 1, "{name} has no such effects");
        for point in 0..clean.trace.count(count) {
            let (world, bystander) = scene();
            plant(&world, point);
            let told = world.trace.unless_killed(|| step(&world)).flatten().or((name == "restore").then_some(true));
            world.clear_faults();
            mend(&world);
            world.exit(7);
            world.step();
            world.pass(60);

            let scene = format!("{name} at {point}: {:?} {:#?}", world.trace.only(&[""]), world.leases());
            let leases = world.leases();
            let mut leased: Vec<_> = leases
                .iter()
                .map(|it| (it.device.start, format!("{}@{}", it.device.profile, it.device.start)))
                .collect();
            leased.sort();
            let leased: Vec<String> = leased.into_iter().map(|(_, instance)| instance).collect();
            assert_eq!(world.hardware(), [leased.join(" ")], "{scene}");
            assert!(leases.iter().all(|it| it.state == LeaseState::Active && it.pid.is_none()), "{scene}");
            assert_eq!((leases[0].id, leases[0].device.start), (bystander.id, bystander.device.start), "{scene}");
            assert!(told.is_none_or(|exists| exists == (leases.len() == 2)), "{scene}");
            let files = ["/run/migd/leases/own.env", "/run/cdi/migd-own.json"];
            assert_eq!(files.map(|file| world.disk.text(file).is_some()), [leases.len() == 2; 2], "{scene}");
            assert!(name == "restore" || world.state() == HostState::Ready, "{scene}");
        }
    }
}

#[test]
fn a_killed_daemon_leaks_no_instance_and_loses_no_lease() {
    at_every_point("", |world, point| world.trace.kill_before("", point), |world| _ = world.restart());
}

#[test]
fn a_power_cut_leaks_no_instance_and_loses_no_lease() {
    for loss in [Loss::Everything, Loss::Data] {
        let cut = |world: &World| {
            world.power_off(loss);
            world.boot();
        };
        at_every_point("", |world, point| world.trace.kill_before("", point), cut);
    }
}

#[test]
fn a_driver_reload_leaks_no_instance_and_loses_no_lease() {
    let reload = |world: &World, point| {
        let outside = world.clone();
        world.trace.before("", point, move || outside.machine(Machine::reload_driver));
    };
    at_every_point("", reload, |world| _ = world.engine().boot().unwrap());
}

#[test]
fn a_driver_that_fails_or_lies_leaks_no_instance_and_loses_no_lease() {
    for (effect, after) in [(DRIVER_ERROR, false), (DRIVER_ERROR, true), (Effect::Crash, true), (Effect::Ignore, false)]
    {
        let trap = |point| Trap { nth: point as u32 + 1, after, ..Trap::new(Call::Change, effect) };
        // A boot job that has failed waits for its remedy.
        let mend = |world: &World| _ = world.state().is_healthy() || world.submit(&reapply()).is_ok();
        at_every_point("gpu", |world, point| world.plant(trap(point)), mend);
    }
}

#[test]
fn a_disk_error_leaks_no_instance_and_loses_no_lease() {
    let fail = |world: &World, point| {
        let disk = world.disk.clone();
        world.trace.before("disk", point, move || disk.fail_next());
    };
    at_every_point("disk", fail, |world| _ = world.restart());
}

#[test]
fn a_kill_or_a_power_cut_during_a_change_of_mode_leaks_nothing() {
    let there_and_back = |world: &World| {
        world.acquire(7, bound("gpu:2")).unwrap();
        world.exit(7);
        world.acquire(8, bound("7g:2")).unwrap();
    };
    let clean = pool("2xH100");
    there_and_back(&clean);
    for (point, loses_power) in (0..clean.trace.count("")).flat_map(|point| [(point, false), (point, true)]) {
        let world = pool("2xH100");
        world.trace.kill_before("", point);
        assert!(world.trace.unless_killed(|| there_and_back(&world)).is_none());
        [7, 8].into_iter().for_each(|pid| world.exit(pid));
        if loses_power {
            world.reboot()
        } else {
            world.restart()
        };
        world.pass(60);
        assert!(world.hardware().iter().all(|gpu| gpu == "on" || gpu == "off"), "{point}: {:?}", world.hardware());
        assert_eq!((world.leases(), world.state()), (vec![], HostState::Ready), "{point}");
        assert!(world.trace.access().openings.is_empty(), "{point}");
        world.acquire(9, request("7g:2")).unwrap();
    }
}

#[test]
fn a_damaged_file_of_leases_is_named_and_has_a_way_out() {
    let world = pool("H100");
    world.acquire(7, named("3g", "infer")).unwrap();
    world.disk.put("/var/lib/migd/leases.json", "{\"version\":1,\"lea");
    world.reboot();
    assert_says(world.status().problems.concat(), &["leases.json", "damaged"]);
    assert_says(world.acquire(7, request("1g")).unwrap_err(), &["leases.json", "reset-failed"]);
    world.engine().reset_failed("test").unwrap();
    world.acquire(7, named("3g", "infer")).unwrap();
    assert_eq!(world.state(), HostState::Ready);
}
