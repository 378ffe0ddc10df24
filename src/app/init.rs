//! The work of PID 1 in a container: it reaps orphans, and passes signals on.
//!
//! The daemon runs as a child, because a `waitpid(-1)` in its own process would steal the exit status of its helpers.

use std::io;
use std::process::{Command, ExitCode};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{SignalKind, signal};

pub async fn supervise_own_copy() -> io::Result<ExitCode> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (mut hangup, mut child_ended) = (signal(SignalKind::hangup())?, signal(SignalKind::child())?);
    let daemon = Pid::from_child(&Command::new(std::env::current_exe()?).args(std::env::args_os().skip(1)).spawn()?);
    loop {
        tokio::select! {
            _ = terminate.recv() => kill_process(daemon, Signal::TERM)?,
            _ = interrupt.recv() => kill_process(daemon, Signal::TERM)?,
            _ = hangup.recv() => kill_process(daemon, Signal::HUP)?,
            _ = child_ended.recv() => while let Some((pid, status)) = wait(WaitOptions::NOHANG)? {
                if pid == daemon {
                    return Ok(status.exit_status().and_then(|code| u8::try_from(code).ok()).unwrap_or(1).into());
                }
            },
        }
    }
}
