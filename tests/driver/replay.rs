//! The host in a report, simulated.

use std::fs;

use migd::gpu::sim::machine::BOARDS;
use migd::model::{Observation, Want};
use migd::plan::{differences, plan_gpu};
use serde_json::{Value, json};

use super::*;

/// A board that no table knows, with a profile and a placement that the planner cannot use.
const INVENTED: &str = include_str!("../fixtures/formats/v1/report.json");

fn observe(driver: &dyn Driver) -> Observation {
    driver.open().unwrap().observe().unwrap()
}

fn spec(sim: &Sim, report: impl AsRef<[u8]>) -> String {
    let file = sim.root().join("report.json");
    fs::write(&file, report).unwrap();
    format!("@{}", file.display())
}

fn report_of(observation: &Observation) -> String {
    json!({"format": "migd-report", "version": 1, "driver": observation}).to_string()
}

#[test]
fn every_board_replays_as_it_was_read_through_both_faces() {
    let sim = Sim::new(&BOARDS.iter().map(|board| board.key.as_str()).collect::<Vec<_>>().join(","));
    for line in ["caps", "create 1 3g.20gb at=4 compute=[2,1]", "create 3 7g.80gb compute=[3,1]", "create 4 1g.20gb"] {
        sim.ctl(line);
    }
    for line in ["passthrough 0", "gpu 0 pending=true persistence=false", "gpu 2 lost=true"] {
        sim.ctl(line);
    }
    let read = observe(&nvml(&sim));
    let spec = spec(&sim, report_of(&read));
    sim.ctl(&format!("init {spec}"));
    assert_eq!(observe(&nvml(&sim)), read);
    assert_eq!(observe(&SimDriver::in_memory(&spec).unwrap()), read);
}

#[test]
fn an_invented_board_replays_and_plans() {
    let sim = Sim::new("T4");
    let spec = spec(&sim, INVENTED);
    let reported: Observation =
        serde_json::from_value(serde_json::from_str::<Value>(INVENTED).unwrap()["driver"].clone()).unwrap();
    let reported = reported.gpus[0].mig.as_ref().unwrap();
    for driver in [&nvml(&sim) as &dyn Driver, &in_process(&sim, &spec)] {
        sim.ctl(&format!("init {spec}"));
        let before = gpu(driver);
        let replayed = before.mig.as_ref().unwrap();
        assert_eq!((&before.name[..], &replayed.profiles), ("NVIDIA X900 200GB", &reported.profiles));
        assert_eq!(replayed.placed(), reported.placed());

        let want = Want::Devices([("1c.5g.100gb", 2), ("2g.40gb", 2)].map(|(it, n)| (it.parse().unwrap(), n)).into());
        let mut session = driver.open().unwrap();
        for step in plan_gpu(&before, &want, &[]).unwrap().steps {
            session.change(before.address, &step).unwrap();
        }
        assert_eq!(differences(&session.observe_gpu(before.address).unwrap(), &want), [""; 0]);
    }
}

#[test]
fn a_stored_replay_is_kept_until_the_report_describes_another_host() {
    let sim = Sim::new("H100");
    let first = report_of(&observe(&nvml(&sim)));
    let open = |report: &str| SimDriver::persistent(&spec(&sim, report), &sim.root().join("gpus.json")).unwrap();
    change(&open(&first), &ON).unwrap();
    assert!(mig(&open(&format!("\u{feff}{first}\r\n"))).enabled);
    assert!(!mig(&open(&first.replace("HBM3", "HBM4"))).enabled);
}

#[test]
fn a_known_board_replays_from_a_driver_that_lists_no_profiles() {
    let sim = Sim::new("A100");
    sim.ctl("set version=535.183.01");
    let mut read = observe(&nvml(&sim));
    let driver = SimDriver::in_memory(&spec(&sim, report_of(&read))).unwrap();
    change(&driver, &ON).unwrap();
    assert_eq!(mig(&driver).profiles.len(), 7);
    read.gpus[0].device_id = 0x9999_10de;
    assert!(SimDriver::in_memory(&spec(&sim, report_of(&read))).err().unwrap().message.contains("turn MIG on"));
}

#[test]
fn a_damaged_or_foreign_file_is_refused_with_the_cause() {
    let sim = Sim::new("T4");
    let edited = |pointer: &str, value: Value| {
        let mut report: Value = serde_json::from_str(INVENTED).unwrap();
        *report.pointer_mut(pointer).unwrap() = value;
        report.to_string().into_bytes()
    };
    for (file, cause) in [
        (Vec::new(), "it is empty"),
        (INVENTED.as_bytes()[..900].to_vec(), "cut short at line"),
        (b"version: v1\nmig-configs: {}".to_vec(), "not JSON"),
        (b"\x1f\x8b\x08".to_vec(), "compressed"),
        (b"\xff\xfe{\0".to_vec(), "UTF-16"),
        (br#"{"state": "ready", "gpus": []}"#.to_vec(), "not a report"),
        (b"[1]".to_vec(), "not a report"),
        (edited("/version", json!(2)), "upgrade migd"),
        (edited("/version", json!("one")), "no valid"),
        (edited("/driver", Value::Null), "holds no GPUs"),
        (edited("/driver/gpus/0/mig/profiles/0", json!({})), "missing field `name`"),
        (edited("/driver/gpus/0/mig/profiles/0/name", json!("big")), "\"big\" is not a profile"),
        (edited("/driver/gpus/0/mig/instances/0/profile_id", json!(999)), "no listed profile"),
        (edited("/driver/gpus/0/address", json!("left")), "not a PCI address"),
        (edited("/driver/gpus/0/index", json!(7)), "not numbered"),
    ] {
        let spec = spec(&sim, file);
        let message = SimDriver::in_memory(&spec).err().unwrap().message;
        assert!(message.contains("report.json") && message.contains(cause), "{cause}: {message}");
        let said = sim.simctl(&format!("init {spec}")).output().unwrap();
        assert!(!said.status.success() && String::from_utf8_lossy(&said.stderr).contains(cause));
    }
    assert!(SimDriver::in_memory("@/no/such/file").err().unwrap().message.contains("No such file"));
    assert!(SimDriver::in_memory("@/dev/zero").err().unwrap().message.contains("larger than 64 MiB"));
}

#[test]
fn no_number_in_a_report_makes_a_replay_panic() {
    fn numbers(value: &Value, path: &str) -> Vec<String> {
        match value {
            Value::Number(_) => vec![path.to_owned()],
            Value::Array(items) => (0..).zip(items).flat_map(|(at, it)| numbers(it, &format!("{path}/{at}"))).collect(),
            Value::Object(items) => items.iter().flat_map(|(key, it)| numbers(it, &format!("{path}/{key}"))).collect(),
            _ => Vec::new(),
        }
    }
    let (sim, clean) = (Sim::new("T4"), serde_json::from_str::<Value>(INVENTED).unwrap());
    let mut replayed = 0;
    for (pointer, value) in numbers(&clean["driver"], "/driver").iter().flat_map(|it| [(it, 0), (it, u32::MAX)]) {
        let mut report = clean.clone();
        *report.pointer_mut(pointer).unwrap() = value.into();
        let Ok(driver) = SimDriver::in_memory(&spec(&sim, report.to_string())) else { continue };
        let (gpu, mut session) = (gpu(&driver), driver.open().unwrap());
        for step in plan_gpu(&gpu, &Want::Fill("1c.2g".parse().unwrap()), &[]).into_iter().flat_map(|plan| plan.steps) {
            let _ = session.change(gpu.address, &step);
        }
        replayed += 1;
    }
    assert!(replayed > 100, "{replayed}");
}
