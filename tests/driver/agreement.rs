//! The two faces give the same answers.

use migd::gpu::sim::machine::BOARDS;

use super::*;

/// A step that may well be refused: a taken place, a GPU instance that is not empty, a mode that cannot change.
fn random_step(random: &mut fastrand::Rng, mig: &Mig) -> Step {
    match (random.u8(..12), random.choice(&mig.profiles), random.choice(&mig.instances)) {
        (0, ..) => Step::SetMode { enabled: random.bool() },
        _ if !mig.enabled => ON,
        (1..=3, _, Some(it)) => {
            let profile = it.profile.with_compute(random.u32(1..=it.profile.slices));
            Step::CreateCompute { profile, start: it.placement.start, compute_profile: None }
        }
        (4..=7, _, Some(it)) => match random.choice(&it.compute) {
            Some(ci) => Step::DestroyCompute { profile: it.profile.clone(), start: it.placement.start, id: ci.id },
            None => Step::DestroyInstance { profile: it.profile.clone(), start: it.placement.start },
        },
        (_, Some(it), _) => {
            let placement = *random.choice(&it.placements).unwrap();
            Step::CreateInstance { profile: it.name.clone(), profile_id: it.id, placement }
        }
        _ => OFF,
    }
}

#[test]
fn random_steps_give_the_same_results_and_observations_on_every_board() {
    for (seed, board) in (0..).zip(BOARDS.iter()) {
        let spec = format!("{},T4", board.key);
        let sim = Sim::new(&spec);
        sim.ctl("caps");
        let mut real = nvml(&sim).open().unwrap();
        let mut simulated = SimDriver::in_memory(&spec).unwrap().open().unwrap();
        let mut random = fastrand::Rng::with_seed(seed);
        let mut made = 0;
        for _ in 0..80 {
            let observation = real.observe().unwrap();
            assert_eq!(observation, simulated.observe().unwrap(), "{spec}");
            let step = random_step(&mut random, &observation.gpus[0].mig.clone().unwrap_or_default());
            let result = real.change(GPU0, &step);
            assert_eq!(result, simulated.change(GPU0, &step), "{spec}: {step}");
            made += u32::from(result.is_ok());
        }
        assert!(if board.profiles.is_empty() { made == 0 } else { made > 30 }, "{spec}: {made} changes");
        assert_eq!(sim.counter("sessions"), 1);
    }
}

#[test]
fn the_largest_machine_reads_the_same() {
    let sim = Sim::new("128xH100,128xA30");
    sim.ctl("caps");
    sim.ctl("create 0,31,32,127 3g.40gb,1g.10gb");
    let observation = nvml(&sim).open().unwrap().observe().unwrap();
    assert_eq!(observation, in_process(&sim, "128xH100,128xA30").open().unwrap().observe().unwrap());
    assert_eq!(observation.gpus.len(), 256);
    assert!(observation.gpus.iter().all(|gpu| gpu.minor != Some(gpu.index)));
}
