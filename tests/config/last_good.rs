//! While the settings have a mistake, the last good ones hold.

use std::fs;
use std::path::Path;

use migd::config::{LastGood, LoadedSettings, read_settings};
use migd::model::{OnFailure, Settings};

use crate::folder_of;

const STORED: &str = include_str!("../fixtures/formats/v1/last-good-settings.json");
const SITE: &str = "config.d/50-site.toml";
const GOOD: [(&str, &str); 3] = [
    ("config.toml", "# ours\r\nlayout = 'prod'\r\n"),
    ("config.d/10-empty.toml", "# nothing yet"),
    (SITE, "boot.on-failure = 'hold-clients'\nclients.extend-stop = ['trainer']"),
];

fn read(dir: &Path) -> LoadedSettings {
    read_settings(dir, &Settings::default(), Some(&dir.join(LastGood::FILE)))
}

#[test]
fn the_stored_form_is_the_fixture_and_is_written_only_after_a_change() {
    let dir = folder_of(&GOOD);
    assert_eq!(read(dir.path()).to_store.unwrap().to_json(), STORED);
    fs::write(dir.path().join(LastGood::FILE), STORED).unwrap();
    assert_eq!((read(dir.path()).to_store, read(dir.path()).unread), (None, Vec::new()));
    assert_eq!(read(folder_of(&GOOD[1..2]).path()).to_store, None);
}

#[test]
fn the_stored_settings_stand_in_for_a_file_that_is_broken_in_any_way() {
    let good = read(folder_of(&GOOD).path()).settings;
    let broken: [&[u8]; 5] =
        [b"[clients\n", b"interval = 10m", b"\xff\xfe[\0", b"clients.extend-stop = [trainer]", b"\0\0"];
    for (name, text) in ["config.toml", SITE].into_iter().flat_map(|name| broken.map(|text| (name, text))) {
        let dir = folder_of(&[&GOOD[..], &[(LastGood::FILE, STORED)]].concat());
        fs::write(dir.path().join(name), text).unwrap();
        let loaded = read(dir.path());
        assert!(loaded.fault.unwrap().message.contains(name));
        assert_eq!((&loaded.settings, loaded.to_store), (&good, None));
    }
}

#[test]
fn a_file_that_never_was_good_keeps_its_sound_keys_but_brings_no_layout() {
    let start = "layout = 'new'\n[clients]\nstop = [\n'trainer',\n]\n[boot]\non-failure = 'hold-clients'\n";
    for end in ["[drift]\ninterval = 10m", "[clients.x]", "[slurm]\ntypes = [\n1,\n]", "gate = 'no'", "[drift"] {
        let loaded = read(folder_of(&[(SITE, &format!("{start}{end}"))]).path());
        let Settings { layout, clients, boot, .. } = loaded.settings;
        assert!(loaded.fault.is_some(), "{end}");
        assert_eq!(
            (layout, &*clients.stop.concat(), boot.on_failure),
            (None, "trainer.service", OnFailure::HoldClients)
        );
    }
}

#[test]
fn a_damaged_store_is_replaced_and_a_later_one_is_named_and_left() {
    let with_stored = |text: &str| read(folder_of(&[&GOOD[..], &[(LastGood::FILE, text)]].concat()).path());
    assert_eq!(with_stored(&STORED[..40]).to_store.unwrap().to_json(), STORED);
    let later = with_stored(r#"{"version": 2, "layers": []}"#);
    assert_eq!((later.to_store, later.fault), (None, None));
    assert!(later.unread[0].warning.contains("a newer migd wrote it"));
}
