//! Two compute profiles of one width: whichever an instance has, it gets back.

use serde_json::json;

use crate::harness::Target;
use crate::support::Sim;

fn compute_profile(sim: &Sim) -> u64 {
    sim.show()["gpus"][0]["instances"][0]["compute"][0]["profile_id"].as_u64().unwrap()
}

fn placed(instance: &str) -> String {
    format!("mig-configs: {{a: [{{devices: all, mig-enabled: true, mig-instances: [{{start: 0, {instance}}}]}}]}}")
}

/// `usual` is an instance of a layout, and `counts` an inline layout that it satisfies.
fn survives_every_way_back(sim: &Sim, usual: &str, counts: &str, [first, second]: [u64; 2]) {
    let checkpoint = sim.root().join("checkpoint.json").display().to_string();
    sim.feed("apply -f -", &placed(&format!("{usual}, compute-profile: {second}"))).exits(0);
    sim.run(&format!("checkpoint -f {checkpoint}")).exits(0);
    sim.feed("assert -f -", &placed(usual)).exits(1).prints("split anew");
    assert_eq!(compute_profile(sim), second);

    sim.ctl("fault create-ci fail nth=2");
    sim.run("apply all-3g").exits(4);
    assert_eq!(compute_profile(sim), second, "after a rollback");

    for way_back in ["undo", &format!("restore -f {checkpoint}")] {
        sim.feed("apply -f -", &placed(usual)).exits(0);
        assert_eq!(compute_profile(sim), first);
        sim.run(way_back).exits(0);
        assert_eq!(compute_profile(sim), second, "after {way_back}");
    }

    sim.ctl("busy 0 at=0");
    sim.run(&format!("apply {counts}")).exits(0);
    assert_eq!(compute_profile(sim), second, "after a layout of counts");
}

#[test]
fn the_whole_gpu_profile_for_nvlink_comes_back() {
    let sim = Sim::new("H100");
    let offer = |id| json!({"id": id, "slices": 7, "max_instances": 1, "sms": 132, "placements": [[0, 8]]});
    sim.ctl(&format!("profile 0 7g.80gb compute={}", json!([offer(4), offer(8)])));
    survives_every_way_back(&sim, "profile: 7g", "7g", [4, 8]);
}

#[test]
fn the_one_slice_profile_with_more_sms_comes_back() {
    survives_every_way_back(&Sim::new("H100"), "profile: 2g, compute: [1]", "1c.2g,3g", [0, 7]);
}
