//! `checkpoint` and `restore`.

use crate::Host;

const RESTORED: &str = "MIG configuration restored successfully";

#[test]
fn the_file_holds_indexes_and_leaves_out_gpus_without_mig() {
    let host = Host::new("2xA100-80GB,T4-16GB");
    host.ctl("create 0 3g.40gb at=4");
    host.parted("checkpoint -f saved.json").prints("MIG configuration checkpointed successfully");
    let gpus = &host.show()["gpus"];
    let expected = r#"{"Version":"v1","MigState":{"Devices":[{"UUID":FIRST,"MigMode":1,"GpuInstances":[{"ProfileID":2,"Placement":{"Start":4,"Size":4},"ComputeInstances":[{"ProfileID":2,"EngProfileID":0}]}]},{"UUID":SECOND,"MigMode":0,"GpuInstances":null}]}}"#;
    let expected =
        expected.replace("FIRST", &gpus[0]["uuid"].to_string()).replace("SECOND", &gpus[1]["uuid"].to_string());
    assert_eq!(host.read("saved.json"), expected);
}

#[test]
fn a_restore_brings_back_placements_and_compute_instances() {
    let host = Host::new("2xH100-80GB");
    for instance in ["3g.40gb at=4 compute=[1,2]", "1g.10gb+me at=1", "1g.20gb at=2 compute=[]"] {
        host.ctl(&format!("create 0 {instance}"));
    }
    host.parted("checkpoint -f before.json").ok();
    host.parted("apply -f layouts.yaml -c halves").ok();
    host.parted("restore -f before.json").prints(RESTORED);
    assert_eq!(host.instances(0), ["1g.10gb+me@1", "1g.20gb@2", "3g.40gb@4"]);
    host.migctl("checkpoint -f after.json").prints("Saved 2 GPUs to after.json.");
    assert_eq!(host.read("after.json"), host.read("before.json"));
    assert!(!host.has("etc/migd/selected.toml"));

    let changes = host.counter("changes");
    host.migctl("restore -f before.json").ok();
    assert_eq!(host.counter("changes"), changes);
    assert!(host.has("etc/migd/selected.toml"));
}

#[test]
fn a_driver_that_lists_no_profiles_while_mig_is_off() {
    let host = Host::new("H100-80GB");
    host.ctl("set version=535.183.01");
    host.ctl("create 0 1g.10gb at=5");
    host.parted("checkpoint -f plain.json").ok();
    host.ctl("create 0 1g.20gb at=0");
    host.parted("checkpoint -f double.json").ok();
    host.ctl("reboot");
    host.parted("restore -f plain.json").prints(RESTORED);
    assert_eq!(host.instances(0), ["1g.10gb@5"]);

    host.ctl("reboot");
    host.parted("restore -f double.json").fails(1, "restore with --mode-only first");
    host.parted("restore -f double.json -m").prints(RESTORED);
    host.parted("restore -f double.json").prints(RESTORED);
    assert_eq!(host.instances(0), ["1g.20gb@0", "1g.10gb@5"]);
}

#[test]
fn a_bad_checkpoint_changes_nothing() {
    let host = Host::new("A100-80GB");
    host.ctl("create 0 3g.40gb at=4");
    host.parted("checkpoint -f good.json").ok();
    for (good, bad, words) in [
        ("\"v1\"", "\"v2\"", "version \"v2\" is unknown"),
        ("MigState", "State", "not a checkpoint"),
        ("GPU-", "GPU-0", "not a MIG-capable GPU"),
        ("\"MigMode\":1", "\"MigMode\":2", "must be 0 or 1"),
        ("2,\"Placement", "40,\"Placement", "no ProfileID 40"),
        ("2,\"Eng", "40,\"Eng", "compute ProfileID 40"),
        ("\"Start\":4", "\"Start\":3", "3g.40gb"),
    ] {
        host.write("bad.json", &host.read("good.json").replace(good, bad));
        host.migctl("restore -f bad.json").fails(2, words);
    }
    assert_eq!(host.counter("changes"), 0);
}

fn pools(host: &Host) -> Vec<bool> {
    let status = host.migctl("--json status").json();
    status["gpus"].as_array().unwrap().iter().map(|gpu| gpu["on_demand"] == true).collect()
}

#[test]
fn a_restore_keeps_a_pool_or_brings_it_back() {
    let host = Host::new("2xH100-80GB");
    host.migctl("apply all-7g").ok();
    host.migctl("checkpoint -f fixed.json").ok();
    host.migctl("apply all-on-demand --gpu 0").ok();
    host.migctl("checkpoint -f pool.json").ok();
    host.write("original.json", &host.read("pool.json").replace(",\"OnDemand\":true", ""));
    assert_ne!(host.read("original.json"), host.read("pool.json"));
    for (arguments, expected) in [
        ("pool.json", [true, false]),
        ("pool.json -m", [true, false]),
        ("original.json", [true, false]),
        ("fixed.json", [false, false]),
        ("pool.json", [true, false]),
    ] {
        host.migctl(&format!("restore -f {arguments}")).ok();
        assert_eq!(pools(&host), expected, "{arguments}");
    }
    host.write("etc/migd/config.d/leases.toml", "leases.private = false");
    host.migctl("acquire 2g --name infer").ok();
    let leased = host.instances(0);
    host.migctl("checkpoint -f leased.json").ok();
    host.migctl("restore -f leased.json").ok();
    assert_eq!((host.read("leased.json"), host.instances(0)), (host.read("pool.json"), leased));
}
