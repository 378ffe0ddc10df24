//! `doctor` is never clean on an unwell host.

use migd::gpu::sim::machine::{Passthrough, Reset};
use migd::model::{Finding, JobResult, RebootPolicy, Request, Severity, Viewer};

use crate::world::*;

fn complaints(world: &World) -> Vec<Finding> {
    let findings = world.engine().doctor(&world.engine().read(), &Viewer::Root);
    findings.into_iter().filter(|finding| finding.severity != Severity::Ok).collect()
}

#[test]
fn a_sound_host_is_clean() {
    let keep = World::new("2xH100");
    keep.expect(&from_file("{devices: all, mig-enabled: true, mig-devices: keep}"), JobResult::Applied);
    for world in [World::new("2xH100"), World::with("2xH100", "all-balanced"), keep] {
        assert_eq!(complaints(&world), []);
    }
}

#[test]
fn each_way_of_being_unwell_is_a_finding_with_a_remedy() {
    use Severity::{Error, Warning};
    type Case = (fn(&World), Severity, &'static str, &'static str);
    let cases: [Case; 11] = [
        (|world| _ = world.apply("all-enabled"), Warning, "MIG on and no instances", "migctl apply"),
        (|world| world.set_hardware(1, "on"), Warning, "GPU 1 (0000:0f:00.0) has MIG on and no", "migctl reapply"),
        (|world| world.set_hardware(1, "3g.40gb@0"), Error, "the host is drifted", "migctl reapply"),
        (|world| world.set_hardware(1, "3g.40gb@0= 3g.40gb@4"), Warning, "no compute instance", "migctl reapply"),
        (|world| world.machine(|machine| machine.gpus[1].pending = false), Warning, "turns MIG off", "migctl reapply"),
        (|world| world.swap_card(1, "A30"), Error, "can no longer be applied", "migctl forget --gpu 0000:0f:00.0"),
        (|world| _ = world.machine(|machine| machine.gpus.pop()), Error, "are gone", "migctl forget --gpu"),
        (|world| world.configure(|it| it.layout = Some("all-5g".into())), Error, "the next boot would fail", "correct"),
        (|world| world.configure(|it| it.clients.before = vec!["drain.service".into()]), Warning, "drain", "install"),
        (
            |world| {
                world.pass_through(Passthrough { reset: Reset::Unsupported, ..Passthrough::default() });
                let request = Request { reboot: Some(RebootPolicy::Never), ..Request::new("all-disabled") };
                world.expect(&request, JobResult::RebootRequired);
            },
            Error,
            "the host is reboot-required",
            "migctl cancel",
        ),
        (
            |world| {
                world.define("{devices: all, mig-enabled: true, mig-devices: {3g.40gb: 1}}");
                world.apply("site");
                world.define("{devices: all, mig-enabled: true, mig-devices: {7g.80gb: 1}}");
            },
            Warning,
            "has been edited",
            "migctl status",
        ),
    ];
    for (harm, severity, message, remedy) in cases {
        let world = World::with("2xA100", "all-3g.40gb");
        harm(&world);
        let found = complaints(&world);
        let finding = found.iter().find(|finding| finding.message.contains(message) && finding.severity == severity);
        assert_says(finding.and_then(|it| it.remedy.clone()).unwrap_or(format!("{message}: {found:#?}")), &[remedy]);
        assert!(finding.is_some(), "{message}: {found:#?}");
    }
}

fn findings(world: &World) -> String {
    let findings = world.engine().doctor(&world.engine().read(), &Viewer::Root);
    format!("{findings:?}")
}

#[test]
fn no_remedy_withdraws_a_job_that_waits_for_its_reboot() {
    let world = World::new("A100");
    world.submit(&Request::new("all-disabled")).unwrap();
    world.pass_through(Default::default());
    world.configure(|settings| settings.reboot = RebootPolicy::Never);
    world.expect(&Request::new("7g"), JobResult::RebootRequired);
    assert!(findings(&world).contains("reboot to finish") && !findings(&world).contains("migctl reapply"));
}

#[test]
fn work_that_would_stop_with_a_client_is_no_configured_client() {
    let world = World::with("H100", "7g");
    [DCGM, "train.service"].into_iter().for_each(|unit| world.install(unit, true));
    world.host.state().requires.insert("train.service".into(), DCGM.into());
    world.occupy(0, Some(0));
    assert_says(findings(&world), &["unit train.service) holds a GPU and is not a configured client"]);
}

#[test]
fn the_status_too_warns_of_a_layout_setting_that_the_next_boot_cannot_apply() {
    let world = World::with("H100", "7g");
    world.configure(|settings| settings.layout = Some("prdo".into()));
    assert_says(world.status().warnings.join("\n"), &["the next boot would fail", "prdo"]);
    assert_eq!(findings(&world).matches("the next boot would fail").count(), 1);
}
