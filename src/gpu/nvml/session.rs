//! A session on the real driver. A read that hangs or crashes costs one child and one GPU, not the session.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use super::connection::{Connection, Launcher, Silence};
use super::hangs::{Hangs, PROBE};
use super::wire::{Answer, Read, Request, Which};
use super::{lost, users};
use crate::gpu::answer::{Code, failed_to, fails_every_gpu, session_lost, unanswered, unreadable};
use crate::gpu::{DriverError, DriverErrorKind, Fabric, Measurements, Session};
use crate::model::{Gpu, LostGpu, Observation, PciAddress, Step};

/// How many GPUs may take the whole deadline in one session. After that the driver itself is the likely cause, and the
/// rest are only probed.
const WHOLE_DEADLINES: usize = 2;

/// A session, served by one child at a time.
pub struct NvmlSession {
    launcher: Launcher,
    /// `None` after a read has ended the child, until the next call starts another.
    connection: Option<Connection>,
    hangs: Hangs,
    /// The GPUs that have hung in this session, which it does not touch again.
    skipped: Vec<(Which, Unread)>,
    /// Learnt from reads, so that a hang is remembered under both of a GPU's names.
    indexes: BTreeMap<PciAddress, u32>,
}

/// A read that failed.
#[derive(Clone)]
struct Unread {
    address: Option<PciAddress>,
    cause: DriverError,
}

impl NvmlSession {
    pub fn open(launcher: Launcher, hangs: Hangs) -> Result<Self, DriverError> {
        let connection = Some(launcher.connect()?);
        Ok(Self { launcher, connection, hangs, skipped: Vec::new(), indexes: BTreeMap::new() })
    }

    fn connection(&mut self) -> Result<&mut Connection, DriverError> {
        let connection = self.connection.take().map_or_else(|| self.launcher.connect(), Ok)?;
        Ok(self.connection.insert(connection))
    }

    fn call(&mut self, request: &Request, what: &str) -> Result<Answer, DriverError> {
        self.call_while(request, what, &mut || ())
    }

