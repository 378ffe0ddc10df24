//! `top`, and the narrowed `status`.

use serde_json::{Value, json};

use crate::harness::{Daemon, Ran, Simulated, Target};
use crate::support::Sim;

fn figures(row: &Value) -> Value {
    json!([row["memory_used_mib"], row["sm_percent"], row["tensor_percent"], row["bandwidth_percent"]])
}

fn cells(ran: &Ran, start: &str) -> String {
    let mut rows = ran.out.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "));
    rows.find(|row| row.starts_with(start)).unwrap_or_else(|| panic!("no row {start:?} in:\n{}", ran.out))
}

#[test]
fn each_instance_has_its_own_figures_and_what_the_driver_lacks_is_unknown() {
    let daemon = Daemon::new("H100,A100,H100");
    let sim = &daemon.sim;
    sim.ctl("create 0,1 3g.40gb,3g.40gb");
    sim.ctl(&format!("busy 0,1 at=0 pid={} memory-mib=2048 sm=71 tensor=33 bandwidth=12", std::process::id()));
    let owner = String::from_utf8(std::process::Command::new("id").arg("-un").output().unwrap().stdout).unwrap();
    for host in [&daemon as &dyn Target, sim] {
        let usage = host.run("top --json").exits(0).json();
        let rows: Vec<Value> = usage["instances"].as_array().unwrap().iter().map(figures).collect();
        let idle = json!([0, 0.0, 0.0, 0.0]);
        let on_ampere = [json!([2048, null, null, null]), json!([0, null, null, null])];
        assert_eq!(rows, [&[json!([2048, 71.0, 33.0, 12.0]), idle.clone()][..], &on_ampere, &[idle]].concat());

        let text = host.run("top").exits(0);
        assert!(cells(&text, "0 3g.40gb 0-3 2048").ends_with(&format!("71 33 12 {} -", owner.trim())));
        assert!(cells(&text, "1 3g.40gb 4-7 0").ends_with("? ? ? - -"));
        assert!(cells(&text, "2 whole").ends_with("0 0 0 - -") && !text.out.contains('\x1b'));
        assert_eq!(host.run("top --gpu 2 --json").json()["instances"].as_array().unwrap().len(), 1);
        host.run("top --gpu 7").exits(2).complains("no GPU 7");
        host.run("status --gpu 1").exits(0).prints(&format!("* {}: PID", owner.trim()));
    }
    assert_eq!(sim.show()["sessions"], json!([]));
}

#[test]
fn a_sample_that_fails_or_a_lost_gpu_costs_only_its_own_figures() {
    let sim = Sim::new("3xH100");
    sim.ctl("create all 7g.80gb");
    sim.ctl("fault sample fail gpu=0 times=forever");
    sim.ctl("gpu 2 lost=true");
    let usage = sim.run("top --json").exits(0).json();
    let rows: Vec<Value> = usage["instances"].as_array().unwrap().iter().map(figures).collect();
    assert_eq!(rows, [json!([0, null, null, null]), json!([0, 0.0, 0.0, 0.0])]);
    assert!(usage["warnings"][0].as_str().unwrap().contains("GPU 2"), "{usage}");
    for command in ["top", "profiles", "export -o env"] {
        sim.run(&format!("{command} --gpu 2")).exits(2).complains("cannot be read");
    }
    sim.ctl("set driver=absent");
    sim.run("top").exits(7);
}

#[test]
fn a_measurement_that_hangs_gives_way_to_a_job_that_needs_the_gpu_alone() {
    let daemon = Daemon::new("H100,A100");
    for (host, layout) in [(&daemon as &dyn Target, "all-enabled"), (&daemon.sim, "all-disabled")] {
        daemon.sim.ctl("fault sample hang");
        let top = host.command("top --json").spawn().unwrap();
        daemon.sim.ctl("wait-paused 30");
        daemon.run(&format!("apply {layout} --gpu 1 --skip-reset")).exits(0);
        assert_eq!(Ran::of(top).exits(0).json()["error"], Value::Null);
        daemon.sim.ctl("release");
    }
}

#[test]
fn a_lease_shows_with_its_instance_and_status_narrows_to_a_gpu() {
    let host = Simulated::new("2xH100");
    host.run("apply all-on-demand").exits(0);
    host.run("acquire 3g --name infer --gpu 1").exits(0);
    assert!(cells(&host.run("top").exits(0).prints("Empty     GPU 0"), "1 3g.40gb").ends_with(" infer"));
    let status = host.run("status --gpu 0 --json").exits(0).json();
    assert_eq!((status["gpus"].as_array().unwrap().len(), &status["leases"]), (1, &json!([])));
    host.run("status --gpu 1").exits(0).prints("infer");
    host.run("status --gpu 2").exits(2).complains("no GPU 2");
}

#[test]
fn gpus_are_taken_as_they_are_printed_and_each_has_its_own_layout() {
    let host = Simulated::new("4xH100");
    host.run("apply all-balanced --gpu all").exits(0);
    host.run("apply 7g --gpu 1-2 --gpu 3").exits(0).prints("GPU 1-3");
    for command in ["top", "status"] {
        host.run(command).exits(0).prints("all-balanced on GPU 0\n").prints("7g on GPU 1-3\n");
        host.run(&format!("{command} --gpu 0")).exits(0).prints("Layout    all-balanced\n");
    }
    assert_eq!(host.run("export -o env --gpu 1-3").exits(0).out.lines().count(), 3);
    host.run("status --gpu 2-4").exits(2).complains("no GPU 4");
    for range in ["3-1", "0-4000000000"] {
        host.run(&format!("status --gpu {range}")).exits(2).complains("such as 0-3");
    }
    host.run("selftest --gpu all --yes").exits(2).complains("list the GPUs");
}

#[test]
fn memory_that_the_driver_reserves_is_not_in_use_on_any_driver() {
    for version in ["580.105.08", "470.256.02"] {
        let sim = Sim::new(&format!("2xA100 version={version}"));
        sim.ctl("busy 1 memory-mib=2048");
        let rows = sim.run("top --json").exits(0).json()["instances"].clone();
        assert_eq!((&rows[0]["memory_used_mib"], &rows[1]["memory_used_mib"]), (&json!(0), &json!(2048)), "{version}");
    }
}
