//! `config.toml` and `config.d`.

use std::fs;
use std::time::Duration;

use migd::config::load_settings;
use migd::model::{Fault, FaultKind, RebootPolicy, Settings};

fn load(defaults: Settings, files: &[(&str, &str)]) -> Result<Settings, Fault> {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("config.d")).unwrap();
    files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
    load_settings(dir.path(), defaults)
}

#[test]
fn no_files_give_the_defaults() {
    let defaults = Settings { reboot: RebootPolicy::Never, ..Settings::default() };
    assert_eq!(load_settings("/nonexistent".as_ref(), defaults.clone()), Ok(defaults));
}

#[test]
fn tables_merge_and_lists_replace_in_name_order() {
    let mut expected = Settings { driver_root: "/run/nvidia/driver".into(), ..Settings::default() };
    let settings = load(
        expected.clone(),
        &[
            ("config.d/20.toml", "layout = ''\nclients.stop = ['b', 'b.service', 'snap.x.y', 'c@*.socket']"),
            ("config.d/10.toml", "[clients]\nstop = ['a']\n[drift]\ninterval = '0s'"),
            ("config.d/30.toml.rpmnew", "oops"),
            ("config.toml", "\u{feff}layout = 'x'\r\nreboot = 'never'\r\n[clients]\r\nserial = true\r\n"),
        ],
    );
    expected.reboot = RebootPolicy::Never;
    expected.clients.serial = true;
    expected.clients.stop = ["b.service", "snap.x.y.service", "c@*.socket"].map(String::from).into();
    expected.drift.interval = Duration::ZERO;
    assert_eq!(settings, Ok(expected));
}

#[test]
fn mistakes_are_placed_and_explained() {
    for (text, at, words) in [
        ("driver_root = '/'", "1:1", r#"unknown key "driver_root"; did you mean "driver-root"?"#),
        ("[client]", "1:2", r#"did you mean "clients"?"#),
        ("[clients]\nlayout = 'a'", "2:1", "move it to the top of the file"),
        ("gate = false", "1:1", "move it under [boot]"),
        ("boot = true", "1:8", "expected a table, written as [boot]"),
        ("reboot = 'sometimes'", "1:10", "one of never, if-idle, always"),
        ("reboot = false", "1:10", "one of never, if-idle, always"),
        ("reboot = never", "1:10", "text has straight quotes"),
        ("layout = '1g.10gb.me'", "1:10", "did you mean 1g.10gb+me?"),
        ("[boot]\ngate = 'no'", "2:8", "expected a boolean"),
        ("driver-root = 'run/nvidia'", "1:15", "expected an absolute path"),
        ("publish.metrics-file = '~/m.prom'", "1:24", "expected an absolute path"),
        ("timeouts.unit = '0s'", "1:17", "above zero"),
        ("timeouts.unit = 90", "1:17", "with its unit"),
        ("drift.interval = '500y'", "1:18", "more than a year"),
        ("drift.interval = '5M'", "1:18", "5m"),
        ("clients.stop = 'kubelet'", "1:16", "expected a list"),
        ("clients.stop = ['kubelet.servcie']", "1:17", r#"did you mean "kubelet.service"?"#),
        ("clients.stop = ['*']", "1:17", "covers migd.service"),
        ("clients.stop = ['a@.service']", "1:17", "is a template"),
        ("clients.stop = ['a[.service']", "1:17", "not a valid pattern"),
        ("clients.before = ['drain*']", "1:19", "is a pattern"),
    ] {
        let fault = load(Settings::default(), &[("config.d/a.toml", text)]).expect_err(text);
        assert_eq!(fault.kind, FaultKind::InvalidSettings);
        assert!(fault.message.contains(&format!("config.d/a.toml:{at}: ")) && fault.message.contains(words), "{fault}");
    }
}

#[test]
fn a_unit_name_cannot_escape_into_a_path_or_a_unit_file() {
    for name in ["", "../x", "a/b", "a b", "a\\nExecStart=x", "a%n", "-a", "a\\\\", "é", &"a".repeat(250)] {
        let text = format!("clients.gate-only = [\"{name}\"]");
        let fault = load(Settings::default(), &[("config.toml", &text)]).expect_err(name);
        assert!(fault.message.contains("is not a unit name"), "{fault}");
    }
}
