//! What an administrator wrote in `/etc/migd` is used, or named by the job and by `doctor`.

use std::fs;
use std::path::PathBuf;

use migd::gpu::sim::machine::Passthrough;
use migd::model::{FaultKind, HostState, JobResult, Request, Severity, Viewer};
use tempfile::TempDir;

use crate::world::*;

const SITE: &str = "config.d/50-site.toml";

/// The real files of a world.
struct Etc(TempDir);

impl Etc {
    fn of(world: &World) -> Self {
        let root = TempDir::new().unwrap();
        world.read_files_under(root.path());
        Self(root)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("etc/migd").join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }
}

/// Each finding that is not good, with its remedy.
fn complaints(world: &World) -> String {
    let findings = world.engine().doctor(&world.engine().read(), &Viewer::Root).into_iter();
    let bad = findings.filter(|finding| finding.severity != Severity::Ok);
    bad.map(|finding| format!("{}: {}\n", finding.message, finding.remedy.unwrap())).collect()
}

#[test]
fn unread_settings_are_named_and_keep_migd_from_rebooting() {
    let world = World::with("A100", "7g");
    world.pass_through(Passthrough::default());
    let etc = Etc::of(&world);
    etc.write("config.d/50-site.conf", "reboot = \"never\"");
    assert_says(complaints(&world), &["50-site.conf is ignored", "does not reboot"]);
    let report = world.expect(&Request::new("all-disabled"), JobResult::RebootRequired);
    assert_says(report.warnings.concat(), &["50-site.conf is ignored"]);
    assert_says(report.fault().unwrap(), &["does not reboot because", "50-site.conf"]);
    assert!(!world.host.state().reboot_asked);
    assert_says(world.reboot().unwrap().warnings.concat(), &["50-site.conf is ignored"]);

    fs::remove_file(etc.path("config.d/50-site.conf")).unwrap();
    world.expect(&Request::new("7g"), JobResult::Rebooting);
}

#[test]
fn a_boot_with_broken_settings_applies_the_last_good_layout() {
    let world = World::new("H100");
    let etc = Etc::of(&world);
    etc.write(SITE, "layout = '7g'");
    world.status();
    etc.write(SITE, "layout = '1g'\n[drift]\ninterval = 10m");
    assert_says(world.reboot().unwrap().warnings.concat(), &["last good settings", "50-site.toml:3:"]);
    assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".to_owned()], HostState::Degraded));
}

#[test]
fn no_generated_layout_stands_in_for_one_that_is_out_of_reach() {
    let world = World::new("H100");
    let etc = Etc::of(&world);
    etc.write(SITE, "layout = 'all-balanced'");
    world.status();
    std::os::unix::fs::symlink(etc.path("hidden"), etc.path("layouts.d")).unwrap();
    assert_says(world.refusal(&Request::new("all-balanced")), &["layouts.d is a link to"]);
    world.reboot();
    assert_eq!((world.hardware(), world.state()), (vec!["off".to_owned()], HostState::Degraded));
}

#[test]
fn the_limits_on_leases_outlast_a_missing_quote() {
    let world = World::with("H100", "all-on-demand");
    let etc = Etc::of(&world);
    etc.write(SITE, "leases = {max-slices-per-user = 2, max-time = '1h'}");
    world.status();
    etc.write(SITE, "leases = {max-slices-per-user = 2, max-time = '1h}");
    world.restart();
    assert_eq!(world.acquire(7, request("3g")).unwrap_err().kind, FaultKind::OverQuota);
    assert!(world.acquire(7, request("1g")).unwrap().expires_usec.is_some());
}

#[test]
fn a_unit_name_that_resolves_to_nothing_is_named() {
    let world = World::with("H100", "7g");
    let etc = Etc::of(&world);
    for list in ["stop", "stop-for-mode", "gate-only", "refresh", "before", "after"] {
        etc.write(SITE, &format!("clients.extend-{list} = ['nvidia_dcgm']"));
        let words = [&*format!("`{list}` names \"nvidia_dcgm.service\""), "did you mean \"nvidia-dcgm\"?"];
        assert_says(complaints(&world), &words);
        assert_says(world.submit(&reapply()).unwrap().warnings.concat(), &words);
    }
    etc.write(SITE, "clients.extend-stop = ['nvidia-dcgm', 'trainer@*']");
    assert_eq!((complaints(&world), world.apply("1g").warnings), (String::new(), Vec::new()));
}

#[test]
fn keep_running_takes_a_name_without_a_type_and_refuses_a_slip() {
    let world = World::with("H100", "7g");
    world.install(DCGM, true);
    let keeping = |layout, unit: &str| Request { keep_running: vec![unit.to_owned()], ..Request::new(layout) };
    assert_says(world.refusal(&keeping("1g", "nvidia-dgcm.service")), &["did you mean \"nvidia-dcgm\"?"]);
    let report = world.expect(&keeping("1g", "nvidia-dcgm"), JobResult::Applied);
    assert!(!report.stopped.iter().any(|unit| unit == DCGM) && report.warnings.is_empty(), "{report:?}");
    let report = world.expect(&keeping("2g", "trainer"), JobResult::Applied);
    assert!(matches!(&report.warnings[..], [only] if only.contains("`keep-running` names \"trainer\"")), "{report:?}");
}

#[test]
fn doctor_finds_a_running_client_that_has_dropped_out_and_both_its_remedies_work() {
    let world = World::with("H100", "7g");
    let etc = Etc::of(&world);
    etc.write(SITE, "clients.stop = ['slurmd', 'kubelet']");
    assert_eq!(complaints(&world), "");
    world.install(DCGM, true);
    assert_says(complaints(&world), &["nvidia-dcgm.service runs, but is not in `stop`", "extend-stop"]);
    for (remedy, layout, stops) in [("", "1g", true), ("clients.stop = []", "2g", false)] {
        etc.write(SITE, &format!("clients.extend-stop = ['slurmd', 'kubelet']\n{remedy}"));
        assert_eq!(complaints(&world), "");
        assert_eq!(world.apply(layout).stopped.iter().any(|unit| unit == DCGM), stops);
    }
}

#[test]
fn the_edited_layout_is_applied_and_its_backup_is_named() {
    let world = World::new("H100");
    let etc = Etc::of(&world);
    let site = |profile: &str| document(&format!("{{devices: all, mig-enabled: true, mig-devices: {{{profile}: 1}}}}"));
    etc.write("layouts.d/site.yaml.20270101", &site("1g"));
    etc.write("layouts.d/site.yaml", &site("7g"));
    assert_says(world.apply("site").warnings.concat(), &["site.yaml.20270101 is ignored as a copy"]);
    assert_eq!(world.hardware(), ["7g.80gb@0"]);
    assert_says(complaints(&world), &["site.yaml.20270101 is ignored as a copy"]);
}
