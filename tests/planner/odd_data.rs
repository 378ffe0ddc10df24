//! Driver data and requests that no real board gives. Each must end, and without a panic.

use fastrand::Rng;
use migd::model::{Placement, Want};
use migd::plan::{differences, plan_gpu, room};

use crate::support::{Sim, devices, placed};

#[test]
fn extreme_numbers_anywhere() {
    let sound = Sim::with("H100", "1g.10gb@0 2g.20gb@2=11 3g.40gb@4=").gpu();
    let wants = [
        devices("1g:3 1c.2g:3"),
        devices("1g:4294967295 1c.3g:4294967295 7g:4294967295"),
        Want::Fill("1c.2g".parse().unwrap()),
        Want::Balanced,
        Want::Placed(placed("1g.10gb@0 3g.40gb@4=21")),
        Want::Disabled,
    ];
    let mut planned = 0;
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let mut gpu = sound.clone();
        let mig = gpu.mig.as_mut().unwrap();
        let mut numbers = Vec::new();
        for it in &mut mig.profiles {
            numbers.extend([&mut it.name.slices, &mut it.max_instances, &mut it.decoders, &mut it.ofa]);
            numbers.extend(it.placements.iter_mut().flat_map(|at| [&mut at.start, &mut at.size]));
        }
        for it in &mut mig.instances {
            numbers.extend([&mut it.profile.slices, &mut it.placement.start, &mut it.placement.size]);
            numbers.extend(it.compute.iter_mut().map(|compute| &mut compute.slices));
        }
        for number in numbers {
            if rng.u8(..12) == 0 {
                *number = rng.choice([0, 1, 5, 16, 63, 64, 65, u32::MAX]).unwrap();
            }
        }
        assert!(room(mig).values().all(|count| (1..=64).contains(count)));
        for want in &wants {
            let matches = differences(&gpu, want).is_empty();
            if let Ok(plan) = plan_gpu(&gpu, want, &[]) {
                assert_eq!(plan.steps.is_empty(), matches, "seed {seed}: {want:?}");
                planned += 1;
            }
        }
    }
    assert!(planned > 600);
}

#[test]
fn a_board_too_large_to_search_still_gets_a_plan() {
    let mut gpu = Sim::with("H100", "").gpu();
    for profile in &mut gpu.mig.as_mut().unwrap().profiles {
        profile.placements = (0..1000).map(|start| Placement { start, size: 1 }).collect();
    }
    assert_eq!(plan_gpu(&gpu, &devices("1g:4 1g.20gb:3"), &[]).unwrap().outcome().len(), 7);
}

#[test]
fn mig_on_without_profiles_is_the_drivers_fault() {
    let mut gpu = Sim::with("H100", "").gpu();
    gpu.mig.as_mut().unwrap().profiles.clear();
    assert!(plan_gpu(&gpu, &Want::Balanced, &[]).unwrap_err().message.contains("lists no MIG profiles"));
}
