//! Jobs that fail, are cancelled, or outlive their daemon.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::Child;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::harness::{Daemon, Ran, Target, signal};
use crate::support::Sim;

/// Starts a change from `all-3g` to `all-1g`, and holds it inside its second create.
fn paused_apply(target: &impl Target, sim: &Sim, flags: &str) -> Child {
    target.run("apply all-3g").exits(0);
    sim.ctl("fault create-gi pause nth=2");
    let child = target.command(&format!("apply all-1g {flags}")).process_group(0).spawn().unwrap();
    sim.ctl("wait-paused");
    child
}

/// Reads standard error up to a line with `text`.
fn await_message(child: &mut Child, text: &str) {
    let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains(text)), "no {text:?} on standard error");
}

const OLD: [&str; 2] = ["3g.40gb@0", "3g.40gb@4"];

#[test]
fn ctrl_c_and_sigterm_wait_for_the_rollback() {
    for interrupt in [Signal::INT, Signal::TERM] {
        let host = Daemon::new("H100-80GB");
        let mut apply = paused_apply(&host, &host.sim, "");
        await_message(&mut apply, ": set-instances");
        signal(&apply, interrupt);
        await_message(&mut apply, "Cancelling job");
        host.sim.ctl("release");
        Ran::of(apply).exits(4).prints("Rolled back all-1g");
        assert_eq!(host.sim.instances(0), OLD);
    }
}

#[test]
fn ctrl_c_reaches_the_whole_group_and_a_direct_job_still_rolls_back() {
    let sim = Sim::new("H100-80GB");
    let mut apply = paused_apply(&sim, &sim, "");
    kill_process_group(Pid::from_child(&apply), Signal::INT).unwrap();
    await_message(&mut apply, "Cancelling job");
    sim.ctl("release");
    Ran::of(apply).exits(4).complains("cancel");
    assert_eq!(sim.instances(0), OLD);
}

#[test]
fn a_direct_job_outlives_its_terminal() {
    let sim = Sim::new("H100-80GB");
    let apply = paused_apply(&sim, &sim, "");
    kill_process_group(Pid::from_child(&apply), Signal::HUP).unwrap();
    sim.ctl("release");
    Ran::of(apply).exits(0);
    assert_eq!(sim.instances(0).len(), 7);
}

#[test]
fn another_terminal_sees_the_job_is_refused_its_own_and_cancels() {
    let host = Daemon::new("H100-80GB");
    let apply = paused_apply(&host, &host.sim, "--json");
    host.run("status").exits(1).prints("applying").prints("all-1g: set-instances");
    host.run("wait --timeout 10ms").exits(1).complains("not finished applying");
    assert_eq!(host.run("apply all-2g --json").exits(3).json()["error"]["kind"], "Busy");

    let mut cancel = host.command("cancel").spawn().unwrap();
    await_message(&mut cancel, "job ");
    host.sim.ctl("release");
    Ran::of(cancel).exits(0).prints("Cancelled job");
    assert_eq!(Ran::of(apply).exits(4).json()["error"]["kind"], "Cancelled");
    assert_eq!(host.sim.instances(0), OLD);
}

#[test]
fn a_job_is_followed_across_a_restart_of_the_daemon() {
    let mut host = Daemon::new("H100-80GB");
    let mut apply = paused_apply(&host, &host.sim, "");
    await_message(&mut apply, ": set-instances");
    host.kill();
    host.sim.ctl("release");
    host.start();
    let ran = Ran::of(apply);
    // Recovery may go either way, and the exit code must say which.
    match host.sim.instances(0).len() {
        7 => ran.exits(0).prints("Applied all-1g"),
        _ => {
            assert_eq!(host.sim.instances(0), OLD);
            ran.exits(4).prints("Rolled back all-1g")
        }
    };
}

#[test]
fn ctrl_c_ends_the_wait_for_a_daemon_that_is_gone() {
    let mut host = Daemon::new("H100-80GB");
    let mut apply = paused_apply(&host, &host.sim, "");
    await_message(&mut apply, ": set-instances");
    host.kill();
    signal(&apply, Signal::INT);
    Ran::of(apply).exits(7).complains("the result of job 2 is unknown");
    host.sim.ctl("release");
}

