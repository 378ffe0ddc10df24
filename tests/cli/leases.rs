//! `run`, `acquire`, `release` and `leases`.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Daemon, Ran, Simulated, Target, signal, until};
use crate::support::Sim;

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
    for refused in ["run 9g -- true", "run large -- true", "run 1g", "run 1g --wait soon -- true"] {
        host.run(refused).exits(125);
    }
    assert_eq!(host.run("leases --json").json(), json!({"leases": [], "waiting": []}));
    assert_eq!(host.run("status --json").json()["gpus"][0]["devices"], json!({}));
}

#[test]
fn a_named_lease_shows_wherever_the_state_does() {
    let (simulated, direct) = (Simulated::new("H100"), Sim::new("H100"));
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
    let mut daemon = Daemon::new("A30");
    daemon.run("apply all-on-demand").exits(0);
    let count = |daemon: &Daemon, key: &str| daemon.run("leases --json").json()[key].as_array().map(Vec::len);
    let mut holder = daemon.command("run 4g -- cat").stdin(Stdio::piped()).spawn().unwrap();
    until("it holds its lease", || daemon.run("leases").out.contains("PID") && daemon.sim.instances(0).len() == 1);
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
    Ran::of(patient).exits(0).prints("2").complains("number 2 in the queue");
    until("every instance has gone", || daemon.sim.instances(0).is_empty());
}
