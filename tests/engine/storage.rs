//! The order of writes, and disks that fail.

use std::io::ErrorKind;

use migd::gpu::sim::machine::Passthrough;
use migd::model::{FaultKind, HostState, JobResult, ProcessId, Request};
use migd::store::{Choice, FollowedLabel, Reboots, State};

use crate::world::*;

const CHOICE: &str = "/etc/migd/selected.toml";

#[test]
fn a_file_is_written_synced_renamed_and_its_folder_synced() {
    let world = World::with("A30", "4g");
    world.save_choice(world.saved().as_ref());
    let expected = [
        "disk write /etc/migd/.selected.toml.new",
        "disk sync /etc/migd/.selected.toml.new",
        "disk rename /etc/migd/selected.toml",
        "disk sync /etc/migd",
    ];
    assert_eq!(world.trace.only(&["disk"])[..4], expected);
}

#[test]
fn a_power_cut_leaves_the_old_file_or_the_new_and_a_finished_write_lasts() {
    let any = World::with("A30", "4g").saved().unwrap();
    let named = |name: &str| Some(Choice { layout: name.into(), ..any.clone() });
    for (old, new) in [(None, named("new")), (named("old"), named("new")), (named("old"), None)] {
        for loss in [Loss::Everything, Loss::Data, Loss::Nothing] {
            for point in 0..8 {
                let world = World::new("A30");
                world.save_choice(old.as_ref());
                world.trace.kill_before("disk", point);
                let finished = world.trace.unless_killed(|| world.save_choice(new.as_ref())).is_some();
                world.disk.power_cut(loss);
                assert!(world.saved() == new || (!finished && world.saved() == old), "{loss:?} at {point}");
            }
        }
    }
}

#[test]
fn the_intent_is_durable_before_the_first_stop_and_the_guard_before_the_reboot() {
    let world = World::new("A100");
    world.pass_through(Passthrough::default());
    let outside = world.clone();
    world.trace.before("stop", 0, move || {
        outside.disk.power_cut(Loss::Everything);
        let intent = outside.store().load::<State>().value.running.unwrap();
        assert_eq!((intent.stopped.len(), intent.old.len(), intent.target.len()), (2, 1, 1));
    });
    let outside = world.clone();
    world.trace.before("reboot", 0, move || {
        outside.disk.power_cut(Loss::Everything);
        assert_eq!(outside.store().load::<Reboots>().value.spent.len(), 1);
    });
    world.expect(&Request::new("7g"), JobResult::Rebooting);
}

#[test]
fn a_full_or_read_only_disk_refuses_the_job_but_does_not_cost_the_layout_at_boot() {
    for folder in ["/etc", "/var"] {
        for kind in [ErrorKind::StorageFull, ErrorKind::ReadOnlyFilesystem] {
            let world = World::with("H100", "7g");
            world.disk.break_folder(folder, kind);
            let fault = world.refusal(&Request::new("3g"));
            assert_eq!(fault.kind, FaultKind::Storage);
            assert_says(fault, &[folder]);
            world.reboot();
            assert_eq!((world.hardware(), world.state()), (vec!["7g.80gb@0".into()], HostState::Ready));
            world.disk.mend();
            world.apply("3g");
        }
    }
}

#[test]
fn whichever_disk_operation_fails_the_result_is_true_and_lasts() {
    let counted = World::with("A30", "4g");
    counted.apply("2g:2");
    for point in 0..counted.trace.count("disk") {
        let world = World::with("A30", "4g");
        let disk = world.disk.clone();
        world.trace.before("disk", point, move || disk.fail_next());
        let applied = world.submit(&Request::new("2g:2")).is_ok_and(|report| report.result == JobResult::Applied);
        let expected = [if applied { "2g.12gb@0 2g.12gb@2" } else { "4g.24gb@0" }];
        assert_eq!(world.hardware(), expected, "operation {point}");
        world.assert_clients_run();
        world.reboot();
        assert_eq!(world.hardware(), expected, "operation {point}");
    }
}

