//! What the next boot will do, and what the last one did, is told truly.

use std::io::ErrorKind;

use migd::gpu::sim::machine::{Call, DriverState, Machine, Passthrough, Trap};
use migd::model::{GpuRef, HostState, JobKind, JobResult, Remedy, Request, Severity, Viewer};

use crate::world::*;

fn define(world: &World, profile: &str) {
    world.define(&format!("{{devices: all, mig-enabled: true, mig-devices: {{{profile}: 1}}}}"));
}

/// A host that has yet to boot with `layout = "site"`, which is a 7g.
fn with_setting(spec: &str) -> World {
    let world = World::new(spec);
    define(&world, "7g");
    world.configure(|settings| settings.layout = Some("site".into()));
    world
}

fn reload_driver(world: &World) {
    world.machine(Machine::reload_driver);
    world.engine().boot().unwrap();
}

fn apply_setting(after_reset: bool) -> Option<Remedy> {
    Some(Remedy::ApplySetting { layout: "site".into(), after_reset })
}

#[test]
fn an_edit_of_the_layout_setting_applies_at_the_next_boot_and_never_at_a_reload() {
    let world = with_setting("H100");
    world.reboot();
    assert_eq!((world.status().next_boot_layout, world.status().warnings), (None, vec![]));
    define(&world, "4g");
    reload_driver(&world);
    assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into()], HostState::Ready));
    assert_says(world.status().warnings.concat(), &["the next boot will apply \"site\"", "migctl apply site"]);
    world.reboot();
    assert_eq!((world.hardware(), world.status().warnings), (vec!["4g.40gb@0".into()], vec![]));
}

#[test]
fn after_forget_the_status_says_that_the_next_boot_applies_the_setting() {
    let world = with_setting("H100");
    world.reboot();
    world.engine().forget(&[], "test").unwrap();
    reload_driver(&world);
    assert_eq!((world.state(), world.status().next_boot_layout), (HostState::Unmanaged, Some("site".into())));
    world.reboot();
    assert_eq!(world.state(), HostState::Ready);
}

#[test]
fn a_driver_that_comes_too_late_for_the_boot_still_gets_the_edited_setting() {
    let world = with_setting("H100");
    world.reboot();
    define(&world, "4g");
    world.machine(|machine| machine.host.driver = DriverState::Absent);
    world.reboot();
    world.machine(|machine| machine.host.driver = DriverState::Loaded);
    world.engine().boot().unwrap();
    assert_eq!((world.hardware(), world.state()), (vec!["4g.40gb@0".into()], HostState::Ready));
}

#[test]
fn after_a_failed_boot_next_leads_to_the_layout_of_the_setting() {
    for has_older_choice in [false, true] {
        let world = World::new("H100");
        if has_older_choice {
            world.apply("4g");
        }
        define(&world, "7g");
        world.configure(|settings| settings.layout = Some("site".into()));
        world.plant(Trap::new(Call::CreateGi, DRIVER_ERROR));
        world.reboot();
        assert_eq!((world.state(), world.status().remedy), (HostState::Failed, apply_setting(false)));
        world.apply("site");
        assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into()], HostState::Ready));
    }
}

#[test]
fn next_gives_a_setting_that_has_had_its_reboot_another() {
    let world = with_setting("A100");
    world.pass_through(Passthrough { reboot_helps: false, ..Passthrough::default() });
    (0..2).for_each(|_| _ = world.reboot());
    assert_eq!(world.status().remedy, apply_setting(true));
    world.pass_through(Passthrough::default());
    world.engine().reset_failed("test").unwrap();
    world.expect(&Request::new("site"), JobResult::Rebooting);
    world.reboot();
    assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into()], HostState::Ready));
}

#[test]
fn the_name_in_next_is_one_word_of_a_shell_command() {
    let next = Remedy::ApplySetting { layout: "it's; reboot".into(), after_reset: false };
    assert_eq!(next.to_string(), r"run `migctl apply 'it'\''s; reboot'`");
}

