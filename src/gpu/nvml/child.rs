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
use super::usage::Samples;
use super::wire::{Answer, CHILD_MARKER, Channel, Reply, Request};
use super::{change, read};
use crate::gpu::answer::Code;
use crate::gpu::{DriverError, DriverErrorKind};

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
    let library = &match open(root) {
        Ok(library) => library,
        Err(error) => return channel.send(&Reply::Err(error)),
    };
    let mut server =
        Server { library, catalogue: Catalogue::default(), minors: Minors::new(root), samples: Samples::default() };
    channel.send(&Reply::Ok(Answer::Done))?;
    while let Ok(request) = channel.receive() {
        let reply: Reply = server.answer(request, &mut channel).map_err(Code::cause);
        channel.send(&reply)?;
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

struct Server<'a> {
    library: &'a Library,
    catalogue: Catalogue,
    minors: Minors,
    samples: Samples<'a>,
}

impl Server<'_> {
    fn answer(&mut self, request: Request, channel: &mut Channel) -> Result<Answer, Code> {
        let Self { library, catalogue, minors, samples } = self;
        match request {
            Request::Count => Ok(Answer::Count { driver_version: library.driver_version()?, gpus: library.count()? }),
            Request::Read(which) => {
                // If the channel has failed, so will the reply.
                let announce = |address| drop(channel.send(&Reply::Ok(Answer::Reading(address))));
                read::gpu(library, catalogue, minors, which, announce).map(|read| Answer::Gpu(Box::new(read)))
            }
            Request::Sample(gpu) => samples.take(library, gpu).map(Answer::Sampled),
            Request::Measure(gpu) => samples.measure(library, gpu).map(Answer::Measured),
            Request::Fabric(gpu) => library.by_address(gpu)?.fabric().map(Answer::Fabric),
            Request::Change(gpu, step) => change::make(library, catalogue, gpu, &step).map(|()| Answer::Done),
        }
    }
}
