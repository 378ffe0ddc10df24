//! Profiles and instances.

use migd::gpu::DriverErrorKind::*;
use migd::gpu::sim::machine::BOARDS;

use super::*;

#[test]
fn the_naming_rule_gives_the_drivers_names_on_every_board() {
    let spec = BOARDS.iter().map(|board| board.key.as_str()).collect::<Vec<_>>().join(",");
    let sim = Sim::new(&spec);
    let named = nvml(&sim).open().unwrap().observe().unwrap();
    let listed: usize = BOARDS.iter().map(|board| board.profiles.len()).sum();
    assert_eq!(named.gpus.iter().flat_map(|gpu| &gpu.mig).map(|mig| mig.profiles.len()).sum::<usize>(), listed);
    for names in ["never", "while-on"] {
        sim.ctl(&format!("set profile-names={names}"));
        assert_eq!(nvml(&sim).open().unwrap().observe().unwrap(), named);
    }
}

#[test]
fn the_drivers_name_wins_over_the_rule() {
    on_both("GB200", |sim, driver| {
        sim.ctl("gpu 0 device-id=0x299910DE");
        sim.ctl("profile 0 1g.23gb name=1g.24gb memory-mib=20480 id=77");
        let mut session = driver.open().unwrap();
        session.change(GPU0, &ON).unwrap();
        create(&mut *session, "1g.24gb", 6).unwrap();
        let gpu = gpu(driver);
        assert_eq!((gpu.device_id, gpu.mig.unwrap().instances[0].profile_id), (0x2999_10DE, 77));
        assert_eq!(sim.instances(0), ["1g.24gb@6"]);
    });
}

#[test]
fn a_profile_of_an_unknown_kind_is_listed_under_a_name_of_its_own() {
    let sim = Sim::new("H100");
    sim.ctl("profile 0 1g.10gb+me index=25 name=unheard-of");
    sim.ctl("create 0 unheard-of");
    assert_eq!(mig(&nvml(&sim)).instances[0].profile.to_string(), "1g.10gb+index25");
}

#[test]
fn r535_lists_profiles_only_once_mig_is_on() {
    on_both("A100", |sim, driver| {
        sim.ctl("set version=535.183.01");
        let mut session = driver.open().unwrap();
        for (step, count) in [(OFF, 0), (ON, 7), (OFF, 0)] {
            session.change(GPU0, &step).unwrap();
            assert_eq!(session.observe().unwrap().gpus[0].mig.as_ref().unwrap().profiles.len(), count);
        }
    });
}

#[test]
fn instances_beyond_a_misreported_count_are_read() {
    let sim = Sim::new("A30");
    sim.ctl("create 0 1g.6gb,1g.6gb,1g.6gb,1g.6gb");
    sim.ctl("profile 0 1g.6gb max-instances=1");
    assert_eq!(mig(&nvml(&sim)).instances.len(), 4);
}

#[test]
fn a_full_size_compute_instance_gets_every_sm() {
    for (spec, name, index, sms) in
        [("GB200", "1g.47gb", 7, 32), ("H100", "1g.20gb", 7, 26), ("A100-40GB", "7g.40gb", 4, 98)]
    {
        on_both(spec, |sim, driver| {
            sim.ctl(&format!("create 0 {name} compute=[]"));
            change(driver, &create_compute(name, 0)).unwrap();
            let compute = &mig(driver).instances[0].compute[0];
            assert_eq!((compute.profile_index, compute.sms), (index, sms));
            assert_eq!(sim.counter("changes"), 1);
        });
    }
}

#[test]
fn a_narrow_compute_instance_leaves_room_for_its_sibling() {
    on_both("H100", |sim, driver| {
        sim.ctl("create 0 2g.20gb compute=[]");
        change(driver, &create_compute("1c.2g.20gb", 0)).unwrap();
        change(driver, &create_compute("1c.2g.20gb", 0)).unwrap();
        assert_eq!(mig(driver).instances[0].compute.iter().map(|it| it.sms).collect::<Vec<_>>(), [16, 16]);
    });
}