#[test]
fn a_card_without_mig_in_a_managed_cards_place_is_noticed() {
    for (request, state) in [(on(&[0, 1], "1g:7"), HostState::Drifted), (Request::new("1g:7"), HostState::Ready)] {
        let world = World::new("2xH100");
        world.expect(&request, JobResult::Applied);
        world.swap_card(1, "T4");
        let is_clean = || {
            let findings = world.engine().doctor(&world.engine().read(), &Viewer::Root);
            findings.iter().all(|finding| finding.severity == Severity::Ok)
        };
        let gone: Vec<GpuRef> = vec!["0f:00.0".parse().unwrap()];
        assert_eq!((world.state(), world.status().missing_gpus, is_clean()), (state, gone.clone(), false));
        world.engine().forget(&gone, "test").unwrap();
        assert_eq!((world.state(), is_clean()), (HostState::Ready, true));
    }
}

#[test]
fn reapply_needs_no_write_to_etc() {
    for drifted in ["on", "1g.10gb@0 3g.40gb@4", "3g.40gb@0 1g.10gb@6"] {
        let world = World::with("H100", "3g");
        world.disk.break_folder("/etc", ErrorKind::ReadOnlyFilesystem);
        world.set_hardware(0, drifted);
        world.expect(&reapply(), JobResult::Applied);
        assert_eq!(world.state(), HostState::Ready);
    }
}

#[test]
fn the_layout_setting_needs_no_write_to_etc() {
    for (has_older_choice, needs_reboot) in [(false, false), (true, false), (false, true)] {
        let world = World::new("A100");
        if has_older_choice {
            world.apply("4g");
        }
        if needs_reboot {
            world.pass_through(Passthrough::default());
        }
        define(&world, "7g");
        world.configure(|settings| settings.layout = Some("site".into()));
        world.disk.break_folder("/etc", ErrorKind::ReadOnlyFilesystem);
        if needs_reboot {
            assert_eq!(world.reboot().unwrap().result, JobResult::Rebooting);
        }
        for _ in 0..2 {
            assert_eq!(world.reboot().unwrap().result, JobResult::Applied);
            assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into()], HostState::Ready));
        }
        world.set_hardware(0, "on");
        assert_eq!(world.status().remedy, Some(Remedy::Reapply));
        world.expect(&reapply(), JobResult::Applied);

        world.disk.mend();
        world.apply("3g");
        assert_eq!(world.saved().unwrap().layout, "3g");
        world.engine().forget(&[], "test").unwrap();
        assert_eq!(world.saved(), None);
    }
}

#[test]
fn a_job_that_a_power_cut_ends_is_in_the_history_as_interrupted() {
    for (step, words) in [("gpu create", "before it had verified"), ("start", "after it had verified")] {
        let world = World::with("H100", "7g");
        world.trace.kill_before(step, 0);
        assert!(world.trace.unless_killed(|| world.submit(&Request::new("3g"))).is_none());
        world.reboot();
        let history = world.engine().history().unwrap();
        let entries: Vec<_> = history.iter().skip(1).map(|job| (job.id, job.kind, job.result)).collect();
        assert_eq!(entries, [(2, JobKind::Apply, JobResult::Interrupted), (3, JobKind::Boot, JobResult::Applied)]);
        assert_eq!((history[1].layout.as_str(), history[1].requested_by.as_str()), ("3g", "test"));
        assert_says(history[1].error.clone().unwrap(), &[words, "job 3"]);
    }
}

#[test]
fn a_boot_job_is_named_for_what_it_does() {
    let world = World::new("A100");
    world.pass_through(Passthrough::default());
    world.expect(&Request::new("7g"), JobResult::Rebooting);
    // Without a driver the job ends under the name with which it began.
    world.machine(|machine| machine.host.driver = DriverState::Absent);
    assert_eq!(world.reboot().unwrap().layout, "7g");

    let world = World::new("H100");
    world.trace.kill_before("gpu create", 0);
    assert!(world.trace.unless_killed(|| world.submit(&Request::new("3g"))).is_none());
    assert_eq!(world.reboot().unwrap().layout, "3g (job 1 undone)");
}
