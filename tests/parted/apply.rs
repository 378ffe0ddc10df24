//! `apply` and `assert`: flags, variables, success lines and exit codes.

use std::fs::File;

use crate::{Host, LAYOUTS, run};

const APPLIED: &str = "MIG configuration applied successfully";
const HELD: &str = "Selected MIG configuration currently applied";
const MODE_HELD: &str = "Selected MIG mode settings from configuration currently applied";
const VALID: &str = "Selected MIG configuration is valid";
const PACKAGED: &str = "-f etc/nvidia-mig-manager/config.yaml";
const SAVED: &str = "etc/migd/selected.toml";

#[test]
fn apply_then_assert() {
    let host = Host::new("2xA100-80GB");
    host.parted("assert -f layouts.yaml -c halves").fails(1, "not currently applied (GPU 0,1)");
    let applied = host.parted("apply -f layouts.yaml -c halves");
    assert_eq!(applied.stderr, "");
    applied.prints(APPLIED);
    assert_eq!(host.instances(1), ["3g.40gb@0", "3g.40gb@4"]);
    host.parted("assert -f layouts.yaml -c halves").prints(HELD);
    host.parted("assert -f layouts.yaml -c whole").fails(1, "(GPU 0)");
    host.parted("assert -f layouts.yaml -c whole -m").prints(MODE_HELD);

    let changes = host.counter("changes");
    host.parted("apply -f layouts.yaml -c halves").prints(APPLIED);
    assert_eq!(host.counter("changes"), changes);
    assert!(!host.has(SAVED));
}

#[test]
fn flags_are_read_as_a_go_program_reads_them() {
    let host = Host::new("H100-80GB");
    host.parted("apply --mode-only -f layouts.yaml -c halves").prints(APPLIED);
    for line in [
        "assert --config-file=layouts.yaml --selected-config halves --mode-only=true",
        "assert -config-file layouts.yaml -selected-config=halves -mode-only",
        "-d assert -f=layouts.yaml -c off -c halves -m=1 -a=false",
        "assert -dm -f layouts.yaml -c halves",
    ] {
        host.parted(line).prints(MODE_HELD);
    }
    let with_variables = |line| {
        let variables = [
            ("CONFIG_FILE", "layouts.yaml"),
            ("SELECTED_CONFIG", "halves"),
            ("MODE_CHANGE_ONLY", "true"),
            ("DEBUG", ""),
        ];
        run(host.parted_command(line).envs(variables.map(|(name, value)| (format!("MIG_PARTED_{name}"), value))))
    };
    with_variables("assert").prints(MODE_HELD);
    with_variables("assert -m=false").fails(1, "not currently applied");
    assert!(host.parted("-v").ok().stdout.starts_with("nvidia-mig-parted version "));
    assert!(host.parted("").ok().stdout.contains("generate-config"));
}

#[test]
fn a_lone_layout_on_standard_input_needs_no_name() {
    let host = Host::new("H100-80GB");
    host.write("one.yaml", "mig-configs: {x: [{devices: all, mig-enabled: true, mig-devices: {7g.80gb: 1}}]}");
    run(host.parted_command("apply -f -").stdin(File::open(host.root().join("one.yaml")).unwrap())).prints(APPLIED);
    assert_eq!(host.instances(0), ["7g.80gb@0"]);
}

#[test]
fn every_failure_is_exit_1_with_no_success_line_and_no_change() {
    let host = Host::new("A100-80GB");
    host.ctl("create 0 7g.80gb");
    host.ctl("busy 0 at=0");
    for (line, words) in [
        ("frobnicate", "frobnicate"),
        ("apply -c halves", "set MIG_PARTED_CONFIG_FILE"),
        ("apply -f absent.yaml", "cannot read absent.yaml"),
        ("apply -f layouts.yaml", "holds 4 layouts"),
        ("apply -f layouts.yaml -c halfs", "did you mean \"halves\"?"),
        ("apply -f layouts.yaml -c all-disabled", "no layout is named"),
        ("apply -f layouts.yaml -c foreign", "layouts.yaml:6:61: "),
        ("assert -f layouts.yaml -c foreign", "did you mean 2g.20gb?"),
        ("apply -f layouts.yaml -c halves", "PID 4000000"),
        ("apply -f layouts.yaml -c whole -k absent.yaml", "cannot read absent.yaml"),
        ("export -o xml", "yaml"),
    ] {
        assert_eq!(host.parted(line).fails(1, words).stdout, "", "{line}");
    }
    assert_eq!(host.counter("changes"), 0);
}

