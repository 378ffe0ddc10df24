//! `differences`, which stands behind every reported success.

use migd::model::Want;
use migd::plan::differences;

use crate::support::{Sim, devices, placed};

#[test]
fn counts_and_bare_instances() {
    let gpu = Sim::with("A100", "1g.10gb@0 2g.20gb@2= 3g.40gb@4=21").gpu();
    let bare = "GPU instance 2g.20gb at 2 has no compute instance";
    assert_eq!(differences(&gpu, &devices("1g 1c.3g 2c.3g 7g:0")), [bare]);
    assert_eq!(
        differences(&gpu, &devices("1g:2 2c.3g")),
        ["1g.10gb: found 1, wanted 2", "1c.3g.40gb: found 1, wanted 0", bare]
    );
    assert_eq!(differences(&gpu, &Want::Keep), [""; 0]);
    assert!(differences(&gpu, &devices("2g.10gb"))[0].contains("no profile 2g.10gb"));
}

#[test]
fn mig_on_with_no_instances_is_not_a_filled_gpu() {
    let gpu = Sim::with("A30", "").gpu();
    assert_eq!(differences(&gpu, &Want::Fill("1g".parse().unwrap())), ["1g.6gb: found 0, wanted 4"]);
    assert_eq!(differences(&gpu, &Want::Balanced), ["1g.6gb: found 0, wanted 2", "2g.12gb: found 0, wanted 1"]);
}

#[test]
fn both_the_current_and_the_pending_mode_count() {
    for (enabled, pending, want, expected) in [
        (false, false, Want::Keep, "MIG is off and should be on"),
        (false, true, devices("1g"), "MIG is off and should be on; the change waits for a reset or reboot"),
        (true, false, Want::Keep, "MIG is on, but will turn off at the next reset or reboot"),
        (false, true, Want::Disabled, "MIG is off, but will turn on at the next reset or reboot"),
        (true, true, Want::Disabled, "MIG is on and should be off"),
    ] {
        let sim = Sim::off("A100");
        sim.steer(|machine| (machine.gpus[0].enabled, machine.gpus[0].pending) = (enabled, pending));
        assert_eq!(differences(&sim.gpu(), &want), [expected]);
    }
}

#[test]
fn placed_instances_must_be_where_they_were() {
    let gpu = Sim::with("A100", "1g.10gb@0 3g.40gb@4=").gpu();
    let expected = [
        "1g.10gb at 1 is missing",
        "3g.40gb at 4 holds no compute instance and should hold 2c + 1c",
        "1g.10gb at 0 should not exist",
    ];
    assert_eq!(differences(&gpu, &Want::Placed(placed("1g.10gb@1 3g.40gb@4=12"))), expected);
}

#[test]
fn a_gpu_without_mig_matches_only_mig_off() {
    let gpu = Sim::off("T4").gpu();
    assert_eq!((differences(&gpu, &Want::Disabled).len(), differences(&gpu, &Want::Keep).len()), (0, 1));
}
