//! The next steps that the drop-in prints. Each test runs the command that it was given.

use std::path::Path;

use crate::{Host, LAYOUTS, Outcome, run};

const PACKAGED_HOOKS: &str = "-k etc/nvidia-mig-manager/hooks.yaml";

/// The migctl command in a message.
fn offered(outcome: &Outcome) -> &str {
    outcome.stderr.split('`').find(|part| part.starts_with("migctl ")).unwrap_or_else(|| panic!("{outcome:?}"))
}

fn paste(host: &Host, line: &str) -> Outcome {
    let programs = Path::new(env!("CARGO_BIN_EXE_migctl")).parent().unwrap();
    let mut shell = std::process::Command::new("/bin/sh");
    shell.args(["-c", line]).current_dir(host.root()).env_clear();
    shell.envs(host.command("migctl", "").get_envs().filter_map(|(name, value)| Some((name, value?))));
    run(shell.env("PATH", format!("{}:/usr/bin:/bin", programs.display())))
}

#[test]
fn a_busy_gpu_gets_a_migctl_command_that_waits_and_does_the_same() {
    let host = Host::new("A100-80GB");
    host.write("it's$HOME.yaml", LAYOUTS);
    host.write("own.yaml", "hooks: {apply-exit: [{command: sh, args: [-c, 'echo ran >> ran']}]}");
    host.ctl("create 0 7g.80gb");
    host.ctl("busy 0 at=0");
    let plain = host.parted("apply -f layouts.yaml -c halves").fails(1, "/hooks-default.yaml`");
    assert!(!plain.stderr.contains("[clients]") && !plain.stderr.contains("`--wait-idle"), "{plain:?}");
    host.parted(&format!("apply -f layouts.yaml -c halves {PACKAGED_HOOKS}")).fails(1, "[clients]");

    let refused = host.parted("apply -f it's$HOME.yaml -c halves -k own.yaml").fails(1, "--wait-idle=1h");
    assert!(!refused.stderr.contains("hooks-default"), "{refused:?}");
    host.ctl("idle 0");
    paste(&host, offered(&refused)).ok();
    assert_eq!(host.instances(0), ["3g.40gb@0", "3g.40gb@4"]);
    assert_eq!((host.read("ran").as_str(), host.has("etc/migd/selected.toml")), ("ran\nran\n", false));
}

#[test]
fn a_refused_restore_gets_a_command_that_migctl_accepts() {
    let host = Host::new("H100-80GB");
    host.parted("checkpoint -f off.json").ok();
    host.ctl("create 0 7g.80gb");
    host.ctl("busy 0 at=0");
    let refused = host.parted("restore -f off.json").fails(1, "in use");
    host.ctl("idle 0");
    paste(&host, offered(&refused)).ok();
    assert_eq!(host.instances(0), [""; 0]);
}

#[test]
fn a_failed_assertion_gets_the_command_that_shows_the_differences() {
    let host = Host::new("H100-80GB");
    for line in ["assert -f layouts.yaml -c whole", "assert -f etc/nvidia-mig-manager/config.yaml -c all-7g.80gb"] {
        let failed = host.parted(line).fails(1, "not currently applied");
        assert!(paste(&host, offered(&failed)).ok().stdout.contains("7g.80gb"));
    }
}

#[test]
fn a_change_that_the_next_boot_undoes_says_so_and_how_to_keep_it() {
    let host = Host::new("2xH100-80GB");
    host.write("etc/migd/config.toml", "layout = \"all-1g\"");
    host.parted("apply -f layouts.yaml -c halves").ok().warns("at the next boot migd applies \"all-1g\"");
    host.parted(&format!("apply -f layouts.yaml -c halves {PACKAGED_HOOKS}")).ok();
    assert_eq!(host.parted("apply -f layouts.yaml -c halves").ok().stderr, "");

    let unsaved = host.parted("apply -f layouts.yaml -c whole").ok().warns("GPU 0 back to the saved \"halves\"");
    paste(&host, offered(&unsaved)).ok();
    assert_eq!(host.parted("apply -f layouts.yaml -c whole").ok().stderr, "");
}

#[test]
fn force_gets_past_a_scheduler_that_cannot_be_asked_but_never_past_a_process() {
    let host = Host::new("H100-80GB");
    host.parted("checkpoint -f off.json").ok();
    host.write("var/lib/kubelet/device-plugins/kubelet_internal_checkpoint", "{");
    host.parted("assert -f layouts.yaml -c off").ok();
    for (line, count) in [("apply -f layouts.yaml -c halves", 2), ("restore -f off.json", 0)] {
        host.parted(line).fails(1, "`--force`");
        host.parted(&format!("{line} --force")).ok().warns("kubelet cannot be asked");
        assert_eq!(host.instances(0).len(), count);
    }
    host.ctl("create 0 7g.80gb");
    host.ctl("busy 0 at=0");
    host.migctl("restore -f off.json --force").fails(3, "in use");
    let refused = host.parted("restore -f off.json --force").fails(1, "in use");
    host.ctl("idle 0");
    paste(&host, offered(&refused)).ok();
    assert_eq!(host.instances(0), [""; 0]);
}
