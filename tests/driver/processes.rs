//! The processes on a GPU.

use std::fs;
use std::process::{Child, Command};

use migd::gpu::DriverErrorKind::*;

use super::*;

#[test]
fn processes_of_every_kind_are_found_on_their_instance() {
    on_both("H100", |sim, driver| {
        sim.ctl("create 0 3g.40gb at=4 compute=[1,1]");
        for user in [
            "at=4 pid=1",
            "at=4 pid=1 kind=graphics",
            "at=4 ci=1 pid=2 kind=mps",
            "pid=3 kind=graphics",
            "pid=4 kind=monitor",
        ] {
            sim.ctl(&format!("busy 0 {user}"));
        }
        let gpu = gpu(driver);
        let compute = &gpu.mig.as_ref().unwrap().instances[0].compute;
        let pids = [&compute[0].users, &compute[1].users, &gpu.users]
            .map(|users| users.iter().map(|it| it.pid).collect::<Vec<_>>());
        assert_eq!(pids, [[1], [2], [3]]);
        assert_fails(change(driver, &destroy_compute("1c.3g.40gb", 4)), InUse, "destroy compute instance");
    });
}

#[test]
fn a_long_process_list_is_read_whole() {
    let sim = Sim::new("H100");
    let add = |machine: &mut migd::gpu::sim::machine::Machine| {
        for pid in 1..=300 {
            machine.add_user(0, None, pid, Default::default()).unwrap();
        }
    };
    in_process(&sim, "H100").steer(add).unwrap();
    assert_eq!(gpu(&nvml(&sim)).users.len(), 300);
}

fn pids(driver: &dyn Driver) -> Vec<Vec<u32>> {
    mig(driver).instances.iter().map(|it| it.users().map(|user| user.pid).collect()).collect()
}

#[test]
fn drivers_without_the_third_list_call_or_with_a_longer_record_are_read_right() {
    for version in ["470.256.02", "535.43.02", "535.86.10"] {
        let sim = Sim::new("A100");
        sim.ctl(&format!("set version={version}"));
        sim.ctl("create 0 3g.40gb,3g.40gb");
        for user in ["at=0 pid=11", "at=4 pid=12", "at=4 pid=13"] {
            sim.ctl(&format!("busy 0 {user}"));
        }
        assert_eq!(pids(&nvml(&sim)), [vec![11], vec![12, 13]], "{version}");
    }
}

/// A process with files open that are named like the driver's nodes.
struct Holder(Child);

impl Holder {
    fn new(sim: &Sim, nodes: [&str; 2]) -> Self {
        fs::create_dir_all(sim.root().join("dev/nvidia-caps")).unwrap();
        let [first, second] = nodes.map(|node| fs::File::create(sim.root().join("dev").join(node)).unwrap());
        Self(Command::new("sleep").arg("120").stdin(first).stdout(second).spawn().unwrap())
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Each test has a minor of its own, since all of them see the same `/proc`.
fn halves_with_minor(minor: u32) -> (Sim, String) {
    let sim = Sim::new("H100");
    for line in ["caps", &format!("gpu 0 minor={minor}"), "create 0 3g.40gb,3g.40gb"] {
        sim.ctl(line);
    }
    let node = format!("nvidia-caps/nvidia-cap{}", mig(&nvml(&sim)).instances[1].compute[0].cap_minor.unwrap());
    (sim, node)
}

#[test]
fn a_gpu_whose_lists_cannot_be_read_is_not_taken_for_idle() {
    let (sim, node) = halves_with_minor(29);
    let (job, _monitor) = (Holder::new(&sim, ["nvidia-uvm", &node]), Holder::new(&sim, ["nvidia29", &node]));
    sim.ctl("fault list-processes fail code=3 times=forever");
    assert_eq!(pids(&nvml(&sim)), [vec![], vec![job.0.id()]]);
    sim.ctl("clear-faults");
    sim.ctl("fault list-processes fail");
    assert_fails(nvml(&sim).open().unwrap().observe_gpu(GPU0), GpuLost, "NVML error 999");
}

#[test]
fn with_the_hosts_proc_users_are_found_there() {
    let (sim, node) = halves_with_minor(30);
    sim.ctl("busy 0 at=0 pid=1");
    let driver = nvml(&sim).with_host_proc("/proc".into());
    let jobs = [Holder::new(&sim, ["nvidia-uvm", &node]), Holder::new(&sim, ["nvidia-uvm", "nvidia30"])];
    assert_eq!(pids(&driver), [vec![], vec![jobs[0].0.id()]]);
    sim.ctl("mode 0 off");
    assert_eq!(gpu(&driver).users.iter().map(|user| user.pid).collect::<Vec<_>>(), [jobs[1].0.id()]);
    let unmounted = nvml(&sim).with_host_proc(sim.root().join("absent"));
    assert_fails(unmounted.open().unwrap().observe(), Other, "mount the host's /proc");
}
