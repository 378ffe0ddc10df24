//! The parent's end of one NVML child.

use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::process::{KILL_GRACE, Process};
use super::root::DriverRoot;
use super::sockets;
use super::wire::{Answer, CHILD_MARKER, Channel, Reply, Request};
use crate::gpu::answer::session_lost;
use crate::gpu::{DriverError, DriverErrorKind};

/// How to start a child.
#[derive(Debug, Clone)]
pub struct Launcher {
    pub program: PathBuf,
    pub root: DriverRoot,
    /// The deadline of a call.
    pub timeout: Duration,
    /// The host's `/proc`, where the child will run in a PID namespace of its own.
    pub host_proc: Option<PathBuf>,
}

/// Why a child gave no reply. It has been ended.
#[derive(Debug, thiserror::Error)]
pub enum Silence {
    #[error("the driver did not answer within {}", humantime::format_duration(*.0))]
    Hung(Duration),
    #[error("the driver's process died ({0})")]
    Died(std::process::ExitStatus),
    #[error("the driver's process gave no readable answer ({0})")]
    Garbled(io::Error),
    #[error("the session has ended")]
    Ended,
}

/// A child with NVML open. The drop waits for it to close every handle.
pub struct Connection {
    channel: Channel,
    /// `None` after a [`Silence`].
    child: Option<Process>,
    timeout: Duration,
}

impl Launcher {
    pub fn connect(&self) -> Result<Connection, DriverError> {
        // Reads work without the sockets, and a reset that fails for want of them says so.
        let _ = sockets::link(&self.root);
        let mut connection = self.spawn().map_err(|error| DriverError {
            kind: DriverErrorKind::Other,
            message: format!(
                "cannot run {} to call the driver: {error}; check that /proc is mounted and that processes can be started",
                self.program.display()
            ),
        })?;
        connection.receive(self.timeout).map_err(|silence| session_lost("start NVML", silence))??;
        Ok(connection)
    }

    fn spawn(&self) -> io::Result<Connection> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(&self.program);
        command.arg0("migd-nvml").arg(CHILD_MARKER).arg(&self.root.0);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        Ok(Connection { channel: Channel::new(ours), child: Some(Process::spawn(command)?), timeout: self.timeout })
    }
}

impl Connection {
    /// Sends a request, and waits for the first reply.
    pub fn ask(&mut self, request: &Request, timeout: Duration) -> Result<Reply, Silence> {
        if self.child.is_none() {
            return Err(Silence::Ended);
        }
        self.channel.send(request).map_err(|error| self.abandon(error, timeout))?;
        self.receive(timeout)
    }

    pub fn receive(&mut self, timeout: Duration) -> Result<Result<Answer, DriverError>, Silence> {
        // A socket refuses a timeout of zero.
        let limited = self.channel.socket().set_read_timeout(Some(timeout.max(Duration::from_millis(1))));
        limited.and_then(|()| self.channel.receive()).map_err(|error| self.abandon(error, timeout))
    }

    fn abandon(&mut self, error: io::Error, timeout: Duration) -> Silence {
        let timed_out = matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut);
        let patience = if timed_out { Duration::ZERO } else { KILL_GRACE };
        match self.child.take().and_then(|child| child.finish(patience)) {
            _ if timed_out => Silence::Hung(timeout),
            Some(status) => Silence::Died(status),
            None => Silence::Garbled(error),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // The end of its input tells the child to shut NVML down and exit.
        let _ = self.channel.socket().shutdown(Shutdown::Write);
        if let Some(child) = self.child.take() {
            child.finish(self.timeout);
        }
    }
}
