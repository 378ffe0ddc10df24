//! `migctl selftest`, as a job.

use serde_json::{Value, json};

use crate::harness::*;
use crate::support::Sim;

const RUN: &str = "selftest --gpu 0 --yes --json";

fn held(sim: &Sim) -> Vec<Value> {
    let of_instance = |it: &Value| json!([it["profile"], it["start"], it["compute"].as_array().unwrap().len()]);
    let of_gpu = |gpu: &Value| {
        json!([
            gpu["enabled"],
            gpu["pending"],
            gpu["instances"].as_array().unwrap().iter().map(of_instance).collect::<Vec<_>>()
        ])
    };
    sim.show()["gpus"].as_array().unwrap().iter().map(of_gpu).collect()
}

fn in_use() -> Sim {
    let sim = Sim::new("2xA30");
    sim.run("apply 1c.2g.12gb:2,1g.6gb").exits(0);
    sim
}

#[test]
fn the_self_test_passes_on_the_simulator_and_says_what_it_did() {
    let host = Simulated::new("RTX-PRO-4500,T4");
    let ran =
        host.run("selftest --gpu 0 --yes").exits(0).complains("every placement on GPU 0").complains("never reboot");
    ran.prints("ok    placements: ").prints("create-instance").prints("21 checks passed, 0 failed.");
    assert_eq!(host.run("status --json").exits(0).json()["gpus"][0]["mig"]["enabled"], false);
    host.run("history").prints("selftest");
    host.run("history 1").prints("21 checks passed");
}

#[test]
fn the_self_test_leaves_the_instances_the_saved_choice_and_the_other_gpus_as_they_were() {
    let sim = in_use();
    let saved = || std::fs::read(sim.root().join("etc/migd/selected.toml")).unwrap();
    let (before, choice, calls) = (held(&sim), saved(), sim.log().len());
    let reply = sim.run(RUN).exits(0).json();
    assert_eq!(
        (&reply["result"], &reply["changed"], &reply["kind"]),
        (&json!("unchanged"), &json!(false), &json!("selftest"))
    );
    assert!(reply["checks"].as_array().unwrap().iter().all(|it| it["passed"] == true && it["detail"].is_string()));
    assert!(reply["timings"].as_array().unwrap().iter().any(|it| it["call"] == "read-gpu"));
    assert_eq!((held(&sim), saved()), (before, choice));
    let log = &sim.log()[calls..];
    assert!(log.iter().all(|it| it["gpu"] == 0 && it["call"] != "set-mode"));
    assert_eq!(reply["driver_changes"], log.iter().filter(|it| it["code"] == 0).count());
    let status = sim.run("status --json").exits(0).json();
    assert_eq!((&status["state"], &status["last_job"]["kind"]), (&json!("ready"), &json!("apply")));

    sim.run(&format!("{RUN} --mode")).exits(0);
    assert!(sim.log().iter().skip(calls).any(|it| it["call"] == "set-mode"));
    let history = sim.run("history --json").json();
    assert_eq!([1, 2].map(|at| history["jobs"][at]["checks"].is_array()), [false, true]);
}

#[test]
fn a_failed_check_exits_1_and_names_the_profile_and_the_place() {
    let sim = in_use();
    let before = held(&sim);
    sim.ctl(r#"gpu 0 quirks=["takes-any-start"]"#);
    let ran = sim.run("selftest --gpu 0 -y").exits(1).prints("FAIL  starts: ").prints("2g.12gb at 1");
    ran.complains("migctl report");
    assert_eq!(held(&sim), before);
    sim.run("status").exits(0);
}

#[test]
fn nothing_is_touched_without_consent_or_on_a_gpu_that_cannot_be_tested() {
    let sim = Sim::new("3xA30,T4");
    for line in ["create 0 2g.12gb", "busy 0 at=0 pid=4000001", "gpu 2 pending=true"] {
        sim.ctl(line);
    }
    sim.run("selftest --gpu 1").exits(2).complains("add --yes");
    sim.run("selftest --yes").exits(2).complains("--gpu");
    sim.run("selftest --gpu 0").exits(3).complains("PID 4000001");
    assert_eq!(sim.run(RUN).exits(3).json()["blockers"][0]["pid"], 4000001);
    sim.run("selftest --gpu 2 -y").exits(3).complains("pending");
    sim.run("selftest --gpu 3 -y").exits(2).complains("does not support MIG");
    sim.run("selftest --gpu 4 -y").exits(2).complains("there is no GPU 4");
    assert_eq!(sim.counter("changes"), 0);
    sim.ctl("set permission=read-only");
    sim.run("selftest --gpu 1 -y").exits(7).complains("run as root");
}

#[test]
fn a_gpu_that_cannot_be_restored_exits_6() {
    let sim = in_use();
    sim.ctl("fault create-ci fail times=forever");
    assert_eq!(sim.run(RUN).exits(6).json()["result"], "degraded");
}

#[test]
fn a_lease_that_is_over_is_not_in_its_way() {
    let host = Simulated::new("RTX-PRO-4500");
    host.run("apply all-on-demand").exits(0);
    host.run("run 1g -- true").exits(0);
    host.run("selftest --gpu 0 --yes").exits(0);
}
