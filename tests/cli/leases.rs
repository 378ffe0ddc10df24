//! `run`, `acquire`, `release` and `leases`.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Daemon, Ran, Simulated, Target, open_to_all, signal, until};

fn pool(spec: &'static str) -> Simulated {
    let host = Simulated::new(spec);
    host.run("apply all-on-demand").exits(0);
    host
}

#[test]
fn run_becomes_its_command_and_the_next_command_ends_the_lease() {
    let host = pool("H100");
    let script = "echo $MIGD_LEASE $CUDA_VISIBLE_DEVICES $NVIDIA_VISIBLE_DEVICES $$; exit 42";
    let child = host.command("run 7g -- sh -c").arg(script).spawn().unwrap();
    let pid = child.id().to_string();
    let ran = Ran::of(child).exits(42);
    let words: Vec<&str> = ran.out.split_whitespace().collect();
    assert!(matches!(words[..], ["1", uuid, same, own] if uuid.starts_with("MIG-") && uuid == same && own == pid));
    host.run("run 7g echo --json --help").exits(0).prints("--json --help");
    host.run("run 1g -- no-such-program").exits(127).complains("no-such-program");
    host.run("run 1g -- ./dgx-configmap.yaml").exits(126);
    for refused in
        ["run 9g -- true", "run large -- true", "run gpu,1g -- true", "run 1g:0 -- true", "run 1g --wait soon -- true"]
    {
        host.run(refused).exits(125);
    }
    Ran::of(host.command("run gpu").env("SHELL", "/usr/bin/env").spawn().unwrap()).exits(0).prints("DEVICES=GPU-");
    let list = host.run("leases --json").json();
    assert_eq!([&list["leases"], &list["waiting"]], [&json!([]); 2]);
    assert_eq!(host.run("status --json").json()["gpus"][0]["devices"], json!({}));
}

#[test]
fn a_named_lease_shows_wherever_the_state_does() {
    let (simulated, direct) = (Simulated::new("H100"), open_to_all("H100"));
    for host in [&simulated as &dyn Target, &direct] {
        host.run("apply all-on-demand").exits(0);
        let lease = host.run("acquire 3g --name infer --for 2h --json").exits(0).json();
        for key in ["id", "name", "user", "profile", "gpu", "address", "start", "uuid", "expires_usec", "state"] {
            assert!(!lease[key].is_null(), "{key} in {lease}");
        }
        assert_eq!(host.run("leases --json").json()["leases"], json!([lease]));
        host.run("leases").exits(0).prints("infer").prints("3g.40gb");
        host.run("status").exits(0).prints("|@3g.40gb").prints("infer");
        host.run("plan all-1g").exits(0).prints("|!3g.40gb").prints("infer");
        host.run("assert all-on-demand").exits(0);
        assert!(!host.run("export").exits(0).prints("on-demand: true").out.contains("3g"));
        host.run("apply all-1g").exits(3).complains("infer").complains("migctl release");
        host.run("forget").exits(3).complains("infer");
        host.run("acquire 7g").exits(3).complains("What fits now");
        host.run("release infer").exits(0);
        host.run("release infer").exits(2).complains("migctl leases");
    }
    direct.run("run 1g -- true").exits(125).complains("migctl acquire");
}

#[test]
fn exec_and_env_give_a_leases_variables() {
    let (simulated, direct) = (Simulated::new("H100"), open_to_all("H100"));
    for host in [&simulated as &dyn Target, &direct] {
        host.run("apply all-on-demand").exits(0);
        host.run("env infer").exits(2).complains("migctl acquire");
        let lease = host.run("acquire 3g --name infer --json").exits(0).json();
        let uuid = lease["uuid"].as_str().unwrap();
        assert_eq!(
            host.run("env 1 --json").exits(0).json(),
            json!({"CUDA_VISIBLE_DEVICES": uuid, "NVIDIA_VISIBLE_DEVICES": uuid, "MIGD_LEASE": "1", "SPT_NOENV": "1"})
        );
        host.run("env infer").exits(0).prints(&format!("export CUDA_VISIBLE_DEVICES={uuid}\n"));
        host.run("exec infer -- printenv CUDA_VISIBLE_DEVICES").exits(0).prints(uuid);
        host.run("exec 1 false").exits(1);
        host.run("exec infer -- no-such-program").exits(127);
        host.run("exec infer -- ./dgx-configmap.yaml").exits(126);
        host.run("exec infer").exits(125);
        host.run("exec other -- true").exits(125).complains("choose from infer");
    }
    direct.ctl("destroy 0");
    direct.run("exec infer -- true").exits(125).complains("is missing");
}

