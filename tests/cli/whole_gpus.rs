//! What the commands show of a GPU that is leased whole.

use crate::harness::{Daemon, Simulated, Target, open_to_all};

const LAB: &str = "mig-configs: {lab: [{devices: all, mig-enabled: false, on-demand: true}, \
                   {devices: [0], mig-enabled: true, on-demand: true}]}";

#[test]
fn every_view_has_the_lease_and_exports_have_the_pools_as_they_are_saved() {
    let host = Simulated::new("H100,A100,T4");
    host.feed("apply -f -", LAB).exits(0);
    let checkpoint = host.home.path().join("checkpoint.json");
    let saved = || {
        host.run(&format!("checkpoint -f {}", checkpoint.display())).exits(0);
        (host.run("export").exits(0).out, std::fs::read_to_string(&checkpoint).unwrap())
    };
    let before = saved();
    host.run("acquire gpu:3 --name train").exits(0);

    assert_eq!(saved(), before);
    let count = |text: String, words: &str| text.matches(words).count();
    assert_eq!(count(host.run("status --brief").exits(0).out, "on demand, lease 1 (train)"), 3);
    assert_eq!(count(host.run("top").exits(0).out, "train"), 3);
    assert_eq!(count(host.feed("plan -f -", LAB).exits(0).out, "MIG off, on demand, leased, no change"), 3);
    host.feed("layouts -f -", LAB).exits(0).prints("whole GPUs on demand");
    for format in ["env", "slurm"] {
        let ran = host.run(&format!("export -o {format}")).exits(0).complains("GPU 0 has a pool");
        assert!(!ran.out.contains("GPU-") && !ran.out.contains("/dev/nvidia"), "{ran:?}");
        ran.complains("GPU 2 has a pool");
    }
    host.feed("apply -f -", &before.0).exits(0);
    host.run(&format!("restore -f {}", checkpoint.display())).exits(0);
    assert_eq!(saved(), before);
    assert_eq!(host.run("leases --json").json()["leases"][0]["state"], "active");
}

#[test]
fn a_pool_of_whole_gpus_has_no_name() {
    let layout = "mig-configs: {lab: [{devices: all, mig-enabled: false, on-demand: true, name: big}]}";
    Simulated::new("T4").feed("apply -f -", layout).exits(2).complains("cannot have a name");
}

#[test]
fn an_empty_shard_size_does_not_make_a_pool_for_users() {
    let layout = "mig-configs: {lab: [{devices: all, mig-enabled: true, on-demand: true, slurm-shard: }]}";
    Simulated::new("H100").feed("plan -f -", layout).exits(2).complains("a profile such as 1g.10gb");
}

#[test]
fn the_library_is_asked_for_the_fabric() {
    let daemon = Daemon::on(open_to_all("H100"));
    daemon.feed("apply -f -", "mig-configs: {lab: [{devices: all, mig-enabled: false, on-demand: true}]}").exits(0);
    daemon.run("acquire gpu --name first").exits(0);
    daemon.run("release first").exits(0);
    daemon.sim.ctl("set nvswitch=true");
    daemon.run("acquire gpu").complains("has not registered with the NVLink fabric");
    daemon.sim.ctl("busy 0 kind=fabric-manager");
    daemon.run("acquire gpu --wait 30s").exits(0);
}
