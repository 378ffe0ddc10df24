//! `add`, `remove`, `undo` and `reapply`, by each way in.

use crate::harness::*;
use crate::support::Sim;

fn week_of_small_changes(host: &impl Target) {
    let devices = |gpu: usize| host.run("status --json").exits(0).json()["gpus"][gpu]["devices"].to_string();
    host.run("undo").exits(2).complains("none to undo");
    host.run("apply 2g").exits(0);
    host.run("add 1g --gpu 1 --dry-run").exits(0).prints("create 1 instance, keep 1 instance");
    let digest = host.run("add 1g --gpu 1 -n --json").json()["digest"].as_str().unwrap().to_owned();
    assert_eq!(devices(1), r#"{"2g.12gb":1}"#);

    host.run(&format!("add 1g --gpu 1 --expect-plan {digest}")).exits(0).prints("Applied 2g.12gb,1g.6gb (1g added)");
    host.run("status").exits(0).prints("2g on GPU 0").prints("2g.12gb,1g.6gb on GPU 1");
    host.run("add 2g --gpu 1").exits(2).complains("GPU 1 has room for 1 x 1g.6gb").complains("--gpu 0");
    assert_eq!(host.run("reapply --json").exits(0).json()["result"], "unchanged");

    let status = host.run("status --json").json();
    let uuid = status["gpus"][0]["mig"]["instances"][0]["compute"][0]["uuid"].as_str().unwrap();
    assert_eq!(host.run(&format!("remove {uuid} --json")).exits(0).json()["result"], "applied");
    assert_eq!(devices(0), "{}");
    host.run("doctor").prints("MIG on and no instances");
    host.run("export -o env").exits(0).complains("GPU 0 has MIG on and no instances, so it is left out");
    host.run("undo --dry-run").exits(0).prints("create 1 instance");
    host.run("undo").exits(0).prints("undone");
    assert_eq!([devices(0), devices(1)], [r#"{"2g.12gb":1}"#, r#"{"1g.6gb":1,"2g.12gb":1}"#]);

    host.run("remove MIG-1234").exits(2).complains("a whole UUID");
    host.run("add 1g:2").exits(2).complains("is not a MIG profile");
}

#[test]
fn small_changes_work_on_simulated_gpus() {
    week_of_small_changes(&Simulated::new("2xA30-24GB"));
}

#[test]
fn small_changes_work_directly() {
    week_of_small_changes(&Sim::new("2xA30-24GB"));
}

#[test]
fn small_changes_work_through_the_daemon() {
    week_of_small_changes(&Daemon::new("2xA30-24GB"));
}

#[test]
fn pools_stay_and_leases_are_left_alone() {
    let host = Simulated::new("H100-80GB");
    let leases = || host.run("leases --json").exits(0).json()["leases"].clone();
    let assert_pool = |devices: &str| {
        let status = host.run("status --json").exits(0).json();
        let gpu = &status["gpus"][0];
        assert_eq!((gpu["on_demand"].as_bool(), gpu["devices"].to_string().as_str()), (Some(true), devices));
    };
    host.run("apply all-enabled").exits(0);
    host.run("doctor").prints("MIG on and no instances");
    host.run("apply all-on-demand").exits(0);
    assert!(!host.run("doctor").out.contains("no instances"));
    host.run("acquire 3g --name infer").exits(0);
    let held = leases();
    // The change that made the pool touched no GPU, and its undo would still strand the lease.
    host.run("undo").exits(3).complains("migctl release");

    host.run("add 3g").exits(0).prints("3g.40gb and a pool");
    assert_pool(r#"{"3g.40gb":2}"#);
    host.run("add 2g").exits(2).complains("some of it is leased");
    host.run(&format!("remove {}", held[0]["uuid"].as_str().unwrap())).exits(3).complains("migctl release");
    host.run("remove 3g").exits(0);
    assert_pool(r#"{"3g.40gb":1}"#);
    host.run("remove 3g").exits(3).complains("infer");
    host.run("undo").exits(0);
    assert_pool(r#"{"3g.40gb":2}"#);
    assert_eq!(host.run("reapply --json").exits(0).json()["result"], "unchanged");
    assert_eq!(leases(), held);

    // A lease that began after the change stays too, unless what comes back needs its room.
    host.run("release infer").exits(0);
    host.run("add 1g").exits(0);
    host.run("acquire 1g --name late").exits(0);
    let held = leases();
    host.run("undo").exits(0);
    assert_pool(r#"{"1g.10gb":1,"3g.40gb":1}"#);
    assert_eq!(leases(), held);
    host.run("release late").exits(0);
    host.run("remove 3g").exits(0);
    host.run("acquire 7g --name all").exits(0);
    host.run("undo").exits(3).complains("migctl release");
    assert_pool(r#"{"7g.80gb":1}"#);
}

#[test]
fn the_slurm_export_warns_of_a_gpu_that_it_leaves_out() {
    let host = Simulated::new("2xA30-24GB");
    host.run("apply all-enabled --gpu 1").exits(0);
    host.run("export -o slurm").exits(0).complains("GPU 1 has MIG on and no instances, so it is left out");
    assert_eq!(host.run("export").exits(0).err, "");
}

#[test]
fn a_bare_gpu_instance_is_named_and_can_be_removed() {
    let sim = Sim::new("A30");
    sim.ctl("create 0 2g.12gb compute=[]");
    sim.run("add 1g").exits(2).complains("migctl remove 2g.12gb");
    sim.run("remove 2g").exits(0);
    sim.run("add 1g").exits(0);
    assert_eq!(sim.instances(0).len(), 1);
}

#[test]
fn apply_has_a_dry_run_like_the_small_changes() {
    let host = Simulated::new("H100");
    assert_eq!(host.run("apply 3g --dry-run").exits(0).out, host.run("plan 3g").exits(0).out);
    assert_eq!(host.run("status --json").json()["state"], "unmanaged");
}