#[test]
fn exec_and_env_give_a_names_variables_while_it_can_be_used() {
    let (simulated, direct) = (Simulated::new("H100"), open_to_all("H100"));
    for host in [&simulated as &dyn Target, &direct] {
        host.run("apply all-enabled").exits(0);
        host.run("add 3g --name chat").exits(0);
        let uuid = host.run("status --json").json()["names"][0]["devices"][0]["uuids"][0].clone();
        let variables = host.run("env chat --json").exits(0).json();
        assert_eq!([&variables["CUDA_VISIBLE_DEVICES"], &variables["MIGD_INSTANCE"]], [&uuid, &json!("chat")]);
        host.run("exec chat -- printenv CUDA_VISIBLE_DEVICES").exits(0).prints(uuid.as_str().unwrap());
        host.run("env asr").exits(2).complains("choose from chat");
        host.run("maintenance begin --reason upgrade").exits(0);
        host.run("exec chat -- true").exits(125).complains("maintenance (upgrade)");
        host.run("maintenance end").exits(0);
        host.run("exec chat -- true").exits(0);
    }
    direct.ctl("destroy 0");
    direct.run("env chat").exits(3).complains("does not exist now");
}

#[test]
fn a_request_that_cannot_work_is_told_what_would() {
    Simulated::new("H100").run("acquire 1g").exits(2).complains("migctl apply all-on-demand");
    let host = pool("H100");
    for name in ["a/b", "..", "_a", "naïve", &"n".repeat(64)] {
        host.run(&format!("acquire 1g --name {name}")).exits(2).complains("at most 63 letters, digits");
    }
    host.run("acquire 1g --name 12").exits(2).complains("try job-12");
    host.run("acquire large").exits(2).complains("such as 20gb");
    host.run("acquire 1c.3g.40gb").exits(2).complains("ask for 3g.40gb");
    host.run("acquire 3g.20gb").exits(2).complains("3g.40gb");
    host.run("acquire 200gb").exits(2).complains("its largest is 7g.80gb");
    host.run(&format!("acquire 1g --name {}", "n".repeat(63))).exits(0);
}

#[test]
fn a_daemon_on_a_socket_watches_the_holder_and_keeps_the_queue_across_its_restart() {
    let mut daemon = Daemon::on(open_to_all("A30"));
    daemon.run("apply all-on-demand").exits(0);
    let count = |daemon: &Daemon, key: &str| daemon.run("leases --json").json()[key].as_array().map(Vec::len);
    let mut holder = daemon.command("run 4g -- cat").stdin(Stdio::piped()).spawn().unwrap();
    until("it holds its lease", || daemon.run("leases").out.contains("cat") && daemon.sim.instances(0).len() == 1);
    let impatient = daemon.command("run 1g --wait 1m -- true").spawn().unwrap();
    until("one waits", || count(&daemon, "waiting") == Some(1));
    let patient = daemon.command("run 2g --wait 1m -- printenv MIGD_LEASE").spawn().unwrap();
    until("two wait", || count(&daemon, "waiting") == Some(2));
    signal(&impatient, Signal::INT);
    assert_eq!(Ran::of(impatient).code, None);
    until("one has left", || count(&daemon, "waiting") == Some(1));

    daemon.kill();
    holder.kill().unwrap();
    holder.wait().unwrap();
    daemon.start();
    Ran::of(patient).exits(0).prints("3").complains("number 2 in the queue");
    until("every instance has gone", || daemon.sim.instances(0).is_empty());
}

#[test]
fn asking_again_neither_extends_a_lease_nor_returns_one_that_is_ending() {
    let daemon = Daemon::on(open_to_all("H100"));
    daemon.run("apply all-on-demand").exits(0);
    daemon.run("acquire 1g --name lasting").exits(0);
    daemon.run("acquire 1g --name lasting --for 1h").exits(0).complains("keeps its time");
    daemon.run("release lasting").exits(0);

    // The process is there before the lease is returned, however slow this machine.
    daemon.sim.ctl("fault create-ci pause after=true");
    let brief = daemon.command("acquire 7g --name brief --for 1s").spawn().unwrap();
    for line in ["wait-paused 30", "busy 0 at=0", "release"] {
        daemon.sim.ctl(line);
    }
    Ran::of(brief).exits(0);
    until("it is overdue", || daemon.run("leases").out.contains("overdue"));
    daemon.run("acquire 7g --name brief").exits(3).complains("its time is up");
}

#[test]
fn damage_to_the_files_or_to_an_instance_is_mended_or_named() {
    let daemon = Daemon::on(open_to_all("H100"));
    daemon.run("apply all-on-demand").exits(0);
    daemon.run("acquire 3g --name infer").exits(0);
    let lasting = daemon.sim.root().join("var/lib/migd/leases.json");
    let whole = std::fs::read(&lasting).unwrap();
    std::fs::write(&lasting, &whole[..60]).unwrap();
    until("it is written again", || daemon.run("status").code == Some(0) && std::fs::read(&lasting).unwrap() == whole);

    let sim = open_to_all("H100");
    sim.run("apply all-on-demand").exits(0);
    sim.run("acquire 3g --name infer").exits(0);
    sim.ctl("destroy 0");
    sim.run("doctor").exits(1).prints("has lost its instance");
    for command in ["status", "leases"] {
        assert_eq!(sim.run(&format!("{command} --json")).json()["leases"][0]["state"], "missing");
    }
    assert!(sim.instances(0).is_empty());
    sim.run("reapply").exits(0);
    assert_eq!(sim.instances(0).len(), 1);
    std::fs::write(sim.root().join("run/migd/ledger.json"), "{").unwrap();
    assert!(sim.run("status --json").json()["warnings"].to_string().contains("ledger.json"));
    sim.run("reapply").exits(0);
    assert_eq!(sim.run("leases --json").json()["leases"][0]["state"], "active");
}

