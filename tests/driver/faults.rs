//! A driver that is missing, refuses or fails.

use migd::gpu::DriverErrorKind::*;

use super::*;

#[test]
fn a_driver_that_is_absent_or_mismatched_is_not_loaded() {
    on_both("H100", |sim, driver| {
        sim.ctl("set driver=absent");
        assert_fails(driver.open(), NotLoaded, "modprobe nvidia");
        sim.ctl("set driver=mismatch");
        assert_fails(driver.open(), VersionMismatch, "version mismatch");
    });
}

#[test]
fn a_late_driver_answers_in_the_end() {
    let sim = Sim::new("H100");
    sim.ctl("set driver-late=3600");
    assert_fails(nvml(&sim).open(), NotLoaded, "not loaded");
    sim.ctl("set driver-late=0.1");
    wait_until(|| nvml(&sim).open().is_ok());
}

#[test]
fn a_reload_ends_the_session() {
    on_both("H100", |sim, driver| {
        let mut session = driver.open().unwrap();
        sim.ctl("reload");
        assert_fails(session.change(GPU0, &ON), SessionLost, "closed the session");
    });
}

#[test]
fn missing_permission_is_named_with_its_fix_and_never_shown_as_an_empty_gpu() {
    on_both("A100", |sim, driver| {
        sim.ctl("create 0 7g.80gb");
        sim.ctl("set permission=none");
        assert_fails(driver.open().unwrap().observe(), NoPermission, "NVIDIA_MIG_MONITOR_DEVICES");
        sim.ctl("set permission=read-only");
        assert_eq!(mig(driver).instances.len(), 1);
        assert_fails(change(driver, &destroy_compute("7g.80gb", 0)), NoPermission, "run as root");
        assert_fails(driver.reset(&[GPU0]), NoPermission, "privileged");
        sim.ctl("set permission=root");
        assert_eq!(driver.open().unwrap().observe().is_ok(), rustix::process::geteuid().is_root());
    });
}

#[test]
fn a_lost_gpu_keeps_its_index_and_hides_no_other() {
    on_both("3xH100", |sim, driver| {
        sim.ctl("gpu 0 lost=true");
        sim.ctl("fault get-mode fail gpu=1");
        let observation = driver.open().unwrap().observe().unwrap();
        assert_eq!(observation.gpus.iter().map(|gpu| gpu.index).collect::<Vec<_>>(), [2]);
        let lost: Vec<_> = observation.lost.iter().map(|gpu| (gpu.index, gpu.address)).collect();
        assert_eq!(lost, [(0, Some(GPU0)), (1, Some(GPU1))]);
        assert!(observation.lost[0].to_string().starts_with("GPU 0 cannot be read: the GPU is lost (NVML error 15)"));
        assert_fails(
            driver.open().unwrap().observe_gpu(GPU0),
            GpuLost,
            "cannot read GPU 0000:07:00.0: the GPU is lost",
        );
        assert_fails(change(driver, &ON), GpuLost, "Xid");
    });
}

#[test]
fn pulling_a_card_moves_indexes_but_not_addresses() {
    on_both("2xH100", |sim, driver| {
        sim.ctl("remove 0");
        sim.ctl("add A30");
        let gpus = driver.open().unwrap().observe().unwrap().gpus;
        assert_eq!((gpus[0].index, gpus[0].address, gpus[1].name.as_str()), (0, GPU1, "NVIDIA A30"));
        assert_fails(change(driver, &ON), GpuLost, "the GPU is lost");
    });
}

#[test]
fn a_destroy_that_is_in_use_is_retried_within_bounds() {
    on_both("H100", |sim, driver| {
        sim.ctl("create 0 3g.40gb,3g.40gb compute=[]");
        sim.ctl("fault destroy-gi fail code=19 times=3");
        change(driver, &destroy("3g.40gb", 0)).unwrap();
        assert_eq!(sim.counter("changes"), 4);
        sim.ctl("busy 0 kind=subscriber");
        assert_fails(change(driver, &destroy("3g.40gb", 4)), InUse, "monitors included");
        assert_eq!(sim.counter("changes"), 14);
    });
}

#[test]
fn an_error_names_the_step_and_the_code_and_leaves_the_session_usable() {
    on_both("H100", |sim, driver| {
        sim.ctl("fault change fail nth=2");
        let mut session = driver.open().unwrap();
        session.change(GPU0, &ON).unwrap();
        let words = "cannot create GPU instance 3g.40gb at 4: driver error (NVML error 999)";
        assert_fails(create(&mut *session, "3g.40gb", 4), Other, words);
        create(&mut *session, "3g.40gb", 4).unwrap();
        assert_eq!(sim.log().iter().map(|it| it["code"].as_u64().unwrap()).collect::<Vec<_>>(), [0, 999, 0]);
    });
}

#[test]
fn a_change_that_only_claims_success_shows_in_the_next_read() {
    on_both("H100", |sim, driver| {
        sim.ctl("fault set-mode ignore");
        change(driver, &ON).unwrap();
        assert!(!mig(driver).enabled);
    });
}

#[test]
fn a_crash_ends_the_session_whether_or_not_the_change_was_made() {
    for after in [false, true] {
        on_both("H100", |sim, driver| {
            sim.ctl(&format!("fault change crash after={after}"));
            let mut session = driver.open().unwrap();
            assert_fails(session.change(GPU0, &ON), SessionLost, "died");
            assert_fails(session.observe(), SessionLost, "has ended");
            assert_eq!(sim.show()["sessions"], serde_json::json!([]));
            assert_eq!(mig(driver).enabled, after);
        });
    }
}
