//! Named instances, by each way in. Bound units need systemd, so tests/services has those.
//!
//! The names differ from those of the test hosts, whose processes this machine sees and would take for holders.

use serde_json::{Value, json};

use crate::harness::*;
use crate::support::Sim;

const SERVE: &str = "mig-configs:
  serve:
    - devices: [0]
      mig-enabled: true
      mig-instances: [{profile: 3g, name: guide}, {profile: 2g, name: audio}, {profile: 1g}]
    - {devices: [1], mig-enabled: false, name: large}
";

fn apply(host: &impl Target) -> Value {
    host.feed("apply -f - --json", SERVE).exits(0).json()
}

/// Each name with its profile, as `status` has them.
fn names(host: &impl Target) -> String {
    let status = host.run("status --json").exits(0).json();
    let one = |it: &Value| format!("{} {}", it["name"], it["devices"][0]["profile"]).replace('"', "");
    status["names"].as_array().unwrap().iter().map(one).collect::<Vec<_>>().join(", ")
}

fn fates(reply: &Value) -> String {
    let one = |it: &Value| format!("{} {}", it["name"], it["fate"]).replace('"', "");
    reply["names"].as_array().unwrap().iter().map(one).collect::<Vec<_>>().join(", ")
}

fn small_changes_by_name(host: &impl Target) {
    host.feed("plan -f -", SERVE).exits(0).prints("guide").prints("audio").prints("large");
    assert_eq!(fates(&apply(host)), "audio new, guide new, large new");
    for view in ["status", "top"] {
        host.run(view).exits(0).prints("guide").prints("audio").prints("large");
    }
    let exported = host.run("export").exits(0).prints("name: guide").prints("name: large").out;
    assert_eq!(host.feed("apply -f - --json", &exported).exits(0).json()["result"], "unchanged");
    assert_eq!(names(host), "audio 2g.20gb, guide 3g.40gb, large null");

    assert_eq!(fates(&host.run("resize audio 1g --dry-run --json").exits(0).json()), "audio changed, guide kept");
    assert_eq!(fates(&host.run("resize audio 1g --json").exits(0).json()), "audio changed, guide kept");
    assert_eq!(
        fates(&host.run("add 1g --gpu 0 --name search --json").exits(0).json()),
        "audio kept, guide kept, search new"
    );
    assert_eq!(fates(&host.run("remove guide --json").exits(0).json()), "audio kept, guide gone, search kept");
    assert_eq!(names(host), "audio 1g.10gb, large null, search 1g.10gb");
    host.run("undo").exits(0);

    let before = names(host);
    assert_eq!(before, "audio 1g.10gb, guide 3g.40gb, large null, search 1g.10gb");
    host.run("resize audio 4g").exits(2).complains("room for");
    host.run("resize audoi 1g").exits(2).complains("did you mean audio?");
    host.run("resize large 1g").exits(2).complains("whole GPUs");
    host.run("add 1g --gpu 0 --name audio").exits(2).complains("audio");
    host.run("add 1g --gpu 0 --name 3g").exits(2).complains("profile");
    assert_eq!(host.run("remove nobody --json").exits(2).json()["error"]["kind"], "InvalidArgs");
    host.run("add 1g --gpu 0 --name draw --unit model@draw").exits(2).complains("systemd");
    let bound = SERVE.replace("name: audio", "name: audio, units: [model@audio]");
    host.feed("apply -f -", &bound).exits(2).complains("systemd");
    assert_eq!(names(host), before);
}

#[test]
fn names_work_on_simulated_gpus() {
    small_changes_by_name(&Simulated::new("2xH100-80GB"));
}

#[test]
fn names_work_directly() {
    small_changes_by_name(&Sim::new("2xH100-80GB"));
}

#[test]
fn names_work_through_the_daemon() {
    small_changes_by_name(&Daemon::new("2xH100-80GB"));
}

#[test]
fn the_list_of_layouts_shows_names() {
    let sim = Sim::new("2xH100-80GB");
    std::fs::create_dir_all(sim.root().join("etc/migd/layouts.d")).unwrap();
    std::fs::write(sim.root().join("etc/migd/layouts.d/serve.yaml"), SERVE).unwrap();
    sim.run("layouts").exits(0).prints("guide").prints("large");
}

#[test]
fn the_drop_in_exports_no_names_and_a_restore_keeps_those_whose_instance_stays() {
    let sim = Sim::new("2xH100-80GB");
    let (program, checkpoint) = (sim.root().join("nvidia-mig-parted"), sim.root().join("checkpoint.json"));
    std::os::unix::fs::symlink(MIGCTL, &program).unwrap();
    let parted = |words: &[&str]| {
        let mut command = plain(program.to_str().unwrap());
        command.env("MIGD_ROOT", sim.root()).env("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=no-bus");
        Ran::from(command.args(words).output().unwrap()).exits(0)
    };
    apply(&sim);
    assert!(!parted(&["export"]).prints("3g.40gb").out.contains("name"));
    parted(&["checkpoint", "-f", checkpoint.to_str().unwrap()]);
    sim.run("resize audio 1g").exits(0);
    sim.run(&format!("restore -f {}", checkpoint.display())).exits(0);
    assert_eq!(names(&sim), "guide 3g.40gb, large null");
}

#[test]
fn a_report_hides_names_and_the_reason_for_maintenance() {
    let sim = Sim::new("2xH100-80GB");
    apply(&sim);
    sim.run("remove audio").exits(0);
    sim.run("maintenance begin --reason acme").exits(0);
    let (full, report) = (sim.run("report --full").exits(0), sim.run("report").exits(0));
    for word in ["guide", "audio", "large", "acme"] {
        assert!(full.out.contains(word) && !report.out.contains(word), "{word}: {}", report.out);
    }
    assert_eq!(report.json()["status"]["names"][0]["devices"][0]["profile"], json!("3g.40gb"));

    let file = sim.root().join("report.json");
    std::fs::write(&file, report.out).unwrap();
    Simulated::new(format!("@{}", file.display()).leak()).run("status").exits(0).prints("3g.40gb");
}
