//! Files on disk, and `layouts.d`.

use std::fs;
use std::path::Path;

use migd::config::{load_layouts, read_document};
use migd::model::Want;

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
    let expected = ["20-broken.json:1:1: not valid", "\"b\" replaces", "\"c\" replaces", "30-new:3:50: layout \"c\""];
    assert_eq!(list.warnings.len(), expected.len());
    for (warning, words) in list.warnings.iter().zip(expected) {
        assert!(warning.contains(words), "{warning}");
    }
}

#[test]
fn leftovers_folders_and_pipes_are_skipped() {
    let dir = tempfile::tempdir().unwrap();
    for name in ["a.yaml~", ".a.yaml.swp", "#a.yaml#", "a.yaml.dpkg-old", "a.yaml.rpmnew", "a.yaml.bak", "README"] {
        fs::write(dir.path().join(name), layouts(&[("a", "{}")])).unwrap();
    }
    // The backup that Ansible's copy module makes.
    fs::write(dir.path().join("a.yaml.4711.2026-01-02@03:04:05~"), "{").unwrap();
    fs::create_dir(dir.path().join("old.yaml")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, dir.path().join("pipe.yaml"), rustix::fs::Mode::RWXU).unwrap();
    assert_eq!(load_layouts(dir.path()), Default::default());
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
