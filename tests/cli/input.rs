//! Input as people have it: profile ids, Helm values inside other documents, and other tools' files.

use serde_json::json;

use crate::harness::{Simulated, Target};

#[test]
fn a_profile_id_works_in_a_layout_and_each_gpu_reads_it_its_own_way() {
    let host = Simulated::new("A100-40GB,H100-80GB");
    let devices = |gpu: usize| host.run("status --json").exits(0).json()["gpus"][gpu]["devices"].clone();
    host.run("apply 9,14,19").exits(0);
    assert_eq!(devices(0), json!({"1g.5gb": 1, "2g.10gb": 1, "3g.20gb": 1}));
    assert_eq!(devices(1), json!({"1g.10gb": 1, "2g.20gb": 1, "3g.40gb": 1}));
    host.run("assert 3g,2g,1g").exits(0);
    host.run("add 1g --gpu 1").exits(0);
    host.run("remove 2g --gpu 1").exits(0);
    assert_eq!(devices(1), json!({"1g.10gb": 2, "3g.40gb": 1}));
    host.run("add 4g --gpu 1").exits(2).complains("no room");
    assert_eq!(host.run("export -o env --profile 19").exits(0).out.lines().count(), 3);
    host.run("plan 19:0,14:2").exits(2).complains("reads a placement");
    host.run("plan 77").exits(2).complains("no profile with the id 77").complains("9 (3g.20gb)");

    let entry = |keys: &str| format!("mig-configs: {{a: [{{devices: all, mig-enabled: true, {keys}}}]}}");
    host.feed("apply -f -", &entry("mig-devices: {19: 2, '9': 1}")).exits(0);
    assert_eq!(devices(0), json!({"1g.5gb": 2, "3g.20gb": 1}));
    host.feed("apply -f -", &entry("mig-instances: [{profile: 9, start: 4}], on-demand: true")).exits(0);
    assert_eq!(devices(0), json!({"3g.20gb": 1}));
    assert_eq!(host.run("reapply --json").exits(0).json()["result"], "unchanged");
    assert_eq!(host.run("acquire 2g --gpu 1 --json").exits(0).json()["profile"], "2g.20gb");
}

#[test]
fn helm_values_are_found_as_text_inside_another_document() {
    let host = Simulated::new("2xA100");
    host.run("plan -f argo-values-as-text.yaml --all").exits(0).prints("halves");
    let values = |count: &str| {
        let layouts = format!("mig-configs:\n  a: [{{devices: all, mig-enabled: true, mig-devices: {{3g: {count}}}}}]");
        json!({"migManager": {"config": {"data": {"config.yaml": layouts}}}}).to_string()
    };
    for holder in [
        json!({"kind": "HelmChart", "spec": {"valuesContent": values("2")}}),
        json!({"kind": "ConfigMap", "data": {"values.yaml": values("2")}}),
        json!({"helm_release": {"values": ["driver: {enabled: false}", values("2")]}}),
    ] {
        host.feed("plan -f -", &holder.to_string()).exits(0).prints("create 4 instances");
    }
    let broken = include_str!("../fixtures/argo-values-as-text.yaml").replace("mig-enabled", "mig-enable");
    host.feed("plan -f -", &broken).exits(2).complains(":13:43:").complains("did you mean");
}

#[test]
fn another_tools_file_is_named_with_what_to_write_instead() {
    let host = Simulated::new("A100-40GB");
    for (text, name, advice) in [
        (
            "apiVersion: resource.k8s.io/v1\nkind: ResourceClaim\nspec: {selector: \"profile == '1g.5gb'\"}\n",
            "DRA claim",
            "migctl apply all-1g.5gb",
        ),
        ("metadata:\n  annotations:\n    nos.nebuly.com/spec-gpu-0-2g.10gb: '3'\n", "for nos", "2g.10gb:2 --gpu 0"),
        (
            "[settings.kubelet-device-plugins.nvidia.mig.profile]\n\"a100.40gb\" = \"3g.20gb\"\n",
            "Bottlerocket's settings",
            "migctl apply all-3g.20gb",
        ),
        ("version: v1\nflags:\n  migStrategy: mixed\n", "NVIDIA's device plugin", "migctl apply all-1g"),
    ] {
        host.feed("plan -f -", text).exits(2).complains(name).complains(advice);
    }
    host.feed("plan -f -", &host.run("report").exits(0).out).exits(2).complains("--simulate @FILE");
}

#[test]
fn the_variables_are_narrowed_by_gpu_and_by_profile() {
    let host = Simulated::new("2xH100");
    host.run("apply 3g,1g:2").exits(0);
    let count = |flags: &str| host.run(&format!("export -o env {flags}")).exits(0).out.lines().count();
    let cases = ["", "--gpu 1", "--profile 1g", "--gpu 0 --profile 3g.40gb", "--profile 3g,1g.10gb"];
    assert_eq!(cases.map(count), [6, 3, 4, 1, 6]);
    host.run("export -o env --profile 7g").exits(2).complains("1g.10gb, 3g.40gb");
    host.run("export -o env --gpu 5").exits(2).complains("no GPU 5");
    host.run("export --gpu 0").exits(2).complains("-o env");
}
