//! One GPU that cannot be read, among others that can.

use migd::gpu::DriverErrorKind::*;
use migd::model::Observation;

use super::*;

const DEADLINE: Duration = Duration::from_secs(5);

fn lost(observation: &Observation) -> Vec<(u32, Option<String>)> {
    observation.lost.iter().map(|gpu| (gpu.index, gpu.address.map(|address| address.to_string()))).collect()
}

fn fired(sim: &Sim) -> u64 {
    sim.show()["faults"][0]["fired"].as_u64().unwrap()
}

#[test]
fn one_gpu_is_read_without_touching_another() {
    on_both("2xH100", |sim, driver| {
        sim.ctl("create 1 3g.40gb");
        let mut session = driver.open().unwrap();
        let all = session.observe().unwrap();
        sim.ctl("fault get-handle fail gpu=0");
        assert_eq!(session.observe_gpu(GPU1).unwrap(), all.gpus[1]);
        assert_eq!(fired(sim), 0);
        assert_fails(session.observe_gpu(PciAddress { bus: 1, ..GPU0 }), GpuLost, "0000:01:00.0");
    });
}

#[test]
fn a_gpu_whose_reads_hang_or_crash_is_lost_and_the_others_can_be_changed() {
    std::thread::scope(|scope| {
        for fault in ["get-handle hang", "get-mode hang", "get-mode crash"] {
            scope.spawn(move || {
                let sim = Sim::new("3xH100");
                sim.ctl(&format!("fault {fault} gpu=1 times=forever"));
                for driver in [&nvml_within(&sim, DEADLINE) as &dyn Driver, &in_process(&sim, "3xH100")] {
                    sim.ctl("mode 0 off");
                    let mut session = driver.open().unwrap();
                    assert_eq!(lost(&session.observe().unwrap()), [(1, Some(GPU1.to_string()))], "{fault}");
                    session.change(GPU0, &ON).unwrap();
                    let after = session.observe().unwrap();
                    assert!(after.gpus.len() == 2 && after.gpus[0].mig.as_ref().unwrap().enabled);
                    assert_fails(session.observe_gpu(GPU1), GpuLost, "NVRM");
                }
            });
        }
    });
}

#[test]
fn a_hung_gpu_is_tried_once_in_a_session_and_comes_back_in_a_later_one() {
    let sim = Sim::new("2xH100");
    sim.ctl("fault get-handle hang gpu=0 times=forever");
    let driver = nvml_within(&sim, DEADLINE);
    for sessions in 1..=2 {
        let mut session = driver.open().unwrap();
        for _ in 0..3 {
            assert!(session.observe().unwrap().lost[0].error.starts_with("the driver did not answer within 5s"));
        }
        assert_fails(session.change(GPU0, &ON), GpuLost, "cannot turn MIG on");
        assert_eq!(fired(&sim), sessions);
    }
    sim.ctl("clear-faults");
    wait_until(|| driver.open().unwrap().observe().unwrap().lost.is_empty());
    assert_eq!(sim.show()["sessions"], serde_json::json!([]));
}

#[test]
fn a_lost_gpu_takes_its_address_from_the_kernel_unless_that_is_in_doubt() {
    let sim = Sim::new("4xH100");
    sim.ctl("gpu 0,2,3 lost=true");
    let read = || lost(&nvml(&sim).open().unwrap().observe().unwrap());
    let at = |bus: &str| Some(format!("0000:{bus}:00.0"));
    assert_eq!(read(), [(0, at("07")), (2, at("47")), (3, at("4e"))]);
    // A GPU that NVML does not count, as in a container.
    std::fs::create_dir(sim.root().join("proc/driver/nvidia/gpus/0000:48:00.0")).unwrap();
    assert_eq!(read(), [(0, at("07")), (2, None), (3, None)]);
}
