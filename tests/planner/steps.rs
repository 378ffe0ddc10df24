//! The steps of a plan, their order, and who is in their way.

use migd::gpu::sim::machine::{Host, UserKind};
use migd::model::{Fate, GpuPlan, Want};
use migd::plan::plan_gpu;

use crate::support::{RTX, Sim, counts, devices, mig_boards, placed, steps};

fn blockers(plan: &GpuPlan) -> Vec<String> {
    plan.blockers.iter().map(ToString::to_string).collect()
}

#[test]
fn destroys_come_first_and_the_widest_compute_instance_is_made_first() {
    let plan = Sim::with("H100", "1g.10gb@0 2g.20gb@4").apply(&devices("1g.10gb 1c.3g.40gb 2c.3g.40gb"));
    let expected = [
        "destroy compute instance 2g.20gb at 4",
        "destroy GPU instance 2g.20gb at 4",
        "create GPU instance 3g.40gb at 4",
        "create compute instance 2c.3g.40gb at 4",
        "create compute instance 1c.3g.40gb at 4",
    ];
    assert_eq!(steps(&plan), expected);
    assert_eq!(plan.instances.iter().map(|it| it.fate).collect::<Vec<_>>(), [Fate::Kept, Fate::Removed, Fate::New]);
}

#[test]
fn a_lone_3g_leaves_room_for_a_4g() {
    assert_eq!(Sim::off("H100").apply(&devices("3g")).outcome(), placed("3g.40gb@4"));
}

#[test]
fn a_busy_compute_instance_stays_while_its_siblings_change() {
    let sim = Sim::with("A100", "3g.40gb@4=111");
    sim.occupy(4, 2, 77);
    let plan = sim.apply(&devices("1c.3g.40gb 2c.3g.40gb"));
    assert_eq!((plan.steps.len(), plan.instances[0].fate, plan.instances[0].busy), (3, Fate::Resplit, true));
    assert_eq!(plan.blockers, []);
}

#[test]
fn one_busy_instance_outweighs_any_number_of_idle_ones() {
    let sim = Sim::with("A100", "1g.10gb@0 1g.10gb@1 1g.10gb@2 1g.10gb@4");
    assert_eq!(sim.plan(&devices("3g 1g:3")).outcome()[3].start, 4);
    sim.occupy(4, 0, 77);
    let plan = sim.apply(&devices("3g 1g:3"));
    assert_eq!(plan.outcome(), placed("3g.40gb@0 1g.10gb@4 1g.10gb@5 1g.10gb@6"));
    assert_eq!(plan.blockers, []);
}

#[test]
fn only_the_fewest_busy_instances_are_named() {
    let sim = Sim::with("A100", "1g.10gb@0 1g.10gb@1 1g.10gb@5");
    [0, 1, 5].into_iter().for_each(|start| sim.occupy(start, 0, 100 + start));
    assert_eq!(blockers(&sim.apply(&devices("3g 1g:3"))), ["PID 105 on GPU 0, 1g.10gb at 5"]);
}

#[test]
fn every_user_blocks_a_mode_change() {
    let sim = Sim::with("H100", "3g.40gb@4");
    sim.occupy(4, 0, 77);
    sim.steer(|machine| machine.add_user(0, None, 78, UserKind::Compute).map(drop)).unwrap();
    let plan = sim.apply(&Want::Disabled);
    assert_eq!(blockers(&plan), ["PID 77 on GPU 0, 3g.40gb at 4", "PID 78 on GPU 0"]);
    assert_eq!(steps(&plan)[1..], ["destroy GPU instance 3g.40gb at 4", "turn MIG off"]);

    sim.steer(|machine| machine.add_user(0, None, 79, UserKind::Graphics).map(drop)).unwrap();
    assert_eq!(blockers(&sim.apply(&Want::Keep)), ["PID 79 on GPU 0"]);
}

