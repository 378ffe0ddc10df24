//! The life of the NVML child.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use migd::gpu::DriverErrorKind::*;
use rustix::process::{Pid, Signal, getpgid, getpgrp, kill_process};

use super::*;

fn open_sessions(sim: &Sim) -> usize {
    sim.show()["sessions"].as_array().unwrap().len()
}

/// The one child that this thread has started.
fn child() -> Option<Pid> {
    Pid::from_raw(std::fs::read_to_string("/proc/thread-self/children").unwrap().trim().parse().ok()?)
}

#[test]
fn a_dropped_session_leaves_no_handle_and_no_process() {
    let sim = Sim::new("H100");
    let session = nvml(&sim).open().unwrap();
    assert_eq!((open_sessions(&sim), child().is_some()), (1, true));
    drop(session);
    assert_eq!((open_sessions(&sim), child()), (0, None));
}

#[test]
fn a_call_that_hangs_ends_at_its_deadline() {
    std::thread::scope(|scope| {
        for call in ["init", "get-handle", "set-mode", "shutdown"] {
            scope.spawn(move || {
                let sim = Sim::new("H100");
                sim.ctl(&format!("fault {call} hang"));
                let result = nvml_within(&sim, Duration::from_secs(3)).open().and_then(|mut it| it.change(GPU0, &ON));
                match call {
                    "shutdown" => result.unwrap(),
                    _ => assert_fails(result, SessionLost, "did not answer within 3s"),
                }
                assert_eq!((open_sessions(&sim), child()), (0, None));
            });
        }
    });
}

#[test]
fn what_the_library_prints_does_no_harm() {
    let sim = Sim::new("H100");
    sim.ctl("set chatter=true");
    assert_eq!(gpu(&nvml(&sim)).address, GPU0);
}

#[test]
fn signals_meant_for_the_parent_spare_the_child() {
    let sim = Sim::new("H100");
    let mut session = nvml(&sim).open().unwrap();
    assert_ne!(getpgid(child()).unwrap(), getpgrp());
    for signal in [Signal::TERM, Signal::INT, Signal::HUP] {
        kill_process(child().unwrap(), signal).unwrap();
    }
    session.change(GPU0, &ON).unwrap();
}

#[test]
fn a_session_outlives_the_thread_that_opened_it() {
    let sim = Sim::new("H100");
    let driver = nvml(&sim);
    let mut session = std::thread::spawn(move || driver.open().unwrap()).join().unwrap();
    session.change(GPU0, &ON).unwrap();
}

#[test]
fn the_child_dies_with_its_parent_even_inside_a_call() {
    let sim = Sim::new("H100");
    sim.ctl("fault get-mode hang");
    let mut migctl = Command::new(env!("CARGO_BIN_EXE_migctl"));
    migctl.args(["--direct", "status", "--root"]).arg(sim.root()).stdout(Stdio::null()).process_group(0);
    let mut migctl = migctl.spawn().unwrap();
    sim.ctl("wait-paused");
    assert_eq!(open_sessions(&sim), 1);
    migctl.kill().unwrap();
    migctl.wait().unwrap();
    wait_until(|| open_sessions(&sim) == 0);
}
