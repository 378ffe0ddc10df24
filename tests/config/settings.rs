//! `config.toml` and `config.d`.

use std::time::Duration;

use migd::config::{load_settings, read_settings};
use migd::model::{Fault, FaultKind, RebootPolicy, Settings};

use crate::folder_of;

fn load(defaults: Settings, files: &[(&str, &str)]) -> Result<Settings, Fault> {
    load_settings(folder_of(files).path(), defaults)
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
        ("drift.interval = '5ms'", "1:18", "less than a second; write s for seconds, m for minutes"),
        ("timeouts.unit = '4ms'", "1:17", "less than a second"),
        ("leases.max-slices-per-user = '7'", "1:30", "write 7, without quotes"),
        ("boot.gate = 'False'", "1:13", "write false, without quotes"),
        ("layout = \"a\\u202Eb\"", "1:10", "only printable characters"),
        ("clients.extend-stop = ['*']", "1:24", "covers migd.service"),
        ("clients.extend-serial = true", "1:9", "unknown key"),
        ("slurm.extend-types = 'a100'", "1:22", "expected a list"),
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

#[test]
fn every_list_has_a_form_that_adds_to_it_and_that_no_later_file_drops() {
    let keys = ["stop", "stop-for-mode", "gate-only", "refresh", "before", "after"];
    let file = |unit: &str| {
        let lists = keys.map(|key| format!("clients.extend-{key} = ['{unit}']\n")).concat();
        format!("{lists}slurm.extend-types = ['{unit}']")
    };
    let files = [
        ("config.d/1.toml", &*file("a")),
        ("config.d/2.toml", &file("b")),
        ("config.d/3.toml", "clients.stop = ['c']"),
    ];
    let mut expected = Settings::default();
    expected.clients.stop = vec!["c.service".to_owned()];
    for (_, list) in expected.clients.lists_mut() {
        list.extend(["a.service", "b.service"].map(String::from));
    }
    expected.slurm.types = ["a", "b"].map(String::from).into();
    assert_eq!(load(Settings::default(), &files), Ok(expected));
}

#[test]
fn a_longer_gate_only_holds_an_engine_or_a_display_manager_only_if_it_names_it() {
    let settings =
        load(Settings::default(), &[("config.toml", "clients.extend-gate-only = ['trainer', 'crio']")]).unwrap();
    let is_held = |unit: &str| settings.clients.holdable().contains(&format!("{unit}.service"));
    assert_eq!(["trainer", "crio", "k3s", "docker", "gdm"].map(is_held), [true, true, true, false, false]);
}

#[test]
fn a_unit_has_dropped_out_only_if_no_list_does_as_much_for_it() {
    let dropped = |first: &str, second: &str| {
        let dir = folder_of(&[("config.d/1.toml", first), ("config.d/2.toml", second)]);
        let dropped = read_settings(dir.path(), &Settings::default(), None).dropped;
        dropped.iter().any(|it| it.unit == "a.service")
    };
    assert!(dropped("clients.stop = ['a']", "clients.stop = ['b']"));
    assert!(dropped("clients.before = ['a']", "clients = {before = ['b'], stop = ['a']}"));
    for kept in ["stop = ['a*']", "stop = ['b'], stop-for-mode = ['a']", "extend-stop = ['b']", "stop = []"] {
        assert!(!dropped("clients.stop = ['a']", &format!("clients = {{{kept}}}")), "{kept}");
    }
}

#[test]
fn settings_past_their_limits_are_refused() {
    let list =
        |count: usize| format!("clients.extend-stop = {:?}", (0..count).map(|n| format!("u{n}")).collect::<Vec<_>>());
    let refusal = |text: &str| {
        load(Settings::default(), &[("config.toml", text), ("config.d/a.toml", text)]).unwrap_err().message
    };
    assert!(refusal(&list(129)).contains("more than 256 names"));
    assert!(refusal(&"#".repeat(65 << 10)).contains("a.toml takes the settings past their limit of 128 KiB"));
}

#[test]
fn the_packaged_file_shows_the_defaults() {
    let is_default = |line: &&str| !line.starts_with("#layout") && !line.starts_with("##");
    let lines = include_str!("../../etc/config.toml").lines().filter(is_default);
    // A comment has one space after its mark, and the rest of a long list has more.
    let uncommented =
        lines.filter_map(|line| line.strip_prefix('#')).filter(|it| !it.starts_with(' ') || it.starts_with("  "));
    let text = uncommented.collect::<Vec<_>>().join("\n");
    assert!(text.contains("gate-only = ["));
    assert_eq!(load(Settings::default(), &[("config.toml", &text)]), Ok(Settings::default()));
}
