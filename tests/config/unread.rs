//! A file that an administrator takes for settings is read or named.

use std::fs;
use std::os::unix::fs::symlink;

use migd::config::{load_settings, read_settings};
use migd::model::Settings;

use crate::folder_of;

const NEVER: &str = "reboot = \"never\"\n";
const LAYOUT: &str = "[[mig-configs.a]]\ndevices = 'all'\nmig-enabled = false\n";

/// Whether each thing that is named looks like settings.
fn named(name: &str, text: &str) -> Vec<bool> {
    let dir = folder_of(&[("config.toml", ""), ("config.d/10-base.toml", ""), (name, text)]);
    let loaded = read_settings(dir.path(), &Settings::default(), None);
    assert_eq!((loaded.settings, loaded.fault), (Settings::default(), None), "{name}");
    let is_about_it = |warning: &str| name.split('/').any(|part| warning.contains(&format!("/{part} is ignored")));
    assert!(loaded.unread.iter().all(|it| is_about_it(&it.warning)), "{:?}", loaded.unread);
    loaded.unread.iter().map(|it| it.is_settings).collect()
}

#[test]
fn settings_under_a_wrong_name_or_in_a_wrong_place_are_named() {
    let names = "config.d/50-site.conf config.d/50-site.TOML config.d/50-site config.d/50-site.toml.txt \
                 config.d/site/50.toml config.d/10-base-old.toml conf.d/50.toml config.toml.d/50.toml migd.toml \
                 migd.conf Config.toml config layouts.d/50-site.toml";
    for name in names.split_whitespace() {
        assert_eq!(named(name, NEVER), [true], "{name}");
    }
    assert_eq!(named("config.yaml", "reboot: never"), [true]);
    assert_eq!(named("config.json", "{\"reboot\": \"never\"}"), [true]);
}

#[test]
fn other_strays_are_named_as_harmless_or_left_in_peace() {
    for (name, text) in
        [("config.d/site.yaml", "mig-configs: {}"), ("layout.d/a.toml", LAYOUT), ("config.d/10-base.toml.1", NEVER)]
    {
        assert_eq!(named(name, text), [false], "{name}");
    }
    for name in
        ["config.d/a.toml.bak", "config.d/a.toml.disabled", "config.d/README", "config.toml.rpmnew", "config.toml.1"]
    {
        assert_eq!(named(name, NEVER), [false; 0], "{name}");
    }
    for (name, text) in [("site.toml", LAYOUT), ("layouts.d/site.toml", LAYOUT), ("drain.sh", "#!/bin/sh\nnode=$1")] {
        assert_eq!(named(name, text), [false; 0], "{name}");
    }
}

#[test]
fn a_link_that_leads_out_of_reach_is_an_error_and_no_empty_folder() {
    for name in ["migd", "migd/config.d", "migd/layouts.d", "migd/config.toml", "migd/config.d/a.toml"] {
        let dir = folder_of(&[]);
        let link = dir.path().join(name);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(dir.path().join("hidden"), &link).unwrap();
        let message = load_settings(&dir.path().join("migd"), Settings::default()).unwrap_err().message;
        assert!(message.contains(&format!("{name} is a link to")) && message.contains("sandbox"), "{message}");
    }
}
