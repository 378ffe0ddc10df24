//! Lists with names, against a brute force over every place of every instance.

use fastrand::Rng;
use migd::model::{Binding, Fate, Gpu, GpuProfile, Holder, ListedInstance, PlacedInstance, Step, Want};
use migd::plan::{differences, plan_gpu};

use crate::support::*;

const CASES: u64 = 150;

/// Each instance with its profile, and with the name of its running service if it has one.
type Arrangement<'a> = Vec<(&'a GpuProfile, u32, Option<&'a str>)>;

/// Calls `visit` with every way to place `wanted` that the slices allow.
fn each_arrangement<'a>(
    wanted: &[(&'a GpuProfile, Option<&'a str>)],
    so_far: &mut Arrangement<'a>,
    visit: &mut dyn FnMut(&Arrangement<'a>),
) {
    let Some(((profile, name), rest)) = wanted.split_first() else { return visit(so_far) };
    for place in &profile.placements {
        let overlaps = |(other, start, _): &(&GpuProfile, u32, _)| {
            *start < place.end() && place.start < start + other.placements[0].size
        };
        if !so_far.iter().any(overlaps) {
            so_far.push((profile, place.start, *name));
            each_arrangement(rest, so_far, visit);
            so_far.pop();
        }
    }
}

/// Gives the instances the names `n0`, `n1` and so on, and running services to some of them.
fn with_names(mut gpu: Gpu, rng: &mut Rng) -> (Gpu, Vec<String>) {
    let mut running = Vec::new();
    for (at, instance) in gpu.mig.as_mut().unwrap().instances.iter_mut().enumerate() {
        instance.name = Some(format!("n{at}"));
        if rng.u8(..3) > 0 {
            instance.compute[0].allocated_to.push(Holder::Service(format!("n{at}.service")));
            running.push(format!("n{at}"));
        }
    }
    (gpu, running)
}

#[test]
fn a_plan_restarts_the_fewest_services_then_moves_the_fewest_names_then_makes_the_fewest_changes() {
    let mut forced_moves = 0;
    for (board, seed) in mig_boards().flat_map(|board| (0..CASES).map(move |seed| (board, seed))) {
        let (mut rng, sim) = (Rng::with_seed(seed), Sim::holding(board, &[]));
        let mut profiles = sim.gpu().mig.unwrap().profiles;
        profiles.retain(|profile| profile.name.suffix.is_empty());
        let most_slices = profiles.iter().map(|profile| profile.name.slices).max().unwrap();
        for _ in 0..rng.u8(1..6) {
            let profile = rng.choice(&profiles).unwrap();
            let start = rng.choice(&profile.placements).unwrap().start;
            let _ = sim.steer(|machine| machine.create(0, &profile.name.to_string(), Some(start), None));
        }
        let (gpu, running) = with_names(sim.gpu(), &mut rng);
        let existing = gpu.mig.as_ref().unwrap().named();
        let mut wanted: Vec<(&GpuProfile, Option<&str>)> = Vec::new();
        for PlacedInstance { profile, name, .. } in &existing {
            let same = profiles.iter().find(|it| it.name == *profile);
            wanted.extend(
                match rng.u8(..8) {
                    0 => None,
                    1 => rng.choice(&profiles),
                    _ => same,
                }
                .map(|profile| (profile, name.as_deref())),
            );
        }
        wanted.push((rng.choice(&profiles).unwrap(), rng.bool().then_some("new")));
        rng.shuffle(&mut wanted);

        let cost = |arrangement: &Arrangement| {
            let lies_at = |it: &PlacedInstance| {
                arrangement.iter().find(|(own, start, _)| (&own.name, *start) == (&it.profile, it.start))
            };
            let moved: Vec<&str> = existing
                .iter()
                .filter(|it| lies_at(it).is_none_or(|own| own.2 != it.name.as_deref()))
                .filter_map(|it| it.name.as_deref())
                .collect();
            let kept = existing.iter().filter(|it| lies_at(it).is_some()).count();
            (
                moved.iter().filter(|name| running.iter().any(|it| it == *name)).count(),
                moved.len(),
                existing.len() + arrangement.len() - 2 * kept,
            )
        };
        let mut least = None;
        if wanted.iter().map(|(profile, _)| profile.name.slices).sum::<u32>() <= most_slices {
            each_arrangement(&wanted, &mut Vec::new(), &mut |it| {
                least = Some(least.map_or(cost(it), |best| cost(it).min(best)))
            });
        }

        let binding = |name: &str| Binding { name: name.to_owned(), units: vec![format!("{name}.service")] };
        let want = Want::listed(
            wanted.iter().map(|(profile, name)| ListedInstance::of_device(&profile.name, name.map(binding))),
        );
        let plan = plan_gpu(&gpu, &want, &[]).ok();
        let outcome = plan.as_ref().map(|plan| plan.outcome()).unwrap_or_default();
        let planned: Arrangement = outcome
            .iter()
            .map(|it| (profiles.iter().find(|own| own.name == it.profile).unwrap(), it.start, it.name.as_deref()))
            .collect();
        assert_eq!(plan.as_ref().map(|_| cost(&planned)), least, "{board} {seed}: {existing:?} to {want:?}");
        let Some(plan) = plan else { continue };
        let changes =
            plan.steps.iter().filter(|step| matches!(step, Step::CreateInstance { .. } | Step::DestroyInstance { .. }));
        assert_eq!((changes.count(), &plan.blockers[..]), (least.unwrap().2, &[][..]));
        plan.steps.iter().for_each(|step| assert!(sim.accepts(step), "{board} {seed}: {step}"));
        assert_eq!(differences(&sim.gpu(), &want), [""; 0]);
        let is_wanted_as_it_is = |it: &PlacedInstance| {
            want.listed_as(it.name.as_deref().unwrap()).is_some_and(|own| own.profile == it.profile)
        };
        forced_moves +=
            plan.instances.iter().filter(|it| it.fate == Fate::Removed && is_wanted_as_it_is(&it.instance)).count();
    }
    assert!(forced_moves > 20, "{forced_moves}");
}
