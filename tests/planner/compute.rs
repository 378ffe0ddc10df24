//! Compute instances on the driver's own placements.

use migd::model::{Counts, FaultKind, Step, Want};
use migd::plan::{plan_gpu, warnings};

use crate::support::{Sim, devices};

/// Every list of widths, widest first, that adds up to at most `slices`.
fn splits(slices: u32, widest: u32) -> Vec<Vec<u32>> {
    let with = |width| splits(slices - width, width).into_iter().map(move |rest| [vec![width], rest].concat());
    (1..=widest.min(slices)).flat_map(with).chain([Vec::new()]).collect()
}

fn want(split: &[u32]) -> Want {
    let mut counts = Counts::new();
    split.iter().for_each(|width| *counts.entry(format!("{width}c.7g.80gb").parse().unwrap()).or_default() += 1);
    Want::Devices(counts)
}

/// Makes the compute instances in this order. `None` if the simulator refuses one.
fn split_gpu(board: &str, split: &[u32]) -> Option<Sim> {
    let sim = Sim::off(board);
    sim.steer(|machine| machine.create(0, "7g.80gb", None, Some(split))).ok().map(|()| sim)
}

#[test]
fn every_resplit_works_and_blocks_on_a_job_only_if_the_simulator_has_no_room_beside_it() {
    let all: Vec<Vec<u32>> = splits(7, 4).into_iter().filter(|split| !split.is_empty()).collect();
    let mut cases = 0;
    for board in ["H100", "A100"] {
        let possible: Vec<&Vec<u32>> = all.iter().filter(|split| split_gpu(board, split).is_some()).collect();
        for (from, to) in possible.iter().flat_map(|from| possible.iter().map(move |to| (*from, *to))) {
            let busy = cases % from.len();
            let [sim, other] = [(); 2].map(|()| split_gpu(board, from).unwrap());
            sim.occupy(0, busy, 7);
            let blocked = !sim.apply(&want(to)).blockers.is_empty();

            // The simulator's verdict on the same widths, made widest first beside the busy instance alone.
            other.steer(|machine| machine.gpus[0].instances[0].compute.retain(|it| it.id as usize == busy));
            let mut rest = to.clone();
            let stays = rest.iter().position(|width| *width == from[busy]).map(|at| rest.remove(at)).is_some();
            let create = |width| Step::CreateCompute {
                profile: format!("{width}c.7g.80gb").parse().unwrap(),
                start: 0,
                compute_profile: None,
            };
            let has_room = stays && rest.into_iter().all(|width| other.accepts(&create(width)));
            assert_eq!(blocked, !has_room, "{board}: {from:?} with {busy} busy, to {to:?}");
            cases += 1;
        }
    }
    assert!(cases > 2000, "{cases}");
}

#[test]
fn an_unaligned_split_is_refused_where_the_driver_says_so_and_only_doubted_elsewhere() {
    let unaligned = devices("3c.7g.80gb:2 1c.7g.80gb");
    let refusal = split_gpu("H100", &[7]).unwrap().refusal(&unaligned);
    assert!(refusal.kind == FaultKind::DoesNotFit && refusal.message.contains("3c.7g.80gb at 0:4, 4:4"), "{refusal}");
    split_gpu("A100", &[7]).unwrap().apply(&unaligned);

    for (board, split) in splits(7, 4).iter().flat_map(|split| [("H100", split), ("A100", split)]) {
        let gpu = Sim::off(board).gpu();
        let doubts = warnings(&gpu, &plan_gpu(&gpu, &want(split), &[]).unwrap());
        assert_eq!(doubts.is_empty(), split_gpu(board, split).is_some(), "{board} {split:?}: {doubts:?}");
    }
}
