//! Files as people write them give the clean file's result.

use migd::config::{Document, Format, parse_inline, render};
use migd::model::{Entry, Filter, GpuRef, Layout, PciAddress, PlacedInstance, Selector, Want};

use crate::{DGX, counts, indented, only, with_entry};

const CLEAN: &str = "\
version: v1
mig-configs:
  a:
  - device-filter: \"0x20B210DE\"
    devices: [7]
    mig-enabled: true
    mig-devices:
      1g.10gb: 4
      3g.40gb: 1
";

const JSON: &str = r#"{"version":"v1","mig-configs":{"a":[{"device-filter":"0x20B210DE","devices":[7],"mig-enabled":true,"mig-devices":{"1g.10gb":4,"3g.40gb":1}}]}}"#;

const TOML: &str = r#"# site: "north"
version = "v1"
[[mig-configs.a]]
device-filter = 0x20B2_10DE
devices = [7]
mig-enabled = true
mig-devices = { "1g.10gb" = 4, "3g.40gb" = 1 }
"#;

fn clean() -> Layout {
    let filters = vec![Filter::PciId { device: 0x20B2_10DE, subsystem: None }];
    let selector = Selector { devices: Some(vec![GpuRef::Index(7)]), filters };
    let want = Want::Devices(counts(&[("1g.10gb", 4), ("3g.40gb", 1)]));
    Layout { name: "a".into(), entries: vec![Entry { selector, want }] }
}

#[track_caller]
fn is_clean(text: &str) {
    assert_eq!(only(text), clean(), "{text}");
}

#[test]
fn every_syntax_with_any_line_ending_and_a_byte_order_mark() {
    let pretty = format!("{:#}", JSON.parse::<serde_json::Value>().unwrap());
    let headless_toml = TOML.replace("version = \"v1\"\n", "");
    for text in [CLEAN, JSON, &pretty, &pretty.replace("  ", "\t"), TOML, &headless_toml] {
        is_clean(text);
        is_clean(&format!("\u{feff}{}", text.replace('\n', "\r\n")));
        is_clean(text.trim_end());
        is_clean(&text.replace('\n', "\r").replace(' ', "\u{a0}"));
    }
}

#[test]
fn values_in_other_spellings() {
    for (clean, others) in [
        ("version: v1\n", &["", "---\n", "%YAML 1.1\n---\nversion: 'v1' # a = b\n"][..]),
        ("true", &["yes", "On", "y", "TRUE", "\"true\""]),
        ("[7]", &["7", "\"7\"", "['7']", "[7.0]", "\"[7]\"", "\n    - 7"]),
        ("\"0x20B210DE\"", &["0x20b210de", "0X20B210DE", "[0x20B210DE]", "20B210DE", "548540638", "10de:20b2"]),
        ("1g.10gb: 4", &["MIG 1g.10gb: 4", "1G.10GB: \"4\"", "1c.1g.10gb: 4.0", "1g.10gb: 4\n      7g.80gb: 0"]),
    ] {
        others.iter().for_each(|other| is_clean(&CLEAN.replace(clean, other)));
    }
}

#[test]
fn anchors_and_merges() {
    is_clean(
        "common: &common {device-filter: 0x20B210DE, devices: all, mig-enabled: true}\n\
         x-small: &small {1g.10gb: 4, 3g.40gb: 2}\n\
         mig-configs:\n  a:\n  - devices: 7\n    <<: *common\n    mig-devices: {<<: [{3g.40gb: 1}, *small]}\n",
    );
}

#[test]
fn inside_manifests_and_helm_values() {
    let config_map = |text: &str| format!("kind: ConfigMap\ndata:\n  any-key: |\n{}", indented(text, 4));
    let script = "  run.sh: |\n    yq '.mig-configs | keys' a: b: c\n";
    for text in [CLEAN, JSON, TOML] {
        is_clean(&config_map(text));
        is_clean(&(config_map(text) + script).replace('\n', "\r\n"));
        is_clean(&format!("---\nkind: Namespace\n---\n{}---\n# the end\n", config_map(text)));
        is_clean(&format!(
            "migManager:\n  config:\n    create: true\n    data:\n      c.yaml: |-\n{}",
            indented(text, 8)
        ));
        // As kubectl prints it, with an older copy in an annotation.
        let old = serde_json::json!({"data": {"c": text.replace('7', "6")}}).to_string();
        let item = serde_json::json!({"metadata": {"annotations": {"last-applied": old}}, "data": {"c": text}});
        is_clean(&serde_json::json!({"kind": "List", "items": [item]}).to_string());
    }
}