#[test]
fn other_commands_speak_truly_of_pools_and_keep_lease_names_out_of_reports() {
    let host = pool("2xH100");
    host.run("acquire 3g --name secret-project --gpu 0").exits(0);
    host.run("acquire 7g --gpu 0").exits(3).complains("It would fit with `--gpu 1`");
    host.run("acquire 20G").exits(2).complains("write 20gb");
    host.run("add 1g --gpu 1").exits(0);
    host.run("export -o slurm").exits(0).complains("GPU 0 has a pool").complains("GPU 1 has a pool");
    host.run("apply all-7g").exits(3);
    assert!(!host.run("report").exits(0).out.contains("secret-project"));
    host.run("report --full").prints("secret-project");
}

#[test]
fn a_report_names_no_user_or_lease_of_the_settings_or_of_a_whole_gpu() {
    let sim = open_to_all("H100");
    std::fs::write(sim.root().join("etc/migd/config.toml"), "leases.users.someone.names = ['kept-name']").unwrap();
    sim.run("apply all-on-demand").exits(0);
    sim.run("acquire gpu --name secret-project").exits(0);
    let report = sim.run("report").exits(0).prints("<user 1>").out;
    assert!(["someone", "kept-name", "secret-project"].iter().all(|word| !report.contains(word)), "{report}");
}

#[test]
fn a_command_without_a_daemon_leaves_the_leases_to_one_that_runs() {
    let daemon = Daemon::on(open_to_all("H100"));
    daemon.run("apply all-on-demand").exits(0);
    daemon.run("acquire 1g").exits(0);
    daemon.sim.run("acquire 1g").exits(3).complains("--address");
    daemon.sim.run("apply all-on-demand").exits(0);
}

#[test]
fn commands_without_a_daemon_share_one_queue_in_its_order() {
    let host = pool("A30");
    let count = |key: &str| host.run("leases --json").json()[key].as_array().map(Vec::len);
    host.run("acquire 4g --name first").exits(0);
    let mut waiters = Vec::new();
    for name in ["removed", "second", "third"] {
        waiters.push(host.command(&format!("acquire 4g --wait forever --name {name}")).spawn().unwrap());
        until("it waits", || count("waiting") == Some(waiters.len()));
    }
    host.run("leases").prints("WAITING").prints("a place").prints("third").prints("Free").prints("nothing");
    host.run("release removed").exits(0).prints("Removed request");
    Ran::of(waiters.remove(0)).exits(4).complains("removed this request");
    for name in ["first", "second"] {
        host.run(&format!("release {name}")).exits(0);
        Ran::of(waiters.remove(0)).exits(0);
    }
}

#[test]
fn extend_and_usage_say_what_they_did_or_what_would_work() {
    let host = pool("2xH100");
    host.run("usage").exits(0).prints("No lease was held");
    host.run("acquire gpu:2 --name train --for 1h").exits(0).prints("all of GPU 1");
    host.run("extend train 50h").exits(0);
    let list = host.run("leases --mine").exits(0).prints("gpu:2").prints("2d2h").prints("you hold 14 slices");
    assert!(list.out.lines().all(|line| line.len() <= 80), "{}", list.out);
    host.run("extend train 8").exits(2).complains("as in 8h");
    host.run("acquire 2").exits(2).complains("gpu:2 for that many whole GPUs");
    host.run("extend train soon").exits(2).complains("such as 90s");
    host.run("extend other 1h").exits(2).complains("migctl leases");
    host.run("acquire 1g --user no-such-user").exits(2).complains("that `id` knows");
    host.run("acquire 1g --wait always").exits(2).complains("or forever");
    host.run("release train").exits(0);
    host.run("usage --since 2020-01").exits(0).prints("GPU-HOURS").prints("####");
    let user = &host.run("usage --json").json()["users"][0];
    assert!(
        user["gpu_hours"].as_f64() > Some(0.0) && user["leases"] == 1 && user["mean_wait_seconds"] == 0.0,
        "{user}"
    );
    assert_eq!(host.run("usage --since 2020-01-01 --until 2020-02-01 --json").json()["users"], json!([]));
    host.run("usage --since yesterday").exits(2).complains("such as 12h or 30d");
    host.run("usage --until 40d").exits(2).complains("ends before it begins");
}
