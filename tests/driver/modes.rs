//! Mode changes and resets.

use migd::gpu::DriverErrorKind::*;

use super::*;

fn modes(driver: &dyn Driver) -> (bool, bool) {
    let mig = mig(driver);
    (mig.enabled, mig.pending)
}

#[test]
fn a_reboot_keeps_only_amperes_mode_and_no_instances() {
    for (spec, ampere) in [("A100", true), ("H100", false)] {
        on_both(spec, |sim, driver| {
            sim.ctl("create 0 3g.40gb");
            sim.ctl("reboot");
            let mig = mig(driver);
            assert_eq!((mig.enabled, mig.mode_needs_reset, mig.instances.len()), (ampere, ampere, 0));
        });
    }
}

#[test]
fn a_holder_leaves_amperes_mode_pending_and_blocks_the_reset() {
    for (hold, release) in
        [("busy 0", "idle 0"), ("busy 0 kind=monitor", "idle 0"), ("set nvidia-drm=true", "set nvidia-drm=false")]
    {
        on_both("A100", |sim, driver| {
            sim.ctl(hold);
            assert_fails(change(driver, &ON), InUse, "turn MIG on");
            assert_eq!(modes(driver), (false, true));
            assert_fails(driver.reset(&[GPU0]), InUse, "reset GPU 0000:07:00.0");
            sim.ctl(release);
            driver.reset(&[GPU0]).unwrap();
            assert_eq!(modes(driver), (true, true));
        });
    }
}

#[test]
fn a_second_session_blocks_ampere_but_not_hopper() {
    on_both("A100,H100", |_, driver| {
        let other = driver.open().unwrap();
        let mut session = driver.open().unwrap();
        assert_fails(session.change(GPU0, &ON), InUse, "in use");
        session.change(GPU1, &ON).unwrap();
        drop(other);
        session.change(GPU0, &ON).unwrap();
        assert_fails(driver.reset(&[GPU0]), InUse, "in use");
    });
}

#[test]
fn setting_the_current_mode_cancels_a_pending_one() {
    on_both("A100", |sim, driver| {
        sim.ctl("busy 0");
        change(driver, &ON).unwrap_err();
        // The driver answers "in use" both times, so only the readback tells them apart.
        change(driver, &OFF).unwrap();
        assert_eq!(modes(driver), (false, false));
        sim.ctl(r#"gpu 0 pending=true quirks=["keeps-pending"]"#);
        assert_fails(change(driver, &OFF), InUse, "turn MIG off");
    });
}

#[test]
fn passthrough_leaves_the_mode_pending_until_a_reboot() {
    for (keys, resets, reboot_helps) in
        [("", false, true), ("activation=3 reset=ignored", true, true), ("reboot-helps=false", false, false)]
    {
        on_both("A100", |sim, driver| {
            sim.ctl(&format!("passthrough 0 {keys}"));
            assert!(gpu(driver).virtualized);
            change(driver, &ON).unwrap();
            assert_eq!(
                driver.reset(&[GPU0]).map_err(|error| error.kind),
                if resets { Ok(()) } else { Err(Unsupported) }
            );
            sim.ctl("reload");
            assert_eq!(modes(driver), (false, true));
            sim.ctl("reboot");
            assert_eq!(modes(driver), (reboot_helps, true));
        });
    }
}

#[test]
fn a_reset_touches_only_the_named_gpus() {
    on_both("3xA100", |sim, driver| {
        sim.ctl("create all 7g.80gb");
        driver.reset(&[]).unwrap();
        driver.reset(&[GPU0, GPU1]).unwrap();
        assert_eq!([0, 1, 2].map(|gpu| sim.instances(gpu).len()), [0, 0, 1]);
    });
}

#[test]
fn a_reset_that_hangs_ends_at_its_deadline() {
    let sim = Sim::new("A100");
    sim.ctl("fault reset hang");
    assert_fails(nvml_within(&sim, Duration::from_millis(200)).reset(&[GPU0]), SessionLost, "within 200ms");
}

#[test]
fn a_failed_reset_quotes_nvidia_smi() {
    let sim = Sim::new("A100");
    sim.ctl("fault reset fail");
    assert_fails(nvml(&sim).reset(&[GPU0]), Other, "could not be reset: Unknown Error");
}

#[test]
fn nvidia_drm_holds_a_gpu_only_with_modeset_and_a_poller_only_for_a_moment() {
    on_both("A100", |sim, driver| {
        sim.ctl("set nvidia-drm=true modeset=false");
        sim.ctl("fault set-mode held");
        assert_fails(change(driver, &ON), InUse, "in use");
        assert_eq!(modes(driver), (false, true));
        change(driver, &ON).unwrap();
    });
}

#[test]
fn linked_ampere_gpus_reset_together_unless_fabric_manager_runs() {
    on_both("2xA100", |sim, driver| {
        sim.ctl("set nvswitch=true");
        assert_fails(driver.reset(&[GPU0]), Other, "reset GPU 0000:07:00.0");
        driver.reset(&[GPU0, GPU1]).unwrap();
        sim.ctl("busy 1 kind=fabric-manager");
        driver.reset(&[GPU0]).unwrap();
    });
}

#[test]
fn without_persistence_a_confidential_gpu_serves_one_session_until_a_reset() {
    on_both("H100", |sim, driver| {
        sim.ctl("gpu 0 confidential=on persistence=false");
        assert_eq!(gpu(driver).address, GPU0);
        assert_fails(driver.open().unwrap().observe_gpu(GPU0), GpuLost, "needs a reset");
        driver.reset(&[GPU0]).unwrap();
        assert_eq!(gpu(driver).address, GPU0);
    });
}
