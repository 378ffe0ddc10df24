//! `doctor --settings`, and a daemon with a full `/etc/migd`.

use std::fs;

use crate::harness::{Daemon, Simulated, Target};

#[test]
fn a_folder_of_settings_is_checked_before_it_is_installed() {
    let host = Simulated::new("A30-24GB");
    let dir = host.home.path();
    let check = format!("doctor --settings {}", dir.display());
    fs::write(dir.join("config.toml"), "reboot = 'never'").unwrap();
    host.run(&check).exits(0).prints("valid");
    fs::write(dir.join("config.toml"), "rebot = 'never'").unwrap();
    host.run(&check).exits(2).complains("config.toml:1:");
    host.run(&format!("{check}/absent")).exits(2).complains("not a folder");

    fs::write(dir.join("config.toml"), "layout = 'prdo'").unwrap();
    host.run(&check).exits(0).prints("prdo");
    fs::create_dir(dir.join("layouts.d")).unwrap();
    fs::write(dir.join("layouts.d/site.yaml"), "mig-configs: {prod: [{devices: all, mig-enabled: no}]}").unwrap();
    host.run(&check).exits(1).prints("\"prod\"?");
    for layout in ["prod", "all-balanced", "all-1g.6gb", "2g,1g:2"] {
        fs::write(dir.join("config.toml"), format!("layout = '{layout}'")).unwrap();
        host.run(&check).exits(0).prints("valid");
    }

    fs::create_dir(dir.join("config.d")).unwrap();
    fs::write(dir.join("config.d/50-site.conf"), "reboot = 'never'").unwrap();
    host.run(&check).exits(1).prints("50-site.conf");
    host.run(&format!("{check}/config.d")).exits(2).complains("is not a folder like /etc/migd");
}

#[test]
fn a_published_file_that_cannot_be_written_is_a_finding() {
    let daemon = Daemon::new("H100");
    let root = daemon.sim.root();
    let setting = format!("publish.metrics-file = '{}/proc/devices/migd.prom'", root.display());
    fs::write(root.join("etc/migd/config.toml"), setting).unwrap();
    daemon.run("apply all-7g").exits(0);
    daemon.run("doctor").prints("migd.prom");
}

/// Folders that each take one of the limits as far as it goes, as the text of each file.
fn full_folders() -> Vec<(&'static str, Vec<String>)> {
    let files = |count: usize, text: &dyn Fn(usize) -> String| (0..count).map(text).collect::<Vec<_>>();
    let named = |count: usize, entry: &str| {
        let layouts = |file| (0..500).map(|n| format!("  l{file}-{n}: *e\n")).collect::<String>();
        files(count, &|file| format!("x-e: &e [{{{entry}}}]\nmig-configs:\n{}", layouts(file)))
    };
    let list = |count: usize, item: &dyn Fn(usize) -> String| files(count, item).join(",");
    let counts = "devices: 0, mig-enabled: on, mig-devices: {1g: 1, 2g: 1}";
    let with_leftover = |text: String| [named(29, counts), vec![text]].concat();
    vec![
        ("entries", named(40, counts)),
        ("GPUs", named(40, "devices: 0-7, mig-enabled: no")),
        (
            "filters",
            named(
                40,
                &format!("devices: 0, mig-enabled: no, device-filter: [{}]", list(90, &|n| format!("Model {n}"))),
            ),
        ),
        ("mistakes", named(40, "devices: x")),
        ("maps", with_leftover(format!("a: [{}]", list(100_000, &|n| format!("{{{n}}}"))))),
        ("anchors", with_leftover(format!("a: [{}]", list(70_000, &|n| format!("&{n} {n}"))))),
        ("tables", with_leftover(files(245, &|n| format!("k{n}{} = 1\n", ".a".repeat(60))).concat())),
        ("tokens", with_leftover(format!("a = 1{}", "\n=".repeat(131_000)))),
    ]
}

#[test]
fn the_daemon_stays_under_64_mib_whatever_its_layouts_are() {
    let mut peaks = Vec::new();
    for (kind, files) in full_folders() {
        let daemon = Daemon::new("H100");
        let folder = daemon.sim.root().join("etc/migd/layouts.d");
        fs::create_dir(&folder).unwrap();
        files.iter().enumerate().for_each(|(n, text)| fs::write(folder.join(format!("{n:02}.yaml")), text).unwrap());
        daemon.run("apply all-7g").exits(0);
        daemon.run("layouts --json").exits(0);
        let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
        let kib =
            |field| status.split_whitespace().skip_while(|word| *word != field).nth(1).unwrap().parse::<u64>().unwrap();
        // An unoptimised program maps far more code than the shipped one, which is counted as 12 MiB.
        peaks.push((kind, (kib("VmHWM:") - kib("RssFile:")) / 1024 + 12));
    }
    println!("{peaks:?}");
    assert!(peaks.iter().all(|(_, mib)| *mib < 64), "{peaks:?}");
}
