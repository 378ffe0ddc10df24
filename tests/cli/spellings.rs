//! Profiles, sizes and durations, as other tools spell them.

use crate::harness::{Daemon, Simulated, Target, open_to_all};

/// The profile that a lease gets.
fn leased(host: &impl Target, wanted: &str) -> String {
    let lease = host.run(&format!("acquire {wanted} --json")).exits(0).json();
    host.run(&format!("release {}", lease["id"])).exits(0);
    lease["profile"].as_str().unwrap().to_owned()
}

#[test]
fn a_kubernetes_resource_names_a_profile() {
    let host = Daemon::on(open_to_all("H100"));
    host.run("apply nvidia.com/mig-3g.40gb,mig-1g.10gb:2").exits(0);
    host.run("add nvidia.com/mig-1g.10gb.me").exits(0);
    host.run("remove mig-1g.10gb").exits(0);
    host.run("assert 3g.40gb,1g.10gb,1g.10gb+me").exits(0);
    host.run("apply all-on-demand").exits(0);
    assert_eq!(leased(&host, "mig-2g.20gb"), "2g.20gb");
    host.run("apply mig-3g").exits(2).complains("no layout");
}

#[test]
fn a_size_in_binary_units_is_real_memory_and_one_in_gb_is_a_name() {
    let host = Daemon::on(open_to_all("H200"));
    host.run("apply all-on-demand").exits(0);
    for (wanted, profile) in [
        ("18gb", "1g.18gb"),
        ("10.5gb", "1g.18gb"),
        ("18.5GB", "1g.35gb"),
        ("16Gi", "1g.18gb"),
        ("16384M", "1g.18gb"),
        ("18gib", "1g.35gb"),
        ("20Gi", "1g.35gb"),
        ("20480M", "1g.35gb"),
    ] {
        assert_eq!(leased(&host, wanted), profile, "{wanted}");
    }
    host.run("acquire 141GiB").exits(2).complains("its largest is 7g.141gb");
    for nothing in ["0gb", "1.2.3gb", "99999999999999Gi"] {
        host.run(&format!("acquire {nothing}")).exits(2).complains("such as 20gb");
    }
}

#[test]
fn add_takes_a_size_and_each_gpu_reads_it_its_own_way() {
    let host = Daemon::on(open_to_all("A30,H100"));
    host.run("apply all-enabled").exits(0);
    host.run("add 20gb").exits(0).prints("4g.24gb added");
    host.run("add 20gb").exits(0).prints("1g.20gb added");
    host.run("add 20gb --gpu 0").exits(2).complains("no room for 20gb").complains("--gpu 1");
    host.run("add 100gb").exits(2).complains("no profile of 100gb");
}

#[test]
fn a_duration_has_any_case_and_one_with_colons_gets_its_spelling() {
    let host = Simulated::new("H100");
    host.run("apply all-on-demand").exits(0);
    let lease = host.run("acquire 1g --for 1H --json").exits(0).json();
    assert_eq!(lease["expires_usec"].as_u64().unwrap() - lease["since_usec"].as_u64().unwrap(), 3_600_000_000);
    for (given, advice) in [
        ("1:00:00", "write 1h"),
        ("2-12:00:00", "write 2d12h"),
        ("1:30", "write 1h30m or 1m30s"),
        ("10M", "write 10m for minutes, or 304d for months"),
    ] {
        host.run(&format!("acquire 1g --for {given}")).exits(2).complains(advice);
    }
}
