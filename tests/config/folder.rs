//! Files on disk, and `layouts.d`.

use std::fs;
use std::path::Path;

use migd::config::{load_layouts, read_document};
use migd::model::Want;

use crate::folder_of;

fn layouts(pairs: &[(&str, &str)]) -> String {
    let line = |(name, devices): &(&str, &str)| {
        format!("  {name}: [{{devices: 0, mig-enabled: on, mig-devices: {devices}}}]\n")
    };
    format!("mig-configs:\n{}", pairs.iter().map(line).collect::<String>())
}

#[test]
fn later_files_replace_and_broken_ones_only_warn() {
    let dir = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(dir.path().join(name), text).unwrap();
    write("30-new", &layouts(&[("b", "keep"), ("c", "oops")]));
    write("20-broken.json", "{");
    write("10-old.yaml", &layouts(&[("a", "{}"), ("b", "{}"), ("c", "{}")]));

    let list = load_layouts(dir.path());
    let found: Vec<_> =
        list.layouts.iter().map(|it| (&*it.layout.name, it.layout.entries[0].want == Want::Keep)).collect();
    assert_eq!(found, [("a", false), ("b", true)]);
    assert!(list.layouts[1].file.as_ref().unwrap().ends_with("/30-new"));
    let expected =
        ["20-broken.json:1:1: not valid", "30-new:3:50: layout \"c\"", "layouts \"b\", \"c\" replace those in"];
    assert_eq!(list.warnings.len(), expected.len());
    for (warning, words) in list.warnings.iter().zip(expected) {
        assert!(warning.contains(words), "{warning}");
    }
}

#[test]
fn leftovers_are_skipped_and_folders_and_pipes_are_named() {
    let dir = tempfile::tempdir().unwrap();
    for name in ["a.yaml~", ".a.yaml.swp", "#a.yaml#", "a.yaml.dpkg-old", "a.yaml.rpmnew", "a.yaml.bak", "README"] {
        fs::write(dir.path().join(name), layouts(&[("a", "{}")])).unwrap();
    }
    // The backup that Ansible's copy module makes.
    fs::write(dir.path().join("a.yaml.4711.2026-01-02@03:04:05~"), "{").unwrap();
    assert_eq!(load_layouts(dir.path()), Default::default());
    fs::create_dir(dir.path().join("old.yaml")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, dir.path().join("pipe.yaml"), rustix::fs::Mode::RWXU).unwrap();
    let warnings = load_layouts(dir.path()).warnings;
    assert!(matches!(&warnings[..], [a, b] if a.contains("old.yaml is ignored") && b.contains("pipe.yaml is ignored")));
    assert_eq!(load_layouts(&dir.path().join("absent")), Default::default());
}

#[test]
fn what_is_not_utf8_text_is_refused_with_its_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (bytes, at) in [(&b"a:\n# caf\xe9\n"[..], ":2:6: "), (b"\xff\xfea\0", ":1:1: "), (b"a\0:\0", ":1:2: ")] {
        fs::write(&file, bytes).unwrap();
        let message = read_document(file.path()).unwrap_err().message;
        assert!(message.contains(&format!("{at}this is not UTF-8 text; save")), "{message}");
    }
}

#[test]
fn an_endless_file_is_refused() {
    assert!(read_document(Path::new("/dev/zero")).unwrap_err().message.contains("larger than the limit of 1 MiB"));
}

#[test]
fn a_backup_never_wins_over_its_edited_original() {
    let (edited, old) = (layouts(&[("a", "keep")]), layouts(&[("a", "{}")]));
    let backups = "site.yaml.20270101,site.yaml.1,site.yaml-2027-01-01,site.yaml_bak,site.yaml.BAK,site.yaml.backup,\
                   site.yaml.before-upgrade,site.yaml2,site.20270101,site.bak2,site.20270101.yaml,site20270101.yaml,\
                   site_old.yaml,site.orig.yaml,site copy.yaml,site - Copy (2).yaml,site (1).yaml,Copy of site.yaml,old-site.yaml";
    for backup in backups.split(',') {
        let list = load_layouts(folder_of(&[("site.yaml", &edited), (backup, &old)]).path());
        assert_eq!(list.layouts[0].layout.entries[0].want, Want::Keep, "{backup}");
        assert!(
            matches!(&list.warnings[..], [it] if it.contains(&format!("/{backup} is ignored as a copy of"))),
            "{backup}"
        );
    }
    for other in ["site2.yaml", "site-a100.yaml", "site-gold.yaml", "10-site.yaml", "site-01.yaml", "other.yaml.1"] {
        let list = load_layouts(folder_of(&[("site.yaml", &edited), (other, &layouts(&[("b", "{}")]))]).path());
        assert_eq!((list.layouts.len(), list.warnings), (2, Vec::new()), "{other}");
    }
}

#[test]
fn many_layouts_that_are_defined_twice_or_broken_make_few_warnings() {
    let names: Vec<String> = (0..600).map(|n| format!("l{n}")).collect();
    let file = |devices| layouts(&names.iter().map(|name| (name.as_str(), devices)).collect::<Vec<_>>());
    let twice = load_layouts(folder_of(&[("a.yaml", &file("{}")), ("b.yaml", &file("keep"))]).path());
    assert!(matches!(&twice.warnings[..], [it] if it.contains("and 584 more replace those in") && it.len() < 400));
    let broken = load_layouts(folder_of(&[("a.yaml", &file("oops"))]).path());
    assert_eq!((broken.broken.len(), broken.warnings.len()), (600, 11));
    assert!(broken.warnings[10].contains("590 more"));
}

#[test]
fn no_name_from_the_folder_can_steer_a_terminal() {
    let files = [
        ("a\x1b[2J.yaml", "{"),
        ("b.yaml", &*layouts(&[("x\u{202e}y", "{}")])),
        ("c\n.yaml", &layouts(&[("é 東", "{}")])),
    ];
    let list = load_layouts(folder_of(&files).path());
    assert_eq!((list.warnings.len(), &*list.layouts[0].layout.name), (2, "é 東"));
    let shown = [list.warnings.concat(), list.layouts[0].file.clone().unwrap()].concat();
    assert!(shown.contains("a\\u{1b}[2J.yaml") && !shown.contains(['\x1b', '\u{202e}', '\n']), "{shown}");
}

#[test]
fn the_limits_of_a_file_hold_for_the_folder_as_a_whole() {
    let file = |name: &str| {
        let aliases = ["*e"; 8000].join(",");
        format!("x-e: &e {{devices: all, mig-enabled: false}}\nmig-configs:\n  {name}: [{aliases}]")
    };
    let list = load_layouts(folder_of(&[("1", &file("a")), ("2", &file("b")), ("3", &layouts(&[("c", "{}")]))]).path());
    assert_eq!(list.layouts.iter().map(|it| &it.layout.name).collect::<Vec<_>>(), ["a", "c"]);
    assert!(list.warnings[0].contains("more than 15000 entries in one file or in all of layouts.d"));

    for (count, bytes, words) in [(1001, 0, "more than 1000 files"), (5, 1 << 20, "more than 4 MiB")] {
        let dir = folder_of(&[]);
        (0..count).for_each(|n| fs::write(dir.path().join(n.to_string()), "#".repeat(bytes)).unwrap());
        assert!(load_layouts(dir.path()).warnings[0].contains(words));
    }
}
