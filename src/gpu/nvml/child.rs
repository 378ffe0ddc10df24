//! The short-lived process in which NVML is open.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, getpid, kill_process};

use super::caps::Minors;
use super::ffi::{Library, OpenError};
use super::profiles::Catalogue;
use super::root::DriverRoot;
use super::wire::{CHILD_MARKER, Channel, Part, Reply, Request};
use super::{change, read};
use crate::gpu::answer::fails_every_gpu;
use crate::gpu::{DriverError, DriverErrorKind};
use crate::model::LostGpu;

/// Serves one session if this process was started as the NVML child. Call it first in `main`.
pub fn run_if_child() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    arguments.next().filter(|first| first == CHILD_MARKER)?;
    let root = DriverRoot(arguments.next()?.into());
    // Otherwise ps would call it "exe".
    let _ = std::fs::write("/proc/self/comm", "migd-nvml");
    Some(if serve(&root).is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn serve(root: &DriverRoot) -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    die_with_peer(socket.try_clone()?)?;
    let mut channel = Channel::new(socket);
    let mut server = match open(root) {
        Ok(library) => Server { library, catalogue: Catalogue::default(), minors: Minors::new(root) },
        Err(error) => return channel.send(&Reply::Err(error)),
    };
    channel.send(&Reply::Ok(Part::Done))?;
    while let Ok(request) = channel.receive() {
        let result = match request {
            Request::Observe => server.observe(&mut channel)?,
            Request::Change(gpu, step) => {
                change::make(&server.library, &mut server.catalogue, gpu, &step).map_err(|code| code.error(step))
            }
        };
        channel.send(&result.map(|()| Part::Done))?;
    }
    Ok(())
}

/// Ends this process when the parent goes, even in the middle of a call.
///
/// `PR_SET_PDEATHSIG` would not do: it follows the thread that spawned the child, and a session may outlive that.
fn die_with_peer(socket: UnixStream) -> io::Result<()> {
    let watch = move || {
        // With no events asked for, only a hang-up is reported.
        if rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::empty())], None)).is_ok() {
            let _ = kill_process(getpid(), Signal::KILL);
        }
    };
    std::thread::Builder::new().spawn(watch).map(drop)
}

fn open(root: &DriverRoot) -> Result<Library, DriverError> {
    Library::open(&root.library()?).map_err(|error| match error {
        OpenError::Init(code) => code.error("start NVML"),
        OpenError::Load(cause) => DriverError {
            kind: DriverErrorKind::NotLoaded,
            message: format!("cannot load NVML: {cause}; install the NVIDIA driver, or set driver-root to where it is"),
        },
    })
}

struct Server {
    library: Library,
    catalogue: Catalogue,
    minors: Minors,
}

impl Server {
    fn observe(&mut self, channel: &mut Channel) -> io::Result<Result<(), DriverError>> {
        let (version, count) = match self.library.driver_version().and_then(|it| Ok((it, self.library.count()?))) {
            Ok(found) => found,
            Err(code) => return Ok(Err(code.error("count the GPUs"))),
        };
        channel.send(&Reply::Ok(Part::DriverVersion(version)))?;
        for index in 0..count {
            let mut address = None;
            let gpu = read::gpu(&self.library, &mut self.catalogue, &self.minors, index, &mut address);
            channel.send(&Reply::Ok(match gpu.map_err(|code| code.error(format!("read GPU {index}"))) {
                Ok(gpu) => Part::Gpu(Box::new(gpu)),
                Err(error) if fails_every_gpu(&error) => return Ok(Err(error)),
                Err(error) => Part::Lost(LostGpu { index, address, error: error.message }),
            }))?;
        }
        Ok(Ok(()))
    }
}
