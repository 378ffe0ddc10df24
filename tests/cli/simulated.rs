//! Each command's everyday use, on `--simulate`.

use serde_json::json;

use crate::harness::{FIXTURES, Simulated, Target};

#[test]
fn a_config_map_is_planned_applied_asserted_and_undone() {
    let host = Simulated::new("8xA100-80GB");
    let research = "-f dgx-configmap.yaml -c research";
    assert_eq!(host.run(&format!("plan {research} --json")).exits(0).json()["changes"], true);
    host.run(&format!("assert {research}")).exits(1).prints("research is not in place on GPU 0-7");

    let applied = host.run(&format!("apply {research}")).exits(0).prints("Applied research").prints("|+7g.80gb");
    applied.prints("4 x 7g.80gb, 4 x 3g.40gb, 6 x 2g.20gb, 2 x 1g.10gb").prints("set-instances ").prints("Outage");
    assert_eq!(host.run(&format!("assert {research} --json")).exits(0).json()["matches"], true);
    host.run("wait").exits(0).prints("ready");

    let again = host.run(&format!("apply {research} --json")).exits(0).json();
    assert_eq!(
        (&again["result"], &again["changed"], &again["driver_changes"]),
        (&json!("unchanged"), &json!(false), &json!(0))
    );

    host.run("apply all-disabled").exits(0).prints("MIG on -> off");
    host.run(&format!("assert {research} --mode-only")).exits(1);
}

#[test]
fn an_inline_layout_touches_only_the_named_gpus() {
    let host = Simulated::new("2xH100-80GB,A30-24GB");
    let address = host.run("status --json").json()["gpus"][2]["address"].as_str().unwrap().to_owned();
    host.run(&format!("apply 2g,1g:2 --gpu 0,{address}")).exits(0);
    let gpus = &host.run("status --json").exits(0).json()["gpus"];
    assert_eq!(gpus[0]["devices"], json!({"2g.20gb": 1, "1g.10gb": 2}));
    assert_eq!((&gpus[1]["mig"]["enabled"], &gpus[1]["layout"]), (&json!(false), &json!(null)));
    assert_eq!(gpus[2]["devices"], json!({"2g.12gb": 1, "1g.6gb": 2}));
}

#[test]
fn a_file_comes_from_standard_input_and_other_names_fall_through() {
    let host = Simulated::new("A30-24GB");
    let file = "mig-configs: {halves: [{devices: all, mig-enabled: true, mig-devices: {2g.12gb: 2}}]}";
    assert_eq!(host.feed("apply -f - --json", file).exits(0).json()["layout"], "halves");
    assert_eq!(host.feed("apply -f - all-1g.6gb --json", file).exits(0).json()["devices"], json!({"1g.6gb": 4}));
    host.feed("layouts -f -", file).exits(0).prints("2 x 2g.12gb");
}

#[test]
fn a_broken_layout_does_not_fall_through_to_the_generated_one_of_its_name() {
    let host = Simulated::new("A30");
    let folder = host.home.path().join("migd/simulate/a30/etc/migd/layouts.d");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("10.yaml"), "mig-configs: {all-balanced: [{devices: all, mig-enable: true}]}").unwrap();
    host.run("apply all-balanced").exits(2).complains("10.yaml:1:").complains("mig-enabled");
    std::fs::write(folder.join("10.yaml"), "mig-configs: {all-balanced: [").unwrap();
    host.run("apply all-balanced").exits(2).complains("10.yaml:1:");
    host.run("plan all-1g").exits(0);
    host.run("plan --all").exits(2).prints("refused  all-balanced");
    std::fs::write(folder.join("20.yaml"), "mig-configs: {all-balanced: [{devices: all, mig-enabled: no}]}").unwrap();
    assert_eq!(host.run("apply all-balanced --json").exits(0).json()["devices"], json!({}));
}

#[test]
fn simulated_gpus_of_format_version_1_keep_their_instances() {
    let host = Simulated::new("A30");
    let folder = host.home.path().join("migd/simulate/a30");
    std::fs::create_dir_all(&folder).unwrap();
    let stored = std::fs::read_to_string(format!("{FIXTURES}/formats/v1/gpus.json")).unwrap();
    // No instance outlives the boot that made it.
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    std::fs::write(folder.join("gpus.json"), stored.replace("BOOT-ID", boot_id.trim())).unwrap();
    assert_eq!(host.run("status --json").exits(0).json()["gpus"][0]["devices"], json!({"2g.12gb": 1, "1g.6gb": 2}));
}

#[test]
fn no_persist_and_mode_only_do_less() {
    let host = Simulated::new("H100-80GB");
    assert_eq!(host.run("apply all-balanced -m --no-persist --json").exits(0).json()["devices"], json!({}));
    let status = host.run("status --json").exits(0).json();
    assert_eq!((&status["state"], &status["gpus"][0]["mig"]["enabled"]), (&json!("unmanaged"), &json!(true)));
}