#[test]
fn only_an_unsupported_compute_profile_falls_back_to_its_namesake() {
    on_both("H100", |sim, driver| {
        sim.ctl("create 0 1g.20gb compute=[]");
        sim.ctl("fault create-ci fail code=23");
        assert_fails(change(driver, &create_compute("1g.20gb", 0)), Other, "insufficient resources");
        sim.ctl("fault create-ci fail code=3");
        change(driver, &create_compute("1g.20gb", 0)).unwrap();
        assert_eq!(mig(driver).instances[0].compute[0].sms, 16);
    });
}

#[test]
fn a_bare_gpu_instance_is_seen_and_can_be_destroyed() {
    on_both("A100", |sim, driver| {
        sim.ctl("create 0 3g.40gb at=4 compute=[]");
        let instance = &mig(driver).instances[0];
        assert_eq!((instance.placement, instance.compute.len()), (Placement { start: 4, size: 4 }, 0));
        change(driver, &destroy("3g.40gb", 4)).unwrap();
        assert_eq!(sim.counter("destroys"), 1);
    });
}

#[test]
fn a_step_leaves_another_kind_of_instance_in_its_place_alone() {
    on_both("A100", |sim, driver| {
        sim.ctl("create 0 1g.20gb");
        for step in [destroy_compute("1g.10gb", 0), destroy("1g.10gb", 0), destroy("1g.20gb", 2)] {
            assert_fails(change(driver, &step), Other, "not found");
        }
        assert_eq!(sim.counter("changes"), 0);
    });
}

#[test]
fn uuids_belong_to_their_compute_instances() {
    let sim = Sim::new("H100");
    sim.ctl("create 0 3g.40gb at=0 compute=[2,1]");
    sim.ctl("create 0 1g.10gb,1g.20gb");
    sim.ctl("set slot-gaps=true");
    let listing = std::process::Command::new(sim.root().join("usr/bin/nvidia-smi")).arg("-L").output().unwrap().stdout;
    let listing = String::from_utf8(listing).unwrap();
    let mut lines = listing.lines().skip(1);
    for instance in mig(&nvml(&sim)).instances {
        for compute in instance.compute {
            let line = lines.next().unwrap();
            assert!(line.contains(&format!(" {} ", instance.profile.with_compute(compute.slices))), "{line}");
            assert!(line.contains(&compute.uuid.unwrap()), "{line}");
        }
    }
    assert_eq!(lines.next(), None);
}

#[test]
fn a_device_that_another_tool_destroys_during_a_session_is_skipped() {
    let sim = Sim::new("H100");
    sim.ctl("create 0 3g.40gb,1g.10gb");
    let mut session = nvml(&sim).open().unwrap();
    sim.ctl("destroy 0 at=0");
    let left = session.observe_gpu(GPU0).unwrap().mig.unwrap().instances;
    assert!(left.len() == 1 && left[0].compute[0].uuid.is_some());
}

#[test]
fn a_read_that_an_instance_vanishes_under_is_begun_again() {
    let sim = Sim::new("H100");
    sim.ctl("fault list-processes fail code=6 times=2");
    assert_eq!(gpu(&nvml(&sim)).address, GPU0);
}

#[test]
fn an_integrated_gpu_has_no_memory_of_its_own() {
    on_both("Thor", |_, driver| {
        let mut session = driver.open().unwrap();
        session.change(GPU0, &ON).unwrap();
        create(&mut *session, "1g.0gb+me", 2).unwrap();
        session.change(GPU0, &create_compute("1g.0gb+me", 2)).unwrap();
        assert_eq!((gpu(driver).memory_mib, mig(driver).devices().len()), (0, 1));
    });
}

#[test]
fn compute_instances_are_aligned_on_hopper_and_only_contiguous_on_ampere() {
    for (spec, size, fits) in [("H100", 4, false), ("A100", 3, true)] {
        on_both(spec, |sim, driver| {
            sim.ctl("create 0 7g.80gb compute=[3,3]");
            assert!(mig(driver).instances[0].compute.iter().all(|it| it.placement.unwrap().size == size));
            assert_eq!(change(driver, &create_compute("1c.7g.80gb", 0)).is_ok(), fits, "{spec}");
            sim.ctl("set version=470.256.02");
            let instance = &mig(driver).instances[0];
            assert!(instance.compute[0].placement.is_none() && instance.compute_profiles[0].placements.is_empty());
        });
    }
}
