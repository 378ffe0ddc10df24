//! A mistake gets the file, line and column, the cause and a suggestion.

use migd::config::{Document, parse_inline, unknown_layout};

use crate::{DGX, indented, mistake, with_entry};

const FILE: &str = "\
version: v1
mig-configs:
  a:
    - devices: all
      mig-enabled: true
      mig-devices:
        1g.10gb: 7
";

#[track_caller]
fn assert_mistake(text: &str, at: &str, words: &str) {
    let message = mistake(text);
    assert!(message.starts_with(&format!("f:{at}: ")) && message.contains(words), "{message}\n{text}");
}

#[test]
fn in_a_plain_file_and_at_the_outer_position_inside_a_config_map() {
    for (right, wrong, line, column, words) in [
        ("mig-enabled", "mig-enable", 5, 7, r#"layout "a": unknown key "mig-enable"; did you mean "mig-enabled"?"#),
        ("mig-devices", "mig_devices", 6, 7, r#"did you mean "mig-devices"?"#),
        ("mig-configs", "mig-config", 2, 1, r#"did you mean "mig-configs"?"#),
        ("version: v1", "colour: red", 1, 1, "the keys here are version, mig-configs"),
        ("v1", "v2", 1, 10, r#"expected version v1, found "v2""#),
        ("all", "first", 4, 16, "is not a GPU index"),
        ("all", "MIG-1234", 4, 16, "give its GPU's UUID"),
        ("true", "maybe", 5, 20, r#"expected true or false, found "maybe""#),
        ("true", "false", 7, 9, "no instances while mig-enabled is false"),
        ("true", "false\n      on-demand: true", 8, 9, "no instances while mig-enabled is false"),
        ("\n        1g.10gb: 7", " keep\n      on-demand: yes", 6, 20, "a pool cannot have"),
        ("true", "true\n      on_demand: true", 6, 7, r#"did you mean "on-demand"?"#),
        ("true", "true\n      devices: 1", 6, 7, r#"duplicate key "devices", first given on line"#),
        (": 7", ": 7\n        MIG 1G.10GB: 1", 8, 9, "duplicate key"),
        (": 7", ": -1", 7, 18, "expected how many 1g.10gb to make"),
        (": 7", ": 1.5", 7, 18, r#"found "1.5""#),
        ("1g.10gb", "1g.10gb.me", 7, 9, "did you mean 1g.10gb+me?"),
        ("1g.10gb", "nvidia.com/mig-1g.10g", 7, 9, "did you mean 1g.10gb?"),
        ("1g.10gb", "- 1g.10gb", 7, 9, "found a list; remove the \"-\""),
        ("        1g.10gb: 7\n", "", 4, 7, "{} for no instances, or keep"),
        ("- devices", "  devices", 4, 7, "expected a list of entries"),
        ("      mig-enabled: true\n", "", 4, 7, r#""mig-enabled" is missing"#),
        ("all", "*gpus", 4, 16, "define the anchor"),
        ("all", "{{ gpus }}", 4, 17, "render it first"),
    ] {
        let text = FILE.replace(right, wrong);
        assert_mistake(&text, &format!("{line}:{column}"), words);
        let config_map = format!("kind: ConfigMap\ndata:\n  c: | # layouts\n\n{}", indented(&text, 4));
        for config_map in [config_map.replace('\n', "\r\n"), config_map] {
            assert_mistake(&config_map, &format!("{}:{}", line + 4, column + 4), words);
        }
    }
}

#[test]
fn in_the_extensions() {
    for (entry, words) in [
        ("device-filter: 0x20B2, mig-devices: {}", "did you mean 0x20B210DE?"),
        ("mig-devices: {}, mig-instances: []", "not both"),
        ("mig-instances: [{profile: 3g, units: [a]}]", "units need a name"),
        ("mig-instances: [{profile: 3g, name: a, units: [a.target]}]", "is not a service"),
        ("mig-instances: [{profile: 3g, name: a, units: ['a*']}]", "is a pattern"),
        ("mig-instances: [{profile: 3g, name: a, units: [migd]}]", "which migd itself needs"),
        ("mig-instances: [{profile: 3g, name: a, units: [b, b.service]}]", "occurs twice"),
        ("mig-instances: [{profile: 3g, name: a/b}]", "is not a name"),
        ("mig-instances: [{profile: 3g, name: '%g'}]", "a number is an id"),
        ("mig-devices: {3g: 1}, name: a", "a name belongs to one instance"),
        ("mig-instances: [{profile: 1c.3g, start: 0}]", "write profile: 3g and compute: [1]"),
        ("mig-instances: [{profile: 3g, start: 0, compute: [2, 2]}]", "3 in all"),
    ] {
        let message = mistake(&with_entry(&format!("devices: all, mig-enabled: true, {entry}")));
        assert!(message.starts_with("f:3:") && message.contains(words), "{message}");
    }
}

#[test]
fn in_toml_and_json() {
    let toml = "[[mig-configs.a]]\ndevices = \"all\"\nmig-enabled = true\n";
    assert_mistake(&format!("{toml}mig-device = {{}}"), "4:1", r#"did you mean "mig-devices"?"#);
    assert_mistake(&format!("{toml}mig-devices = {{ 1g.10gb = 7 }}"), "4:17", r#"needs quotes: "1g.10gb""#);
    assert_mistake(&format!("{toml}devices = 1"), "4:1", "duplicate key");
    assert_mistake(&toml.replace("\"all\"", "all"), "2:11", "not valid TOML");
    assert_mistake("{\"mig-configs\": {\n \"é\": [{\"device\": 0}]}}", "2:9", r#"did you mean "devices"?"#);
    assert_mistake("{\"mig-configs\": {\n \"a\": [}}", "2:7", "not valid YAML or JSON");
}

#[test]
fn files_without_layouts() {
    assert_mistake("", "1:1", "the file is empty");
    assert_mistake("# nothing yet\n", "1:1", "the file is empty");
    assert_mistake("kind: Secret\ndata: {a: b}\n", "1:1", "no layouts found");
    assert_mistake("mig-configs:\n\ta: []\n", "2:2", "indent with spaces");
    assert_eq!(Document::parse("f", "mig-configs: {}").unwrap().names(), [""; 0]);
}

#[test]
fn a_broken_layout_leaves_the_others_usable() {
    let document = Document::parse("dgx.yaml", &DGX.replace("[6]", "[six]")).unwrap();
    assert!(document.layout("all-disabled").unwrap().is_ok());
    let message = document.layout("research").unwrap().unwrap_err().message;
    assert!(message.starts_with("dgx.yaml:23:21: layout \"research\": \"six\" is not a GPU index"), "{message}");
}

#[test]
fn two_layouts_of_one_name_that_differ_are_both_refused() {
    let second = FILE.replace('7', "6");
    assert_mistake(&format!("{FILE}{}", second.split_once("configs:\n").unwrap().1), "8:3", "differently on line 3");
    assert_mistake(&format!("{FILE}---\n{second}"), "11:3", "differently on line 3");
}

#[test]
fn a_layout_name() {
    let message = |name| unknown_layout(name, &["research", "all-1g.10gb", "all-1g.10gb.me"]).message;
    assert_eq!(message("reserach"), r#"no layout is named "reserach"; did you mean "research"?"#);
    assert!(message("all-1g.10gb+me").ends_with(r#"did you mean "all-1g.10gb.me"?"#));
    assert!(message("x\x1b").ends_with(r#""x\u{1b}"; the layouts are research, all-1g.10gb, all-1g.10gb.me"#));
}

#[test]
fn in_an_inline_layout() {
    for (text, words) in [
        ("1g.10gb.me", "did you mean 1g.10gb+me?"),
        ("3g.40g,1g", "did you mean 3g.40gb?"),
        ("3g:two", "\"two\" is not a count; write it as 3g:2"),
        (",", "names no profile"),
    ] {
        let message = parse_inline(text).unwrap().unwrap_err().message;
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_line_of_another_language_is_named() {
    assert_mistake(&format!("```yaml\n{FILE}```\n"), "1:1", "Markdown fence");
    assert_mistake("{\n  // ours\n  \"mig-configs\": {}\n}", "2:3", "// is not a comment");
}