#[test]
fn a_wrong_pending_mode_is_withdrawn_and_nothing_blocks_that() {
    let sim = Sim::with("A100", "3g.40gb@4");
    sim.occupy(4, 0, 77);
    sim.steer(|machine| machine.gpus[0].pending = false);
    let plan = sim.apply(&devices("3g"));
    assert_eq!((steps(&plan), plan.changes_mode(), plan.blockers), (vec!["turn MIG on".into()], false, vec![]));

    let sim = Sim::off("A100");
    sim.steer(|machine| machine.gpus[0].pending = true);
    assert_eq!(steps(&sim.plan(&Want::Keep)), ["turn MIG on"]);
    assert_eq!(steps(&sim.apply(&Want::Disabled)), ["turn MIG off"]);
}

#[test]
fn a_bare_instance_is_reused_removed_or_left_to_its_owner() {
    let bare = || Sim::with("A100", "2g.20gb@2=");
    assert_eq!(steps(&bare().apply(&devices("2g"))), ["create compute instance 2g.20gb at 2"]);
    assert_eq!(steps(&bare().apply(&devices(""))), ["destroy GPU instance 2g.20gb at 2"]);
    assert_eq!(bare().apply(&Want::Keep).steps, []);
}

#[test]
fn without_profiles_the_plan_is_provisional() {
    let sim = Sim::off("A100");
    sim.steer(|machine| machine.host.version = Host::R535.into());
    for want in
        [devices("9g.1gb"), Want::Balanced, Want::Fill("1g".parse().unwrap()), Want::Placed(placed("7g.80gb@0"))]
    {
        let plan = sim.plan(&want);
        assert_eq!((plan.provisional, steps(&plan)), (true, vec!["turn MIG on".into()]));
    }
    assert!(!sim.apply(&devices("")).provisional, "nothing is left to plan");
    assert_eq!(sim.apply(&Want::Balanced).outcome().len(), 4);
}

#[test]
fn placed_is_exact() {
    let sim = Sim::with("A100", "1g.10gb@0 3g.40gb@4");
    let target = placed("1g.10gb@1 2g.20gb@2= 3g.40gb@4=21");
    let plan = sim.apply(&Want::Placed(target.clone()));
    assert_eq!((plan.outcome(), plan.steps.len()), (target, 8));
}

#[test]
fn hints_yield_to_what_exists_and_stale_ones_are_ignored() {
    let hints = placed("1g.10gb@2 3g.40gb@1 9g.9gb@0");
    let outcome = |sim: Sim| plan_gpu(&sim.gpu(), &devices("1g 3g"), &hints).unwrap().outcome();
    assert_eq!(outcome(Sim::off("H100")), placed("1g.10gb@2 3g.40gb@4"));
    assert_eq!(outcome(Sim::with("H100", "1g.10gb@0")), placed("1g.10gb@0 3g.40gb@4"));
}

#[test]
fn names_without_memory_add_up_with_full_names() {
    let sim = Sim::off("A100-40GB");
    sim.apply(&devices("1g:2 1g.5gb 1g+me 1g.10gb"));
    assert_eq!(sim.gpu().mig.unwrap().devices(), counts("1g.5gb:3 1g.5gb+me 1g.10gb"));
}

#[test]
fn every_profile_of_every_board_fills_to_its_limit() {
    for board in mig_boards() {
        let sim = Sim::off(board);
        for profile in sim.gpu().mig.unwrap().profiles {
            let made = sim.apply(&Want::Fill(profile.name.clone())).outcome().len();
            assert_eq!(made as u32, profile.max_instances, "{board} {}", profile.name);
        }
    }
    Sim::off(RTX).apply(&devices("1g.24gb+me.all 1g.24gb-me 2g.48gb-me"));
    assert_eq!(
        Sim::off("A100").apply(&Want::Fill("1c.3g".parse().unwrap())).outcome(),
        placed("3g.40gb@0=111 3g.40gb@4=111")
    );
}

#[test]
fn a30_is_planned_right_whatever_limits_the_driver_reports() {
    for misreported in [0, 1, 7] {
        let mut gpu = Sim::off("A30").gpu();
        gpu.mig.as_mut().unwrap().profiles.iter_mut().for_each(|profile| profile.max_instances = misreported);
        for (profile, most) in [("1g.6gb", 4), ("2g.12gb", 2), ("1g.6gb+me", 1)] {
            assert_eq!(plan_gpu(&gpu, &Want::Fill(profile.parse().unwrap()), &[]).unwrap().outcome().len(), most);
        }
    }
}
