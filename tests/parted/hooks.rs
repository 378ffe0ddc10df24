//! Hooks: their order, environment, failures and deadlines.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::Host;

const STAGES: [&str; 4] = ["apply-start", "pre-apply-mode", "pre-apply-config", "apply-exit"];
const APPLY: &str = "apply -f layouts.yaml -k hooks.yaml -c";

/// Each stage notes its name, and `special` then runs `extra` too.
fn with_hooks(special: &str, extra: Value) -> Host {
    let host = Host::new("H100-80GB");
    let stage = |stage: &str| {
        let mut hooks = vec![shell(&format!("echo {stage} >> ran"))];
        hooks.extend((stage == special).then(|| extra.clone()));
        (stage.to_owned(), Value::from(hooks))
    };
    let hooks: serde_json::Map<_, _> = STAGES.map(stage).into_iter().collect();
    host.write("hooks.yaml", &json!({"version": "v1", "hooks": hooks}).to_string());
    host
}

fn shell(script: &str) -> Value {
    json!({"command": "sh", "args": ["-c", script]})
}

fn ran(host: &Host) -> String {
    let stages = host.read("ran").replace("apply-", "").split_whitespace().collect::<Vec<_>>().join(" ");
    host.write("ran", "");
    stages
}

#[test]
fn a_stage_runs_only_if_its_change_is_due() {
    let host = with_hooks("", Value::Null);
    for (layout, stages) in [
        ("halves", "start pre-mode pre-config exit"),
        ("halves", "start exit"),
        ("whole -m", "start exit"),
        ("whole", "start pre-config exit"),
        ("off", "start pre-mode exit"),
        ("whole -m", "start pre-mode exit"),
    ] {
        host.parted(&format!("{APPLY} {layout}")).ok();
        assert_eq!(ran(&host), stages, "{layout}");
    }
    host.parted(&format!("{APPLY} foreign")).fails(1, "no profile");
    assert_eq!(ran(&host), "start exit");
}

#[test]
fn a_hook_gets_its_own_variables_and_the_flags_and_nothing_else() {
    let host = Host::new("H100-80GB");
    host.write(
        "hooks.yaml",
        "hooks:\n  apply-start:\n  - {command: env, envs: {N: 5}}\n  - {command: pwd, workdir: /}\n  apply-exit:\n",
    );
    let line = format!("{APPLY} off");
    host.parted(&line).prints("MIG configuration applied successfully");
    host.parted(&format!("-d {line}")).prints(
        "MIG_PARTED_CONFIG_FILE=layouts.yaml\nMIG_PARTED_HOOKS_FILE=hooks.yaml\nMIG_PARTED_MODE_CHANGE_ONLY=false\n\
         MIG_PARTED_SELECTED_CONFIG=off\nMIG_PARTED_SKIP_RESET=false\nN=5\n/\nMIG configuration applied successfully",
    );
}

#[test]
fn a_failing_hook_fails_the_run_and_its_output_is_shown() {
    for (stage, stages, is_applied) in [
        ("apply-start", "start", false),
        ("pre-apply-config", "start pre-mode pre-config exit", false),
        ("apply-exit", "start pre-mode pre-config exit", true),
    ] {
        let host = with_hooks(stage, shell("echo no such $((6 * 7)) >&2; exit 3"));
        let outcome = host.parted(&format!("{APPLY} whole")).fails(1, &format!("the {stage} hook"));
        assert_eq!(outcome.warns("exit status: 3").warns("no such 42").stdout, "");
        assert_eq!((ran(&host).as_str(), host.counter("changes") > 0), (stages, is_applied));
    }
}

#[test]
fn a_hook_that_hangs_is_ended_at_its_deadline() {
    let host = with_hooks("pre-apply-mode", json!({"command": "sleep", "args": [600], "timeout": "50ms"}));
    host.parted(&format!("{APPLY} whole")).fails(1, "did not end within 50ms");
    assert_eq!((ran(&host).as_str(), host.counter("changes")), ("start pre-mode exit", 0));
}