#[test]
fn a_mode_only_choice_does_not_go_by_the_layouts_name() {
    let host = Simulated::new("H100-80GB");
    host.run("apply all-balanced -m").exits(0);
    assert_eq!(host.run("status --json").json()["layout"], "all-balanced (mode only)");
}

#[test]
fn a_filter_finds_a_product_by_its_words_and_refuses_half_an_id() {
    let host = Simulated::new("A100-80GB,A100-40GB");
    let plan = |filter: &str| {
        let entry = format!("{{devices: all, device-filter: '{filter}', mig-enabled: true, mig-devices: {{}}}}");
        host.feed("plan -f - --json", &format!("mig-configs: {{a: [{entry}]}}"))
    };
    for filter in ["A100-80GB", "NVIDIA-A100-SXM4-80GB", "a100 80gb"] {
        let gpus = &plan(filter).exits(0).json()["gpus"];
        assert_eq!((gpus.as_array().unwrap().len(), &gpus[0]["index"]), (1, &json!(0)));
    }
    for filter in ["0x20B210D", "0x10DE20B2", "0x20B210DE:0x1463"] {
        plan(filter).exits(2).prints("PCI id");
    }
}

#[test]
fn no_file_passes_by_losing_its_layouts() {
    let host = Simulated::new("H100-80GB");
    host.feed("plan -f - --all", "mig-configs:\n").exits(2).complains("no layouts");
    let off = "[{devices: all, mig-enabled: false}]";
    let outdented = format!("mig-configs:\n  a: {off}\nall-balanced: &b {off}\n");
    host.feed("plan -f - all-balanced", &outdented).exits(2).complains(":3:1:");
    let misspelt = format!("data:\n  a: |\n    mig-configs: {{a: {off}}}\n  b: |\n    mig-config: {{all-1g: {off}}}\n");
    host.feed("plan -f - all-1g", &misspelt).exits(2).complains("mig-configs");
}

#[test]
fn a_digest_binds_an_apply_to_its_plan() {
    let host = Simulated::new("H100-80GB");
    let digest = || host.run("plan all-1g --json").json()["digest"].as_str().unwrap().to_owned();
    let stale = digest();
    host.run("apply all-balanced").exits(0);
    assert_eq!(
        host.run(&format!("apply all-1g --expect-plan {stale} --json")).exits(2).json()["error"]["kind"],
        "PlanChanged"
    );
    host.run(&format!("apply all-1g --expect-plan {}", digest())).exits(0);
}

#[test]
fn plan_all_judges_every_layout_in_a_file() {
    Simulated::new("8xA100-80GB").run("plan -f dgx-configmap.yaml --all").exits(0).prints("2 of 2 layouts");
    let smaller = Simulated::new("8xA100-40GB");
    smaller
        .run("plan -f dgx-configmap.yaml --all")
        .exits(2)
        .prints("ok       all-disabled")
        .prints("refused  research");
    let checked = smaller.run("plan -f dgx-configmap.yaml --all --json").exits(2).json();
    assert_eq!((&checked["valid"], &checked["layouts"][1]["plan"]), (&json!(false), &json!(null)));
    assert_eq!(smaller.run("plan --all --json").exits(0).json()["valid"], true);
}

#[test]
fn profiles_say_what_still_fits() {
    let host = Simulated::new("2xH100-80GB");
    host.run("apply 4g --gpu 1").exits(0);
    let gpus = &host.run("profiles --gpu 1 --json").exits(0).json()["gpus"];
    assert_eq!(gpus.as_array().unwrap().len(), 1);
    assert_eq!((&gpus[0]["room"]["3g.40gb"], &gpus[0]["room"]["1g.10gb"]), (&json!(1), &json!(3)));
    host.run("profiles --gpu 5").exits(2).complains("no GPU 5");
}

#[test]
fn history_keeps_jobs_and_forget_keeps_instances() {
    let host = Simulated::new("A30-24GB");
    host.run("apply all-balanced").exits(0);
    let id = host.run("apply all-1g --json").json()["id"].clone();
    let jobs = &host.run("history -n 1 --json").exits(0).json()["jobs"];
    assert_eq!((jobs.as_array().unwrap().len(), &jobs[0]["id"]), (1, &id));
    host.run(&format!("history {id}")).exits(0).prints("4 x 1g.6gb");
    host.run("history 99").exits(2).complains("no job 99");

    host.run("forget").exits(0);
    host.run("reset-failed").exits(0);
    let status = host.run("status --json").exits(0).json();
    assert_eq!((&status["state"], &status["gpus"][0]["devices"]), (&json!("unmanaged"), &json!({"1g.6gb": 4})));
}

#[test]
fn simulated_gpus_that_a_later_release_stored_are_not_replaced() {
    let host = Simulated::new("H100");
    host.run("status").exits(0);
    let file = host.home.path().join("migd/simulate/h100/gpus.json");
    std::fs::write(&file, r#"{"version": 2}"#).unwrap();
    host.run("apply all-1g").exits(2).complains("newer migd");
    assert_eq!(std::fs::read_to_string(file).unwrap(), r#"{"version": 2}"#);
}