#[test]
fn a_file_is_checked_whole_and_without_a_driver() {
    let host = Host::new("A100-80GB");
    host.ctl("set driver=absent");
    host.parted("assert -a -f layouts.yaml -c foreign").prints(VALID);
    host.write("layouts.yaml", &LAYOUTS.replace("[0]", "[zero]"));
    host.parted("assert -a -f layouts.yaml -c halves").fails(1, "layouts.yaml:5:22: ");
}

#[test]
fn the_packaged_file_stands_for_the_generated_layouts() {
    let host = Host::new("H100-80GB");
    host.parted(&format!("apply {PACKAGED} -c all-7g.80gb")).prints(APPLIED);
    host.write("etc/nvidia-mig-manager/config.yaml", "version: v1\nmig-configs: {}\n");
    host.parted(&format!("assert {PACKAGED} -c all-7g.80gb")).prints(HELD);
    host.parted(&format!("assert -a {PACKAGED} -c all-balanced")).prints(VALID);
    host.parted(&format!("assert -a {PACKAGED} -c all-balance")).fails(1, "did you mean \"all-balanced\"?");
}

#[test]
fn only_the_packaged_hooks_file_saves_the_choice() {
    let host = Host::new("H100-80GB");
    host.write("hooks.yaml", "version: v1\nhooks: {}\n");
    host.parted("apply -f layouts.yaml -c halves -k hooks.yaml").prints(APPLIED);
    assert!(!host.has(SAVED));
    host.parted("apply -f layouts.yaml -c halves -k etc/nvidia-mig-manager/hooks.yaml").prints(APPLIED);
    assert!(host.read(SAVED).contains("halves"));
}

#[test]
fn a_pending_mode_is_a_success_only_when_asked_for() {
    let host = Host::new("A100-80GB");
    host.ctl("passthrough 0");
    host.parted("apply -f layouts.yaml -c halves -m -s").warns("reboot").prints(APPLIED);
    assert_eq!(host.counter("resets"), 0);
    assert_eq!(host.show()["gpus"][0]["pending"], true);
    host.parted("assert -f layouts.yaml -c halves -m").fails(1, "not currently applied");
    host.parted("apply -f layouts.yaml -c halves -s").fails(1, "reboot");
    host.parted("apply -f layouts.yaml -c halves -m").fails(1, "reboot");
}

#[test]
fn mig_is_off_on_a_host_that_has_none() {
    let host = Host::new("T4-16GB");
    host.parted("apply -f layouts.yaml -c off").prints(APPLIED);
    host.parted(&format!("assert {PACKAGED} -c all-disabled")).prints(HELD);
    host.parted("apply -f layouts.yaml -c halves").fails(1, "selects no GPU");
}

#[test]
fn mode_only_with_the_packaged_hooks_saves_the_whole_layout_for_the_next_boot() {
    let host = Host::new("H100-80GB");
    host.parted("apply -f layouts.yaml -c halves -m -k etc/nvidia-mig-manager/hooks.yaml").ok();
    assert_eq!(host.instances(0), [""; 0]);
    assert!(host.migctl("status").stdout.starts_with("State     drifted\nLayout    halves\n"));
}

#[test]
fn the_packaged_default_file_stands_for_the_generated_layouts_too() {
    let host = Host::new("H100-80GB");
    host.parted("apply -f etc/nvidia-mig-manager/config-default.yaml -c all-7g.80gb").prints(APPLIED);
    assert_eq!(host.instances(0), ["7g.80gb@0"]);
}