#[test]
fn a_damaged_choice_is_reported_and_never_overwritten_unasked() {
    for text in ["layout = ", ""] {
        let world = World::new("H100");
        world.disk.put(CHOICE, text);
        assert_says(world.submit(&Request::new("7g")).unwrap_err(), &[CHOICE, "migctl forget"]);
        assert_eq!(world.reboot().unwrap().result, JobResult::Failed);
        assert_eq!((world.trace.count("gpu"), world.disk.text(CHOICE).unwrap()), (0, text.to_owned()));
        world.engine().forget(&[], "test").unwrap();
        assert_eq!(world.state(), HostState::Unmanaged);
    }
}

#[test]
fn damaged_state_files_do_not_cost_the_layout_and_reset_failed_discards_them() {
    for file in ["intent.json", "history.json", "reboot-guard.json"] {
        let world = World::with("H100", "7g");
        world.disk.put(&format!("/var/lib/migd/{file}"), "\0\0\0");
        world.reboot();
        assert_eq!(world.hardware(), ["7g.80gb@0"], "{file}");
        world.engine().reset_failed("test").unwrap();
        world.apply("3g");
    }
}

#[test]
fn a_history_of_a_later_version_is_kept_and_job_ids_still_rise() {
    let world = World::with("H100", "7g");
    world.disk.put("/var/lib/migd/history.json", r#"{"version": 99}"#);
    let (first, second) = (world.apply("3g"), world.apply("4g"));
    assert_eq!((first.id, second.id), (2, 3));
    assert_says(second.warnings.concat(), &["format version 99"]);
    assert_eq!(world.disk.text("/var/lib/migd/history.json").unwrap(), r#"{"version": 99}"#);
}

#[test]
fn a_file_of_a_later_version_is_never_replaced_or_removed() {
    let lasting =
        ["intent", "history", "reboot-guard", "undo", "leases"].map(|name| format!("/var/lib/migd/{name}.json"));
    let of_this_boot = ["intent", "history", "ledger", "followed-label"].map(|name| format!("/run/migd/{name}.json"));
    for file in lasting.iter().chain(&of_this_boot).map(String::as_str).chain([CHOICE]) {
        // A later version may give any other key another type.
        let text = if file == CHOICE { "version = 99\nunsaved = 1" } else { r#"{"version": 99, "unsaved": 1}"# };
        let world = World::with("2xH100", "all-on-demand");
        world.disk.put(file, text);
        let label =
            FollowedLabel { node: "gpu-7".into(), layout: "7g".into(), process: ProcessId { pid: 1, start_time: 1 } };
        let requests: [&dyn Fn(); 9] = [
            &|| _ = world.acquire(7, named("1g", "infer")),
            &|| _ = world.release(7, "infer"),
            &|| _ = world.store().set_followed_label(Some(label.clone())),
            &|| _ = world.submit(&Request::new("7g")),
            &|| _ = world.submit(&undo()),
            &|| _ = world.engine().forget(&[], "test"),
            &|| _ = world.engine().reset_failed("test"),
            &|| _ = world.engine().boot(),
            &|| {
                world.disk.break_folder("/var/lib/migd", ErrorKind::StorageFull);
                _ = world.engine().boot();
            },
        ];
        for (number, request) in requests.iter().enumerate() {
            request();
            assert_eq!(world.disk.text(file).as_deref(), Some(text), "{file}, after request {number}");
        }
    }
}

#[test]
fn a_choice_of_a_later_version_refuses_each_request_and_asks_for_a_newer_migd() {
    let world = World::new("H100");
    world.disk.put(CHOICE, "version = 99");
    assert_says(world.submit(&Request::new("7g")).unwrap_err(), &[CHOICE, "newer migd"]);
    assert_says(world.engine().forget(&[], "test").unwrap_err(), &[CHOICE, "newer migd"]);
    assert_eq!((world.reboot().unwrap().result, world.trace.count("gpu")), (JobResult::Failed, 0));
}
