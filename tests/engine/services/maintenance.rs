//! `maintenance begin` and `end`.

use migd::gpu::sim::machine::{DriverState, Machine};
use migd::model::{FaultKind, HostState, JobResult};

use super::serving_host;
use crate::world::*;

#[test]
fn one_gpus_services_stay_down_through_a_change_and_a_boot_and_it_gets_no_repair() {
    let world = serving_host();
    world.install(DCGM, true);
    assert_eq!(world.change(&begin_maintenance(&[1])).stopped.len(), 2);
    let others = world.services();
    assert_eq!((others.len(), world.trace.count("stop nvidia-dcgm")), (3, 0));
    world.change(&resize("tts", "2g"));
    world.reboot();
    assert_eq!((world.services(), world.state()), (others, HostState::Ready));
    assert_eq!(world.status().maintenance.unwrap().reason, "upgrade");
    assert_says(world.status().outages().join("\n"), &["model@tts.service", "maintenance (upgrade)"]);
    world.set_hardware(1, "on");
    assert_eq!(world.engine().repair(), Ok(None));

    world.change(&end_maintenance());
    assert!(world.services()[4].starts_with("tts 1:2g") && world.stopped_models().is_empty());
    assert!(world.status().maintenance.is_none() && world.engine().is_serving());
    world.expect(&end_maintenance(), JobResult::Unchanged);

    world.change(&resize("asr", "1g"));
    [begin_maintenance(&[]), end_maintenance(), undo()].iter().for_each(|request| drop(world.change(request)));
    assert!(world.services()[0].starts_with("asr 0:2g"));
}

#[test]
fn a_driver_upgrade_keeps_every_unit_down_until_its_end() {
    let world = serving_host();
    world.host.state().enabled.insert(KUBELET.into());
    [KUBELET, DCGM].into_iter().for_each(|unit| world.install(unit, true));
    let (services, running) = (world.services(), world.running());
    world.machine(|machine| machine.host.driver = DriverState::Mismatch);
    world.change(&begin_maintenance(&[]));
    assert_eq!(world.running(), NOTHING);
    assert_eq!(world.refusal(&end_maintenance()).kind, FaultKind::NoDriver);

    world.machine(|machine| machine.host.driver = DriverState::Loaded);
    world.machine(Machine::reload_driver);
    world.trace.clear();
    world.check();
    world.reboot();
    world.submit(&add(&[1], "1g")).unwrap();
    assert_eq!((world.running(), world.trace.only(&["start", "restart"])), (vec![], vec![]));
    world.change(&end_maintenance());
    assert_eq!((world.services(), world.running()), (services, running));
    assert_eq!(world.trace.count("restart nvidia-cdi-refresh"), 1);
}

#[test]
fn it_gives_no_new_lease_and_takes_no_scheduler_from_under_its_work() {
    let world = World::with("2xH100", "all-on-demand");
    world.change(&begin_maintenance(&[0]));
    assert_eq!(world.acquire(7, request("1g")).unwrap().device.gpu, 1);
    world.change(&end_maintenance());

    let world = World::with("H100", "7g");
    world.scheduler.state().manner = Some(Manner::Pods);
    world.give("pod lab/train", 0, Some(0));
    assert_says(world.refusal(&begin_maintenance(&[])), &["pod lab/train"]);
    assert!(world.status().maintenance.is_none());
}