#[test]
fn an_interrupt_ends_the_hook_and_the_last_stage_still_runs() {
    let host = with_hooks("pre-apply-mode", shell("echo waiting; sleep 600"));
    let mut command = host.parted_command(&format!("-d {APPLY} whole"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "waiting");
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    // The pipe closes only once the hook's own child has gone too.
    assert_eq!(lines.count(), 0);
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert_eq!((ran(&host).as_str(), host.counter("changes")), ("start pre-mode exit", 0));
}

#[test]
fn in_the_packaged_file_only_the_sites_own_hooks_run() {
    let host = Host::new("H100-80GB");
    let hooks = json!({"hooks": {"apply-exit": [shell("source hooks.sh; refresh-cdi"), shell("echo own > ran")], "apply-end": []}});
    host.write("etc/nvidia-mig-manager/hooks.yaml", &hooks.to_string());
    host.parted("apply -f layouts.yaml -c off -k etc/nvidia-mig-manager/hooks.yaml")
        .ok()
        .warns("\"apply-end\" never runs");
    assert_eq!(ran(&host), "own");
}

#[test]
fn a_broken_hooks_file_is_refused_with_its_line() {
    let host = Host::new("H100-80GB");
    host.write("hooks.yaml", "hooks:\n  apply-start:\n    command: true\n");
    host.parted(&format!("{APPLY} whole")).fails(1, "hooks.yaml: ").warns("line 3");
    assert_eq!(host.counter("changes"), 0);
}

#[test]
fn under_migctls_name_hooks_keep_to_its_exit_codes() {
    let host = with_hooks("pre-apply-mode", shell("false"));
    host.migctl(&format!("{APPLY} whole")).fails(3, "the pre-apply-mode hook");
    let host = with_hooks("apply-exit", shell("false"));
    host.migctl(&format!("{APPLY} whole")).fails(6, "the apply-exit hook");
    assert_eq!(host.instances(0), ["7g.80gb@0"]);
}

#[test]
fn a_hook_that_needs_the_old_packages_script_is_told_what_to_do() {
    const ADVICE: &str = "hooks.sh is not installed";
    for script in [". ./hooks.sh; pre-apply-mode", ". ./site"] {
        let host = with_hooks("pre-apply-mode", shell(script));
        host.write("site", ". etc/nvidia-mig-manager/hooks.sh");
        host.parted(&format!("{APPLY} whole")).fails(1, ADVICE).warns("/etc/nvidia-mig-manager/hooks.yaml");
    }
    let host = with_hooks("pre-apply-mode", shell(". ./site-hooks.sh"));
    assert!(!host.parted(&format!("{APPLY} whole")).fails(1, "site-hooks.sh").stderr.contains(ADVICE));
}

#[test]
fn only_the_end_of_a_hooks_output_is_held() {
    // The hook reports the size of what it writes to, and the peak memory of its parent.
    let script = "head -c 200000000 /dev/zero; echo; echo size=$(stat -L -c %s /proc/$$/fd/1); \
                  grep VmHWM /proc/$PPID/status; exit 1";
    let host = with_hooks("apply-start", shell(script));
    let stderr = host.parted(&format!("{APPLY} whole")).fails(1, "size=0\n").stderr;
    let peak_kib: u64 = stderr.split_whitespace().nth_back(1).unwrap().parse().unwrap();
    assert!(peak_kib < 100_000, "{peak_kib}");
}

#[test]
fn a_service_that_a_hook_starts_can_still_write_after_the_command_has_ended() {
    let host = with_hooks("apply-exit", shell("mkfifo go done; (read _ <go; seq 100000; echo $? >done) &"));
    host.parted(&format!("{APPLY} whole")).ok();
    host.write("go", "\n");
    assert_eq!(host.read("done"), "0\n");
}

#[test]
fn the_last_stage_runs_although_the_terminal_closes() {
    let host = with_hooks("pre-apply-mode", shell("kill -HUP $PPID"));
    host.parted(&format!("{APPLY} whole")).ok();
    assert_eq!(ran(&host), "start pre-mode pre-config exit");
}
