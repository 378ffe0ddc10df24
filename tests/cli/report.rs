//! `migctl report`, and the replay of one.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;
use crate::support::Sim;

fn has_uuid(text: &str) -> bool {
    let is_uuid = |word: &[u8]| {
        word.iter()
            .enumerate()
            .all(|(at, it)| if [8, 13, 18, 23].contains(&at) { *it == b'-' } else { it.is_ascii_hexdigit() })
    };
    text.as_bytes().windows(36).any(is_uuid)
}

#[test]
fn a_report_holds_every_part_and_uuids_only_on_request() {
    let sim = Sim::new("RTX-PRO-4500,A30");
    let uuid = sim.show()["gpus"][1]["uuid"].as_str().unwrap().to_owned();
    sim.run(&format!("apply all-1g --gpu {uuid}")).exits(0);
    sim.run("selftest --gpu 0 --yes").exits(0);
    sim.ctl(&format!("busy 1 at=0 pid={}", std::process::id()));
    sim.run("apply all-disabled").exits(3);
    let (changes, command) = (sim.counter("changes"), fs::read_to_string("/proc/self/comm").unwrap());

    let full = sim.run("report --full").exits(0);
    assert!(full.out.contains(&uuid) && full.out.contains(command.trim()));
    let ran = sim.run("report").exits(0);
    assert!(!has_uuid(&ran.out) && !ran.out.contains(command.trim()), "{}", ran.out);
    let report = ran.json();
    assert_eq!(
        (&report["format"], &report["version"], &report["full"]),
        (&json!("migd-report"), &json!(1), &json!(false))
    );
    assert_eq!(report["versions"]["driver"], "580.105.08");
    assert_eq!(report["driver"]["gpus"][1]["mig"]["instances"].as_array().unwrap().len(), 4);
    assert_eq!(report["selftest"]["checks"].as_array().unwrap().len(), 21);
    assert_eq!((&report["status"]["state"], &report["history"][2]["result"]), (&json!("ready"), &json!("refused")));
    assert!(report["findings"][0]["check"].is_string() && report["settings"]["driver-root"].is_string());
    assert_eq!(sim.counter("changes"), changes);
}

#[test]
fn a_report_says_what_is_missing_with_a_lost_gpu_no_driver_or_broken_settings() {
    let sim = Sim::new("2xA30");
    sim.ctl("gpu 0 lost=true");
    let report = sim.run("report").exits(0).complains("no selftest: none has run").json();
    assert_eq!(
        (&report["driver"]["lost"][0]["address"], &report["driver"]["gpus"][0]["index"]),
        (&json!("0000:07:00.0"), &json!(1))
    );

    sim.ctl("set driver=absent");
    fs::write(sim.root().join("etc/migd/config.d/10-typo.toml"), "rebot = 1").unwrap();
    let report = sim.run("report --json").exits(0).json();
    assert_eq!((&report["driver"], &report["settings"]), (&Value::Null, &Value::Null));
    let why = |part: &str| report["missing"][part].as_str().unwrap().to_owned();
    assert!(why("driver").contains("not loaded") && why("settings").contains("rebot"), "{report:#}");
    sim.run("report -o /no/such/folder/r.json").exits(2).complains("cannot write");
}

#[test]
fn a_report_of_an_invented_board_replays_plans_and_applies() {
    let sim = Sim::new(&format!("@{FIXTURES}/formats/v1/report.json"));
    let file = sim.root().join("Site A.json");
    sim.command("report -o").arg(&file).output().map(Ran::from).unwrap().exits(0).prints("Wrote");
    let replay = Simulated::new(format!("@{}", file.display()).leak());
    replay.run("status").exits(0).prints("NVIDIA X900 200GB").prints("1g.20gb+tensor");
    replay.run("profiles").exits(0).prints("5g.100gb");
    replay.run("plan 5g,2g:2").exits(0).prints("create 2 instances, keep 1 instance");
    replay.run("plan 5g:3").exits(2).complains("does not fit");
    replay.run("apply 5g,2g:2").exits(0);
    replay.run("assert 5g,2g:2").exits(0);
    let unusable = replay.run("selftest --gpu 0 --yes").exits(1);
    unusable.prints("1g.20gb at 70: the planner cannot use it");

    fs::write(&file, "{}").unwrap();
    replay.run("status").exits(2).complains("Site A.json: it is not a report");
}

#[test]
fn a_report_that_has_changed_replays_as_a_new_host() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let replay = Simulated::new(format!("@{}", file.path().display()).leak());
    for board in ["H100", "A30"] {
        fs::write(&file, Simulated::new(board).run("report").exits(0).out).unwrap();
        assert_eq!(replay.run("status --json").exits(0).json()["state"], "unmanaged");
        replay.run("apply all-balanced").exits(0);
    }
}

#[test]
fn a_junk_report_of_the_largest_size_is_refused_within_a_memory_limit() {
    let host = Simulated::new("A30");
    let file = host.home.path().join("junk.json");
    let junk = |mib: usize| format!("[{}0]", "[0],".repeat(mib << 18));
    let report = |driver: &str| format!(r#"{{"format": "migd-report", "version": 1, "driver": {driver}}}"#);
    for (text, cause) in [(junk(63), "not a report"), (report(&junk(17)), "larger than"), (report(&junk(1)), "damaged")]
    {
        fs::write(&file, text).unwrap();
        let mut limited = plain("prlimit");
        limited.args([&format!("--data={}", 256 << 20), MIGCTL, "status", &format!("--simulate=@{}", file.display())]);
        Ran::from(limited.env("XDG_STATE_HOME", host.home.path()).output().unwrap()).exits(2).complains(cause);
    }
}
