//! Requests that must change nothing, and say why.

use std::fs;

use crate::harness::{Daemon, MIGCTL, Ran, Simulated, Target, plain};
use crate::support::Sim;

#[test]
fn bad_requests_name_their_cause_and_change_nothing() {
    let host = Daemon::new("2xA100-80GB");
    host.run("apply all-1g.10gb").exits(0);
    host.sim.ctl("busy 1 at=0 pid=4000123");
    let changes = host.sim.counter("changes");

    host.run("apply 2g.10gb:3").exits(2).complains("2g.20gb");
    host.run("apply 4g:2").exits(2).complains("does not fit");
    host.run("apply all-balancd").exits(2).complains("all-balanced");
    host.run("apply all-1g --gpu 0000:ff:00.0").exits(2).complains("0000:ff:00.0");
    let other_board = "mig-configs: {x: [{devices: all, device-filter: H200, mig-enabled: false}]}";
    host.feed("apply -f -", other_board).exits(2).complains("no GPU");
    host.run("apply all-7g").exits(3).complains("PID 4000123").prints("|!1g.10gb");
    assert_eq!(host.run("apply all-7g --json").exits(3).json()["blockers"][0]["pid"], 4000123);
    host.run("apply all-7g --wait-idle 50ms").exits(3).complains("PID 4000123");

    assert_eq!(host.sim.counter("changes"), changes);
    assert_eq!(host.run("status --json").exits(0).json()["layout"], "all-1g.10gb");
}

#[test]
fn a_mistake_in_a_file_carries_its_name_and_line() {
    let host = Simulated::new("A30-24GB");
    let path = host.home.path().join("site.yaml");
    fs::write(&path, "mig-configs:\n  good: [{devices: all, mig-enabled: false}]\n  bad: [{device: all}]\n").unwrap();
    let file = path.display();
    for command in ["apply bad", "plan -c bad", "assert bad", "assert -a"] {
        host.run(&format!("{command} -f {file}")).exits(2).complains("site.yaml:3:");
    }
    for command in ["apply", "plan", "assert"] {
        host.run(&format!("{command} -f dgx-configmap.yaml research")).exits(2).complains("dgx-configmap.yaml:");
    }
    host.run(&format!("assert -a -f {file} good")).exits(0);
    host.run(&format!("assert -a -f {file} god")).exits(2).complains("good");
    host.run(&format!("apply -f {file}")).exits(2).complains("good");
    host.run(&format!("apply {file}")).exits(2).complains("pass it as `-f ");
}

#[test]
fn bad_usage_exits_with_2() {
    let host = Simulated::new("A30-24GB");
    host.run("apply").exits(2).complains("migctl layouts");
    host.run("apply a -c b").exits(2).complains("cannot be used with");
    host.run("apply all-1g --gpu first").exits(2).complains("GPU index");
    host.run("apply all-1g --gpu=").exits(2);
    host.run("wait --timeout 9999999999999999999").exits(2).complains("at most a year");
    host.run("status --address absent.sock").exits(2).complains("one or the other");
    Ran::from(plain(MIGCTL).args(["--root", "x", "layouts", "-f", "-"]).output().unwrap())
        .exits(2)
        .complains("--direct");
    Simulated::new("8xA101").run("status").exits(2).complains("A100-80GB");
}

#[test]
fn without_a_daemon_everything_but_a_syntax_check_exits_with_7() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| {
        let mut command = plain(MIGCTL);
        command.args(line.split(' ')).arg("--address").arg(folder.path().join("absent.sock"));
        Ran::from(command.output().unwrap())
    };
    for line in ["apply all-1g", "plan all-1g", "history", "wait --timeout 0", "cancel", "forget", "doctor"] {
        assert_eq!(run(&format!("{line} --json")).exits(7).json()["error"]["kind"], "NoDaemon", "{line}");
    }
    assert_eq!(run("status --json").exits(7).json()["state"], "unknown");
    run("doctor").prints("migctl --direct doctor");
    run("assert -a -f dgx-configmap.yaml").exits(0).prints("all-disabled, research");
}

#[test]
fn a_missing_driver_exits_with_7() {
    let sim = Sim::new("A30-24GB");
    sim.ctl("set driver=absent");
    let host = Daemon::on(sim);
    host.run("status").exits(7).prints("unavailable").complains("driver");
    host.run("profiles").exits(7).complains("driver");
    assert_eq!(host.run("apply all-1g --json").exits(7).json()["error"]["kind"], "NoDriver");
    // With nothing chosen, the boot gate has nothing to hold against the host.
    host.run("wait").exits(0);
}

#[test]
fn missing_driver_permission_is_named_with_the_fix() {
    let sim = Sim::new("H100-80GB");
    sim.ctl("mode 0 on");
    sim.ctl("set permission=read-only");
    let refusal = sim.run("apply all-1g --json").exits(7).json();
    assert_eq!(refusal["error"]["kind"], "NoPermission");
    assert!(refusal["error"]["message"].as_str().unwrap().contains("root"), "{refusal}");
    assert_eq!((&refusal["driver_changes"], sim.instances(0).len()), (&0.into(), 0));
}

#[test]
fn a_workstation_card_without_mig_is_told_of_its_display_mode_and_vbios() {
    let sim = Sim::new("T4");
    sim.run("doctor").prints("Blackwell GPUs");
    let name = "name=NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition";
    assert!(sim.simctl("gpu 0").arg(name).status().unwrap().success());
    assert!(!sim.run("doctor").prints("display mode").prints("vBIOS").out.contains("Blackwell GPUs"));
    for command in ["apply all-1g", "apply 1g --gpu 0", "add 1g --gpu 0"] {
        sim.run(command).exits(2).complains("display mode");
    }
}

#[test]
fn an_error_has_the_same_keys_through_the_daemon_as_without_it() {
    let (daemon, direct) = (Daemon::new("H100"), Sim::new("H100"));
    let error = |host: &dyn Target, line: &str| host.run(&format!("--json {line}")).exits(2).json()["error"].take();
    let unknown_profile = error(&daemon, "plan 3g.20gb --gpu 0");
    assert!(unknown_profile["gpus"][0] == "0000:07:00.0" && unknown_profile["profile"] == "3g.20gb");
    assert_eq!(error(&daemon, "forget --gpu 5")["remedy"]["action"], "list-gpus");
    for line in ["plan 3g.20gb --gpu 0", "apply all-balancd", "forget --gpu 5", "cancel", "acquire 1g", "release 9"] {
        assert_eq!(error(&daemon, line), error(&direct, line), "{line}");
    }
}
