//! The parent's end of one NVML child.

use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::process::{KILL_GRACE, Process};
use super::root::DriverRoot;
use super::sockets;
use super::wire::{Answer, CHILD_MARKER, Channel, Reply, Request};
use crate::gpu::answer::session_lost;
use crate::gpu::{DriverError, DriverErrorKind};

/// How soon a child that may be stopped notices it.
const STOP_POLL: Duration = Duration::from_millis(5);

/// How to start a child.
#[derive(Debug, Clone)]
pub struct Launcher {
    pub program: PathBuf,
    pub root: DriverRoot,
    /// The deadline of a call.
    pub timeout: Duration,
    /// The host's `/proc`, where the child will run in a PID namespace of its own.
    pub host_proc: Option<PathBuf>,
    /// Once this is set, the child is killed.
    pub stop: Option<Arc<AtomicBool>>,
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
    stop: Option<Arc<AtomicBool>>,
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
        let (child, stop) = (Some(Process::spawn(command)?), self.stop.clone());
        Ok(Connection { channel: Channel::new(ours), child, timeout: self.timeout, stop })
    }
}

impl Connection {
    /// Sends a request, and waits for the first reply.
    pub fn ask(&mut self, request: &Request, timeout: Duration) -> Result<Reply, Silence> {
        self.send(request, timeout)?;
        self.receive(timeout)
    }

    pub fn send(&mut self, request: &Request, timeout: Duration) -> Result<(), Silence> {
        if self.child.is_none() {
            return Err(Silence::Ended);
        }
        self.channel.send(request).map_err(|error| self.abandon(error, timeout))
    }

    pub fn receive(&mut self, timeout: Duration) -> Result<Result<Answer, DriverError>, Silence> {
        self.await_input(timeout)?;
        // With the input there, this only sets the deadline for the rest of the line.
        let limited = self.channel.await_input(timeout);
        limited.and_then(|()| self.channel.receive()).map_err(|error| self.abandon(error, timeout))
    }

    fn await_input(&mut self, timeout: Duration) -> Result<(), Silence> {
        let began = Instant::now();
        while !self.stop.as_ref().is_some_and(|stop| stop.load(Ordering::SeqCst)) {
            let left = timeout.saturating_sub(began.elapsed());
            match self.channel.await_input(if self.stop.is_some() { left.min(STOP_POLL) } else { left }) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if is_timeout(&error) && began.elapsed() < timeout => {}
                outcome => return outcome.map_err(|error| self.abandon(error, timeout)),
            }
        }
        self.child.take().and_then(|child| child.finish(Duration::ZERO));
        Err(Silence::Ended)
    }

    fn abandon(&mut self, error: io::Error, timeout: Duration) -> Silence {
        let timed_out = is_timeout(&error);
        let grace = if timed_out { Duration::ZERO } else { KILL_GRACE };
        match self.child.take().and_then(|child| child.finish(grace)) {
            _ if timed_out => Silence::Hung(timeout),
            Some(status) => Silence::Died(status),
            None => Silence::Garbled(error),
        }
    }
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut)
}

impl Drop for Connection {
    fn drop(&mut self) {
        // The end of its input tells the child to shut NVML down and exit.
        let _ = self.channel.socket().shutdown(Shutdown::Write);
        if self.stop.is_some() && self.child.is_some() {
            let _ = self.await_input(self.timeout);
        }
        if let Some(child) = self.child.take() {
            child.finish(self.timeout);
        }
    }
}
