//! What migd and its NVML child say to each other: one JSON value a line.
//!
//! The channel is a socket on the child's standard input, where nothing that the library prints can reach it.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::gpu::DriverError;
use crate::model::{Gpu, LostGpu, PciAddress, Step};

/// The child's first argument. The second is the driver root.
pub const CHILD_MARKER: &str = "--nvml-child";

#[derive(Serialize, Deserialize)]
pub enum Request {
    Observe,
    Change(PciAddress, Step),
}

/// The start of the child, and each request, ends in `Done` or an error.
pub type Reply = Result<Part, DriverError>;

/// A read comes in parts, so that each GPU has a deadline of its own.
#[derive(Serialize, Deserialize)]
pub enum Part {
    DriverVersion(String),
    Gpu(Box<Gpu>),
    Lost(LostGpu),
    Done,
}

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

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}
