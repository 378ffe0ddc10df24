//! What migd and its NVML child say to each other: one JSON value a line.
//!
//! The channel is a socket on the child's standard input, where nothing that the library prints can reach it.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::gpu::{DriverError, Fabric, Measurements};
use crate::model::{Gpu, PciAddress, Step};

/// The child's first argument. The second is the driver root.
pub const CHILD_MARKER: &str = "--nvml-child";

/// What migd asks of the child.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Count,
    /// One GPU at a time, so that each has a deadline of its own.
    Read(Which),
    Sample(PciAddress),
    Measure(PciAddress),
    Fabric(PciAddress),
    Change(PciAddress, Step),
}

/// A GPU to read. Its address is unknown until it has answered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Which {
    Index(u32),
    Address(PciAddress),
}

/// The child answers its start, and each request, with one of these. A request's error gives only the cause.
pub type Reply = Result<Answer, DriverError>;

/// What the child says when a request succeeds.
#[derive(Serialize, Deserialize)]
pub enum Answer {
    Count {
        driver_version: String,
        gpus: u32,
    },
    /// Comes before the reply to a read, so that a GPU that then fails or hangs can be named.
    Reading(PciAddress),
    Gpu(Box<Read>),
    Sampled(bool),
    Measured(Measurements),
    Fabric(Fabric),
    Done,
}

/// One GPU as the child has read it.
#[derive(Serialize, Deserialize)]
pub struct Read {
    pub gpu: Gpu,
    /// False if the driver does not offer one of its process lists, so that the GPU may only look idle.
    pub lists_users: bool,
}

/// Either end of the socket.
pub struct Channel(BufReader<UnixStream>);

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub fn socket(&self) -> &UnixStream {
        self.0.get_ref()
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.socket().write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }

    /// Waits until there is something to receive, or the peer has gone.
    pub fn await_input(&mut self, timeout: Duration) -> io::Result<()> {
        // A socket refuses a timeout of zero.
        self.socket().set_read_timeout(Some(timeout.max(Duration::from_millis(1))))?;
        self.0.fill_buf().map(drop)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}
