//! What a refusal tells the operator.

use migd::model::{FaultKind, Want};

use crate::support::{RTX, Sim, devices, placed};

#[track_caller]
fn assert_refused(board: &str, want: Want, kind: FaultKind, words: &str) {
    let fault = Sim::off(board).refusal(&want);
    assert_eq!(fault.kind, kind, "{fault}");
    assert!(fault.message.starts_with("GPU 0 (") && fault.message.contains(words), "{fault}");
}

#[test]
fn a_misfit_names_the_gpu_the_resource_and_the_nearest_sets() {
    assert_eq!(
        Sim::off("A100-40GB").refusal(&devices("1g.10gb:4 1g.5gb:3")).message,
        "GPU 0 (NVIDIA A100-SXM4-40GB, 0000:07:00.0): 1g.10gb:4,1g.5gb:3 does not fit: it needs 11 memory slices and the \
         GPU has 8. Nearest that fit: 1g.10gb:2,1g.5gb:3; or 1g.10gb:4"
    );
}

#[test]
fn each_resource_is_named() {
    for (board, set, words) in [
        ("H100", "1g:8", "needs 8 compute slices and the GPU has 7. Nearest that fit: 1g.10gb:7"),
        ("H100", "2c.3g:3", "needs 9 compute slices"),
        ("H100", "3g:2 1g", "needs 9 memory slices"),
        ("GB200", "1g+me:2", "needs 2 GPU instances of 1g.23gb+me and the limit is 1"),
        (RTX, "1g+me.all 1g", "needs 5 decoders and the GPU has 4"),
        ("A30", "1g+me 2g+me", "needs 2 JPEG engines"),
        ("H100", "1g:4294967295 1g.10gb:4294967295 1c.7g:4294967295", "compute slices and the GPU has 7"),
    ] {
        assert_refused(board, devices(set), FaultKind::DoesNotFit, words);
    }
}

#[test]
fn a_set_within_every_total_can_still_have_no_placement() {
    let mut gpu = Sim::off("A100").gpu();
    let profiles = &mut gpu.mig.as_mut().unwrap().profiles;
    profiles.iter_mut().find(|profile| profile.name.slices == 3).unwrap().placements.pop();
    let fault = migd::plan::plan_gpu(&gpu, &devices("4g 3g"), &[]).unwrap_err();
    assert!(fault.message.contains("(4g.40gb starts at 0, 3g.40gb starts at 0)"), "{fault}");
}

#[test]
fn an_unknown_profile_suggests_this_boards_name() {
    for (board, set, words) in [
        ("A100", "2g.10gb", "no profile 2g.10gb; did you mean 2g.20gb? It offers 1g.10gb, 1g.10gb+me, "),
        ("A100", "7g.79gb", "did you mean 7g.80gb?"),
        ("A100", "1g.5gb+me", "did you mean 1g.10gb+me?"),
        ("A100", "1c.3g.20gb", "did you mean 1c.3g.40gb?"),
        ("A100", "1g.10gb+gfx", "did you mean 1g.10gb?"),
        ("A30", "3g", "no profile 3g. It offers 1g.6gb"),
        ("A100", "3c.4g", "offers 1c.4g.40gb, 2c.4g.40gb, 4g.40gb"),
        ("T4", "1g", "does not support MIG"),
    ] {
        assert_refused(board, devices(set), FaultKind::InvalidLayout, words);
    }
}

#[test]
fn impossible_placements_are_refused() {
    for (instances, words) in [
        ("3g.40gb@1", "is not a placement"),
        ("3g.40gb@0 1g.10gb@3", "1g.10gb at 3 does not fit beside"),
        ("3g.40gb@0=22", "cannot hold"),
        ("3g.40gb@0=0", "cannot hold"),
        ("1g.10gb+me@0 1g.10gb+me@1", "limit of 1"),
    ] {
        assert_refused("A100", Want::Placed(placed(instances)), FaultKind::DoesNotFit, words);
    }
}