#[test]
fn a_production_config_map() {
    let document = Document::parse("dgx", DGX).unwrap();
    assert_eq!(document.names(), ["all-disabled", "research"]);
    let entries = document.layout("research").unwrap().unwrap().entries;
    assert_eq!(entries.len(), 5);
    assert_eq!(entries[4].want, Want::Devices(counts(&[("3g.40gb", 1), ("2g.20gb", 1), ("1g.10gb", 2)])));
    assert_eq!(document.only().unwrap_err().message, "dgx holds 2 layouts; name one of all-disabled, research");
}

#[test]
fn a_layout_repeated_word_for_word_counts_once() {
    is_clean(&format!("{CLEAN}{}", CLEAN.split_once("mig-configs:\n").unwrap().1));
}

#[test]
fn gpus_by_address_uuid_and_product() {
    let devices = "[65:00.0, \"0000:65:00.0\", 00000000:65:00.0, gpu-AB-12, \"0,1\"]";
    let layout = only(&with_entry(&format!("devices: {devices}, device-filter: [H100, 6000], mig-enabled: no")));
    let address = GpuRef::Address(PciAddress { domain: 0, bus: 0x65, device: 0, function: 0 });
    let others = [GpuRef::Uuid("GPU-ab-12".into()), GpuRef::Index(0), GpuRef::Index(1)];
    let selector = &layout.entries[0].selector;
    assert_eq!(selector.devices, Some([&vec![address; 3][..], &others].concat()));
    assert_eq!(selector.filters, [Filter::Product("H100".into()), Filter::Product("6000".into())]);
}

#[test]
fn each_kind_of_want() {
    let placed =
        |compute: &[u32]| Want::Placed(vec![PlacedInstance::new("3g.40gb".parse().unwrap(), 4, compute.into())]);
    for (text, want) in [
        ("false", Want::Disabled),
        ("false, mig-devices: null", Want::Disabled),
        ("false, mig-devices: {1g.10gb: 0}", Want::Disabled),
        ("true, mig-devices: {}", Want::Devices(counts(&[]))),
        ("true, mig-devices: keep", Want::Keep),
        ("true, mig-devices: {3g: 2}", Want::Devices(counts(&[("3g", 2)]))),
        ("true, mig-instances: [{profile: 3g.40gb, start: 4}]", placed(&[3])),
        ("true, mig-instances: [{profile: 3g.40gb, start: 4, compute: [1, 2]}]", placed(&[2, 1])),
        ("true, mig-instances: [{profile: 3g.40gb, start: 4, compute: []}]", placed(&[])),
    ] {
        let entries = only(&with_entry(&format!("devices: all, mig-enabled: {text}"))).entries;
        assert_eq!(entries, [Entry { selector: Selector::default(), want }], "{text}");
    }
}

#[test]
fn rendering_gives_the_clean_file() {
    assert_eq!(render(&[clean()], Format::Yaml).unwrap(), CLEAN);
}

#[test]
fn inline_layouts_and_names_are_told_apart() {
    let layout = parse_inline("MIG 3G.40gb, 1g.10gb:3,1g.10gb").unwrap().unwrap();
    assert_eq!(layout.name, "3g.40gb,1g.10gb:3,1g.10gb");
    assert_eq!(layout.entries, [Entry { selector: Selector::default(), want: clean().entries[0].want.clone() }]);
    for inline in ["3g", "1g.24gb-me", "1g.24gb+me.all", "1c.3g.40gb:6"] {
        assert_eq!(parse_inline(inline).unwrap().unwrap().name, inline);
    }
    for name in ["", "research", "all-1g.10gb", "3g-training", "7gpus", "1g.10gb-dgx-station"] {
        assert_eq!(parse_inline(name), None, "{name}");
    }
}

#[test]
fn a_range_of_gpus_stands_for_each() {
    let devices = |text: &str| only(&with_entry(&format!("mig-enabled: false, devices: {text}")));
    for range in ["[0-3]", "0-3", "[0-1, 2, 3-3]", "\"0-2,3\""] {
        assert_eq!(devices(range), devices("[0, 1, 2, 3]"), "{range}");
    }
    assert!(crate::mistake(&with_entry("mig-enabled: false, devices: [3-0]")).contains("write 0-3"));
    assert!(crate::mistake(&with_entry("mig-enabled: false, devices: [0-9999]")).contains("more than 256 GPUs"));
}
