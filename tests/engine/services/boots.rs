//! Services across boots, driver reloads, kills and power cuts.

use migd::gpu::sim::machine::{DriverState, Machine};
use migd::model::{HostState, JobResult};

use super::{LAYOUT, NAMES, serving_host};
use crate::world::*;

#[test]
fn a_late_driver_and_a_reload_start_each_service_on_its_own_instance() {
    let world = serving_host();
    let before = world.services();
    world.power_off(Loss::Everything);
    world.machine(|machine| machine.host.driver = DriverState::Absent);
    world.boot();
    assert_eq!(world.running(), NOTHING);
    world.machine(|machine| machine.host.driver = DriverState::Loaded);
    world.check();
    assert_eq!(world.services(), before);

    world.host.stop(&model("asr")).unwrap();
    world.machine(Machine::reload_driver);
    world.check();
    assert!(world.disk.files().iter().all(|file| !file.contains("instance")), "a stale UUID can become another's");
    world.trace.clear();
    world.engine().boot().unwrap();
    assert_eq!((world.services(), world.stopped_models().len(), world.trace.count("await")), (before, 4, 0));
}

#[test]
fn a_driver_that_only_fails_to_answer_stops_no_service() {
    let world = serving_host();
    world.machine(|machine| machine.host.driver = DriverState::Absent);
    world.check();
    world.host.stop(&model("asr")).unwrap();
    world.host.run(&model("asr"));
    assert_eq!(world.running().len(), 4);
    world.machine(|machine| machine.host.driver = DriverState::Loaded);
    world.check();
    assert_eq!((world.running().len(), world.stopped_models()), (5, vec!["asr".to_owned()]));
}

#[test]
fn a_gpu_that_fails_at_boot_holds_back_only_its_own_services() {
    let world = serving_host();
    world.power_off(Loss::Everything);
    world.machine(|machine| machine.gpus[0].lost = true);
    assert_eq!(world.boot().unwrap().result, JobResult::Failed);
    assert_eq!(world.running(), ["embed", "tts"].map(model));
}

#[test]
fn on_a_first_boot_a_unit_that_started_before_its_binding_is_restarted() {
    let world = World::with_models("2xH100", &NAMES);
    world.define(&[entry_of(0, LAYOUT[0]), entry_of(1, LAYOUT[1])].join(", "));
    world.configure(|settings| settings.layout = Some("site".into()));
    world.power_off(Loss::Everything);
    world.host.run(&model("chat"));
    world.host.state().needs.insert(model("tts"), 7);
    assert_eq!(world.boot().unwrap().result, JobResult::Applied);
    assert_eq!((world.services().len(), world.stopped_models()), (4, vec!["chat".to_owned()]));
}

#[test]
fn the_boot_after_a_reboot_for_the_mode_has_the_jobs_bindings_from_its_start() {
    let world = World::with_models("A100", &["chat"]);
    world.pass_through(Default::default());
    world.expect(&serve(&["3g:chat"]), JobResult::Rebooting);
    world.power_off(Loss::Everything);
    world.host.run(&model("chat"));
    assert_eq!(world.running(), NOTHING);
    world.boot();
    assert_eq!((world.services().len(), world.state()), (1, HostState::Ready));
}

#[test]
fn a_kill_or_a_power_cut_at_any_step_leaves_each_service_on_its_own_instance() {
    let swap = serve(&["2g:chat 3g:asr 1g:rerank", LAYOUT[1]]);
    for (loses_power, fails) in [(false, false), (false, true), (true, false), (true, true)] {
        for point in 0.. {
            let world = serving_host();
            world.host.state().needs.extend(fails.then(|| (model("chat"), 3)));
            let old = world.services();
            world.trace.kill_before("", point);
            if world.trace.unless_killed(|| world.submit(&swap)).is_some() {
                assert!(point > 50);
                break;
            }
            assert!(world.services().iter().all(|service| !service.ends_with("gone")), "at {point}");
            _ = if loses_power { world.reboot() } else { world.restart() };
            let now = world.services();
            let is_new = now.len() == 5 && now[0].starts_with("asr 0:3g") && now[1].starts_with("chat 0:2g");
            assert!(now == old || (is_new && !fails), "at {point}: {now:?}\n{:#?}", world.trace.only(&[""]));
            assert!(world.stopped_models().iter().all(|name| name == "asr" || name == "chat"), "at {point}");
            assert_eq!(world.state(), HostState::Ready, "at {point}");
        }
    }
}
