//! The parent's end of a session.

use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::process::{KILL_GRACE, Process};
use super::root::DriverRoot;
use super::wire::{CHILD_MARKER, Channel, Part, Reply, Request};
use crate::gpu::answer::session_lost;
use crate::gpu::{DriverError, DriverErrorKind, Session};
use crate::model::{Observation, PciAddress, Step};

pub struct NvmlSession {
    channel: Channel,
    /// `None` once the session is lost.
    child: Option<Process>,
    timeout: Duration,
}

impl NvmlSession {
    pub fn open(program: &Path, root: &DriverRoot, timeout: Duration) -> Result<Self, DriverError> {
        let mut session = Self::spawn(program, root, timeout).map_err(|error| DriverError {
            kind: DriverErrorKind::Other,
            message: format!(
                "cannot run {} to call the driver: {error}; check that /proc is mounted and that processes can be started",
                program.display()
            ),
        })?;
        session.exchange(None, "start NVML")?;
        Ok(session)
    }

    fn spawn(program: &Path, root: &DriverRoot, timeout: Duration) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // A socket refuses a timeout of zero.
        ours.set_read_timeout(Some(timeout.max(Duration::from_millis(1))))?;
        let mut command = Command::new(program);
        command.arg0("migd-nvml").arg(CHILD_MARKER).arg(&root.0).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        Ok(Self { channel: Channel::new(ours), child: Some(Process::spawn(command)?), timeout })
    }

    /// Sends the request and gathers the reply. Only a read fills the observation.
    fn exchange(&mut self, request: Option<Request>, what: &str) -> Result<Observation, DriverError> {
        if self.child.is_none() {
            return Err(session_lost(what, "the session has ended"));
        }
        if let Some(request) = request {
            self.channel.send(&request).map_err(|error| self.abandon(what, &error))?;
        }
        let mut observation = Observation::default();
        loop {
            match self.channel.receive::<Reply>().map_err(|error| self.abandon(what, &error))?? {
                Part::DriverVersion(version) => observation.driver_version = version,
                Part::Gpu(gpu) => observation.gpus.push(*gpu),
                Part::Lost(lost) => observation.lost.push(lost),
                Part::Done => return Ok(observation),
            }
        }
    }

    fn abandon(&mut self, what: &str, error: &io::Error) -> DriverError {
        let timed_out = matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut);
        let patience = if timed_out { Duration::ZERO } else { KILL_GRACE };
        let cause = match self.child.take().and_then(|child| child.finish(patience)) {
            _ if timed_out => format!("the driver did not answer within {}", humantime::format_duration(self.timeout)),
            Some(status) => format!("the driver's process died ({status})"),
            None => format!("the driver's process gave no readable answer ({error})"),
        };
        session_lost(what, cause)
    }
}

impl Session for NvmlSession {
    fn observe(&mut self) -> Result<Observation, DriverError> {
        let mut observation = self.exchange(Some(Request::Observe), "read the GPUs")?;
        observation.gpus.sort_by_key(|gpu| gpu.address);
        Ok(observation)
    }

    fn change(&mut self, gpu: PciAddress, step: &Step) -> Result<(), DriverError> {
        self.exchange(Some(Request::Change(gpu, step.clone())), &step.to_string()).map(drop)
    }
}

impl Drop for NvmlSession {
    fn drop(&mut self) {
        // The end of its input tells the child to shut NVML down and exit.
        let _ = self.channel.socket().shutdown(Shutdown::Write);
        if let Some(child) = self.child.take() {
            child.finish(self.timeout);
        }
    }
}