#[test]
fn wait_idle_applies_once_the_blocker_has_left() {
    let host = Daemon::new("H100-80GB");
    host.run("apply all-3g").exits(0);
    host.sim.ctl("busy 0 at=0");
    let mut apply = host.command("apply all-1g --wait-idle 1m").spawn().unwrap();
    await_message(&mut apply, "waiting for PID");
    host.sim.ctl("idle 0");
    Ran::of(apply).exits(0).prints("Applied all-1g");
}

#[test]
fn a_driver_error_exits_with_4_and_a_failed_rollback_with_6() {
    let host = Daemon::new("H100-80GB");
    host.run("apply all-3g").exits(0);
    host.sim.ctl("fault create-gi fail nth=3");
    host.run("apply all-1g").exits(4).complains("GPU 0");
    assert_eq!(host.sim.instances(0), OLD);

    host.sim.ctl("fault create-gi fail times=forever");
    host.run("apply all-1g").exits(6).complains("the rollback failed too");
    host.run("status").exits(1).prints("degraded");
}

#[test]
fn a_mode_that_reads_back_wrong_is_never_a_success() {
    let host = Daemon::new("A100-80GB");
    host.sim.ctl("fault set-mode ignore times=forever");
    let ran = host.run("apply all-1g --reboot=never");
    assert!(matches!(ran.code, Some(4 | 5)), "{ran:?}");
    host.run("assert all-1g --mode-only").exits(1);
}

#[test]
fn a_mode_that_needs_a_reboot_exits_with_5_until_it_is_withdrawn() {
    let host = Daemon::new("A100-80GB");
    host.sim.ctl("passthrough 0");
    host.run("plan all-1g --reboot=never").exits(0).prints("Reboot    likely");
    host.run("apply all-1g --reboot=never").exits(5).prints("Reboot required");
    host.run("status").exits(1).prints("reboot-required");
    host.run("cancel").exits(0).prints("Withdrew");
    assert_eq!(host.run("status --json").exits(0).json()["state"], "unmanaged");
}

#[test]
fn drift_fails_status_with_the_difference() {
    let host = Daemon::new("2xH100-80GB");
    host.run("apply all-3g").exits(0);
    host.sim.ctl("destroy 1 at=0");
    host.run("status").exits(1).prints("Problem").prints("GPU 1  NVIDIA H100 80GB HBM3, drifted");
    host.run("wait").exits(1).complains("3g.40gb");
}

#[test]
fn an_apply_with_nothing_to_do_opens_the_driver_once() {
    let host = Daemon::new("8xH100-80GB");
    host.run("apply all-7g").exits(0);
    let sessions = host.sim.counter("sessions");
    let ran = host.run("apply all-7g").exits(0).prints("Unchanged");
    assert_eq!((ran.out.lines().count(), ran.err.as_str()), (1, ""));
    assert_eq!(host.sim.counter("sessions"), sessions + 1);
}

#[test]
fn a_job_never_gets_the_result_of_an_earlier_one_when_the_history_is_lost() {
    let host = Daemon::new("H100-80GB");
    host.run("apply all-3g").exits(0);
    std::fs::write(host.sim.root().join("var/lib/migd/history.json"), "junk").unwrap();
    host.sim.ctl("fault create-gi fail");
    assert_eq!(host.run("apply all-1g --json").exits(4).json()["layout"], "all-1g");
}

#[test]
fn a_driver_that_fails_to_answer_once_has_not_been_reloaded() {
    let host = Daemon::new("H100-80GB");
    host.run("apply all-3g").exits(0);
    host.run("apply all-7g --no-persist").exits(0);
    host.sim.ctl("fault init fail code=9");
    host.run("status").prints("no-driver");
    for _ in 0..5 {
        host.run("status").prints("drifted");
    }
    assert_eq!(host.sim.instances(0), ["7g.80gb@0"]);
}
