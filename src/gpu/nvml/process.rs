//! A child process that is never waited for without a deadline.

use std::fs::File;
use std::io::{self, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use super::ffi::shield_from_signals;

/// How long a killed process gets to end. One that takes longer than this is stuck in the kernel.
pub const KILL_GRACE: Duration = Duration::from_secs(2);

/// What a program printed, and how it ended. It has no status if it was killed for taking too long.
pub struct Ran {
    pub status: Option<ExitStatus>,
    pub output: String,
    pub errors: String,
}

/// Runs a program to its end, or for `limit`.
pub fn run(mut command: Command, limit: Duration) -> io::Result<Ran> {
    // Unlike a pipe, a file never makes the writer or the reader wait.
    let file = || memfd_create("output", MemfdFlags::CLOEXEC).map(File::from);
    let (output, errors) = (file()?, file()?);
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(errors.try_clone()?);
    let status = Process::spawn(command)?.finish(limit);
    let text = |mut file: File| file.rewind().and_then(|()| io::read_to_string(file)).unwrap_or_default();
    Ok(Ran { status, output: text(output), errors: text(errors) })
}

/// A running child.
pub struct Process {
    child: Child,
    /// Disconnects when the child has ended.
    ended: Receiver<()>,
}

impl Process {
    /// Starts a child. It takes the command, so that the parent's copies of the child's descriptors are closed.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let mut child = shield_from_signals(&mut command).spawn()?;
        let (sender, ended) = mpsc::channel();
        let pid = Pid::from_child(&child);
        // This does not reap, so the PID stays ours to kill.
        let watch = move || {
            let _sender = sender;
            let _ =
                rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
        };
        if let Err(error) = thread::Builder::new().spawn(watch) {
            let _ = child.kill();
            let _ = child.try_wait();
            return Err(error);
        }
        Ok(Self { child, ended })
    }

    /// Waits for the child's exit status. Gives `None`, and kills the child, if it has not ended within `limit`.
    pub fn finish(mut self, limit: Duration) -> Option<ExitStatus> {
        if self.ends_within(limit) {
            return self.child.wait().ok();
        }
        let _ = self.child.kill();
        if self.ends_within(KILL_GRACE) {
            let _ = self.child.wait();
        } else {
            let _ = thread::Builder::new().spawn(move || self.child.wait());
        }
        None
    }

    fn ends_within(&self, limit: Duration) -> bool {
        self.ended.recv_timeout(limit) != Err(RecvTimeoutError::Timeout)
    }
}