    fn call_while(
        &mut self,
        request: &Request,
        what: &str,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<Answer, DriverError> {
        let timeout = self.launcher.timeout;
        let connection = self.connection()?;
        let sent = connection.send(request, timeout);
        meanwhile();
        let reply = sent.and_then(|()| connection.receive(timeout)).map_err(|silence| session_lost(what, silence))?;
        reply.map_err(|cause| failed_to(what, cause))
    }

    fn skipped(&self, which: Which) -> Option<&Unread> {
        let is_it = |(name, unread): &&(Which, Unread)| match (which, *name) {
            (Which::Address(address), _) => unread.address == Some(address),
            (Which::Index(index), Which::Address(address)) => self.indexes.get(&address) == Some(&index),
            (which, name) => which == name,
        };
        self.skipped.iter().find(is_it).map(|(_, unread)| unread)
    }

    fn deadline(&self, which: Which) -> Duration {
        let whole = self.launcher.timeout;
        if self.hangs.has(which) || self.skipped.len() >= WHOLE_DEADLINES { whole.min(PROBE) } else { whole }
    }

    /// Reads one GPU. The outer error is a child that cannot be started.
    fn read(&mut self, which: Which) -> Result<Result<Read, Unread>, DriverError> {
        if let Some(unread) = self.skipped(which) {
            return Ok(Err(unread.clone()));
        }
        let mut address = if let Which::Address(address) = which { Some(address) } else { None };
        let deadline = self.deadline(which);
        let connection = self.connection()?;
        let mut reply = connection.ask(&Request::Read(which), deadline);
        if let Ok(Ok(Answer::Reading(found))) = reply {
            address = Some(found);
            reply = connection.receive(deadline);
        }
        let cause = match reply {
            Ok(Ok(Answer::Gpu(read))) => {
                self.indexes.insert(read.gpu.address, read.gpu.index);
                self.names(which, address).for_each(|name| self.hangs.remove(name));
                return Ok(Ok(*read));
            }
            Ok(Ok(_)) => Code::UNKNOWN.cause(),
            Ok(Err(cause)) => cause,
            Err(silence @ Silence::Ended) => unanswered(DriverErrorKind::SessionLost, silence),
            Err(silence) => return Ok(Err(self.give_up(which, address, silence))),
        };
        Ok(Err(Unread { address, cause }))
    }

    /// The GPUs, with the users that only `/proc` shows. A GPU whose users the driver cannot list must not look idle.
    fn with_users(&self, mut reads: Vec<Read>) -> Result<Vec<Gpu>, DriverError> {
        let host_proc = self.launcher.host_proc.as_deref();
        let unlisted = reads.iter_mut().filter(|read| host_proc.is_some() || !read.lists_users);
        users::add(host_proc.unwrap_or(Path::new("/proc")), host_proc.is_some(), unlisted.map(|read| &mut read.gpu))?;
        Ok(reads.into_iter().map(|read| read.gpu).collect())
    }

    fn give_up(&mut self, which: Which, address: Option<PciAddress>, silence: Silence) -> Unread {
        self.connection = None;
        let Silence::Hung(waited) = silence else {
            return Unread { address, cause: unanswered(DriverErrorKind::GpuLost, silence) };
        };
        // A probe repeats the first verdict, so that the status does not change with every read.
        let waited = if self.hangs.has(which) { self.launcher.timeout } else { waited };
        let unread = Unread { address, cause: unanswered(DriverErrorKind::GpuLost, Silence::Hung(waited)) };
        self.names(which, address).for_each(|name| self.hangs.add(name));
        self.skipped.push((which, unread.clone()));
        unread
    }

    fn names(&self, which: Which, address: Option<PciAddress>) -> impl Iterator<Item = Which> {
        let index = address.and_then(|address| self.indexes.get(&address).copied());
        [Some(which), address.map(Which::Address), index.map(Which::Index)].into_iter().flatten()
    }
}

impl Session for NvmlSession {
    fn observe(&mut self) -> Result<Observation, DriverError> {
        let Answer::Count { driver_version, gpus } = self.call(&Request::Count, "count the GPUs")? else {
            return Err(Code::UNKNOWN.error("count the GPUs"));
        };
        let mut observation = Observation { driver_version, ..Observation::default() };
        let mut reads = Vec::new();
        for index in 0..gpus {
            match self.read(Which::Index(index))? {
                Ok(read) => reads.push(read),
                Err(Unread { cause, .. }) if fails_every_gpu(&cause) => {
                    return Err(failed_to(format!("read GPU {index}"), cause));
                }
                Err(Unread { address, cause }) => {
                    observation.lost.push(LostGpu { index, address, error: cause.message })
                }
            }
        }
        observation.gpus = self.with_users(reads)?;
        observation.gpus.sort_by_key(|gpu| gpu.address);
        lost::locate(&self.launcher.root, &mut observation);
        for (which, unread) in &mut self.skipped {
            let located = observation.lost.iter().find(|lost| Which::Index(lost.index) == *which);
            unread.address = unread.address.or(located.and_then(|lost| lost.address));
            unread.address.into_iter().for_each(|address| self.hangs.add(Which::Address(address)));
        }
        Ok(observation)
    }

    fn observe_gpu(&mut self, address: PciAddress) -> Result<Gpu, DriverError> {
        let read = self.read(Which::Address(address))?.map_err(|unread| unreadable(address, unread.cause))?;
        Ok(self.with_users(vec![read])?.remove(0))
    }

    fn sample(&mut self, gpu: PciAddress) -> Result<bool, DriverError> {
        let answer = self.call(&Request::Sample(gpu), &format!("measure GPU {gpu}"))?;
        Ok(matches!(answer, Answer::Sampled(true)))
    }

    fn measure(&mut self, gpu: PciAddress) -> Result<Measurements, DriverError> {
        let what = format!("measure GPU {gpu}");
        match self.call(&Request::Measure(gpu), &what)? {
            Answer::Measured(figures) => Ok(figures),
            _ => Err(Code::UNKNOWN.error(what)),
        }
    }

    fn fabric(&mut self, gpu: PciAddress) -> Result<Fabric, DriverError> {
        let what = format!("read the fabric state of GPU {gpu}");
        match self.call(&Request::Fabric(gpu), &what)? {
            Answer::Fabric(fabric) => Ok(fabric),
            _ => Err(Code::UNKNOWN.error(what)),
        }
    }

    fn change(&mut self, gpu: PciAddress, step: &Step) -> Result<(), DriverError> {
        self.change_while(gpu, step, &mut || ())
    }

    fn change_while(&mut self, gpu: PciAddress, step: &Step, meanwhile: &mut dyn FnMut()) -> Result<(), DriverError> {
        match self.skipped(Which::Address(gpu)) {
            Some(unread) => Err(failed_to(step, unread.cause.clone())),
            None => self.call_while(&Request::Change(gpu, step.clone()), &step.to_string(), meanwhile).map(drop),
        }
    }
}
