//! The simulator's own rules, on which every other test relies.

use std::fs;

use migd::gpu::sim::machine::Machine;

use super::*;

#[test]
fn specs_take_counts_aliases_and_any_case() {
    let boards = Machine::new(" 2 X h100 ,rtx-pro-6000,1xDGX-Display").unwrap().boards;
    assert_eq!(boards, ["H100-80GB", "H100-80GB", "RTX-PRO-6000-Blackwell-96GB", "DGX-Display"]);
    for spec in ["", "8x", "V100", "H100,", "-1xH100"] {
        assert!(Machine::new(spec).unwrap_err().contains("A100-40GB, A100-80GB"), "{spec}");
    }
    for spec in ["0xH100", "257xH100", "256xH100,A30", "99999999999999999999999xH100"] {
        assert!(Machine::new(spec).unwrap_err().contains("at most 256"), "{spec}");
    }
}

#[test]
fn the_last_instance_of_each_set_is_refused() {
    let sets: [(&str, &[(&str, u32)]); 6] = [
        ("A100-40GB", &[("3g.20gb", 0), ("1g.5gb", 3)]),
        ("A100-40GB", &[("2g.10gb", 1)]),
        ("A100-40GB", &[("1g.5gb+me", 0), ("1g.5gb+me", 1)]),
        ("A30", &[("1g.6gb+me", 0), ("2g.12gb+me", 2)]),
        ("RTX-PRO-6000", &[("1g.24gb+me.all", 0), ("1g.24gb-me", 3), ("1g.24gb", 6)]),
        ("H100", &[("4g.40gb", 0), ("3g.40gb", 4), ("1g.10gb", 6)]),
    ];
    for (spec, set) in sets {
        let mut machine = Machine::new(spec).unwrap();
        let fits: Vec<bool> = set.iter().map(|(name, at)| machine.create(0, name, Some(*at), None).is_ok()).collect();
        assert_eq!(fits.iter().position(|fits| !fits), Some(set.len() - 1), "{spec}: {set:?}");
    }
}

#[test]
fn instance_ids_come_in_bands_and_do_not_give_the_placement() {
    let mut machine = Machine::new("A100").unwrap();
    for (name, at) in [("3g.40gb", 4), ("2g.20gb", 2), ("1g.10gb", 1), ("1g.10gb", 0)] {
        machine.create(0, name, Some(at), None).unwrap();
    }
    assert_eq!(machine.gpus[0].instances.iter().map(|it| it.id).collect::<Vec<_>>(), [8, 7, 3, 1]);
}

#[test]
fn a_new_boot_id_is_a_reboot() {
    let sim = Sim::new("H100");
    sim.ctl("create 0 7g.80gb");
    let mut state = sim.show();
    state["boot_id"] = "an earlier boot".into();
    fs::write(sim.root().join("var/lib/nvml-sim/state.json"), state.to_string()).unwrap();
    assert!(!mig(&nvml(&sim)).enabled);
    assert_eq!(sim.counter("reboots"), 1);
}

#[test]
fn a_stored_machine_is_kept_unless_the_boards_differ_or_it_is_damaged() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("new/gpus.json");
    let open = |spec| SimDriver::persistent(spec, &file).unwrap();
    change(&open("H100"), &ON).unwrap();
    assert!(mig(&open("1xh100-80gb")).enabled);
    assert!(!mig(&open("A100")).enabled);
    fs::write(&file, "{").unwrap();
    assert!(!mig(&open("A100")).enabled);
}

#[test]
fn a_pause_holds_a_change_before_or_after_its_effect() {
    for after in [false, true] {
        on_both("H100", |sim, driver| {
            sim.ctl(&format!("fault change pause after={after}"));
            std::thread::scope(|scope| {
                let call = scope.spawn(|| change(driver, &ON));
                sim.ctl("wait-paused");
                let seen = (sim.show()["gpus"][0]["enabled"].clone(), call.is_finished());
                sim.ctl("release");
                call.join().unwrap().unwrap();
                assert_eq!(seen, (after.into(), false));
            });
            assert!(mig(driver).enabled);
        });
    }
}

#[test]
fn changes_on_different_gpus_never_overlap() {
    let sim = Sim::new("2xH100");
    sim.ctl("create all 3g.40gb,3g.40gb compute=[]");
    sim.ctl("delays create-ci=0.03");
    std::thread::scope(|scope| {
        for gpu in [GPU0, GPU1] {
            let mut session = nvml(&sim).open().unwrap();
            scope.spawn(move || [0, 4].map(|at| session.change(gpu, &create_compute("3g.40gb", at)).unwrap()));
        }
    });
    let times: Vec<f64> =
        sim.log().iter().flat_map(|it| ["started", "ended"].map(|key| it[key].as_f64().unwrap())).collect();
    assert!(times.len() == 8 && times.is_sorted() && times[7] - times[0] > 0.119, "{times:?}");
}

#[test]
fn a_process_that_simctl_runs_is_on_the_gpu_until_it_ends() {
    let sim = Sim::new("H100");
    sim.ctl("create 0 7g.80gb");
    let users = || mig(&nvml(&sim)).instances[0].users().map(|user| user.pid).collect::<Vec<_>>();
    let mut job = sim.simctl("run 0 at=0 -- sleep 120").spawn().unwrap();
    wait_until(|| users() == [job.id()]);
    job.kill().unwrap();
    job.wait().unwrap();
    assert!(users().is_empty());
}

#[test]
fn a_mistaken_command_fails_and_changes_nothing() {
    let sim = Sim::new("H100");
    let before = sim.show();
    for line in [
        "set drivr=absent",
        "gpu 1 lost=true",
        "fault change fail nht=2",
        "create 0 7g.80gb,1g.10gb",
        "busy 0 at=3",
        "frob 0",
    ] {
        assert!(!sim.simctl(line).output().unwrap().status.success(), "{line}");
    }
    assert_eq!(sim.show(), before);
}

#[test]
fn a_machine_that_the_first_release_stored_still_opens() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("gpus.json");
    let mut stored: serde_json::Value = serde_json::from_str(include_str!("../fixtures/formats/v1/gpus.json")).unwrap();
    stored["boot_id"] = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim().into();
    fs::write(&file, stored.to_string()).unwrap();
    let spec: Vec<&str> = stored["boards"].as_array().unwrap().iter().map(|it| it.as_str().unwrap()).collect();
    let instances = mig(&SimDriver::persistent(&spec.join(","), &file).unwrap()).instances.len();
    assert!(instances > 0 && instances == stored["gpus"][0]["instances"].as_array().unwrap().len());
}
