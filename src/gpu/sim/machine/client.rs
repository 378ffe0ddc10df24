//! A caller's way into the machine, through its faults, permissions and lock.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::changes::Caller;
use super::code::{self, Code};
use super::{Call, Change, Confidential, Effect, Gpu, Machine, Quirk, Store, Trap};

/// The id that an ignored create gives. No instance has it.
const NO_INSTANCE: u32 = super::gpu::MAX_ID;
const PAUSE_POLL: Duration = Duration::from_millis(5);

/// Why a call gave no result. The in-process driver and the stand-in library each act out a hang or a crash.
#[derive(Debug)]
pub enum Failure {
    Code(Code),
    Hang,
    Crash,
    Storage(io::Error),
}

impl From<Code> for Failure {
    fn from(code: Code) -> Self {
        Self::Code(code)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Storage(error)
    }
}

/// An NVML session.
pub struct Client {
    store: Arc<Store>,
    id: u64,
    root: bool,
    lease: Option<File>,
}

impl Client {
    pub fn init(store: Arc<Store>, root: bool) -> Result<Self, Failure> {
        store.pass(Call::Init, None)?;
        let status = store.read(Machine::driver_status)?;
        if status == Err(code::VERSION_MISMATCH) {
            store.update(|machine| machine.counters.mismatches += 1)?;
        }
        status?;
        let (id, lease) = store.update(|machine| {
            let id = machine.new_lease();
            let lease = store.lease(id)?;
            machine.open_session(id);
            io::Result::Ok((id, lease))
        })??;
        Ok(Self { store, id, root, lease })
    }

    /// Lets the faults of a call that changes nothing strike.
    pub fn pass(&self, call: Call, slot: Option<u32>) -> Result<(), Failure> {
        self.store.pass(call, slot)
    }

    pub fn read<T>(&self, look: impl FnOnce(&Machine) -> Result<T, Code>) -> Result<T, Failure> {
        Ok(self.store.read(|machine| machine.check_session(Some(self.id)).and_then(|()| look(machine)))??)
    }

    /// A read that depends on the processes on a GPU.
    pub fn read_users<T>(&self, slot: u32, look: impl FnOnce(&Machine) -> Result<T, Code>) -> Result<T, Failure> {
        Ok(self
            .store
            .read_users(slot, |machine| machine.check_session(Some(self.id)).and_then(|()| look(machine)))??)
    }

    /// A read of instances or placements, which needs privilege.
    pub fn list<T>(&self, slot: u32, look: impl FnOnce(&Machine, &Gpu) -> Result<T, Code>) -> Result<T, Failure> {
        self.read(|machine| match machine.gpu(slot)? {
            gpu if !gpu.has_mig() => Err(code::NOT_SUPPORTED),
            _ if !machine.host.may_list(self.root) => Err(code::NO_PERMISSION),
            gpu => look(machine, gpu),
        })
    }

    /// Makes a change, and gives the activation status of a mode change, or the id of a new instance.
    pub fn change(&self, slot: u32, change: Change) -> Result<u32, Failure> {
        self.store.change(slot, change, Caller { session: Some(self.id), ..Caller::default() }, self.root)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // On disk the end of the lease is enough, and it needs no write.
        self.store.end_lease(self.id);
        if self.lease.is_none() {
            let _ = self.store.update(|machine| machine.sessions.retain(|id| *id != self.id));
        }
    }
}

impl Machine {
    /// Counts a call, and gives the first trap that it springs.
    fn spring(&mut self, call: Call, slot: Option<u32>) -> Option<Trap> {
        let mut sprung = None;
        for trap in self.faults.iter_mut().filter(|trap| trap.watches(call, slot)) {
            trap.seen += 1;
            if trap.seen >= trap.nth && sprung.is_none() {
                trap.fired += 1;
                sprung = Some(*trap);
            }
        }
        sprung
    }

    /// An id that no earlier machine in the same place has used.
    pub fn new_lease(&self) -> u64 {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let taken = self.sessions.iter().copied().chain(self.users.iter().filter_map(|user| user.lease));
        taken.fold(now, |id, taken| id.max(taken + 1))
    }

    /// Starts each GPU that nothing has kept initialised.
    fn open_session(&mut self, id: u64) {
        let mut cold = 0;
        if self.sessions.is_empty() {
            for gpu in &mut self.gpus {
                if gpu.has(Quirk::ForgetsInstances) {
                    gpu.instances.clear();
                }
                if !gpu.persistence && self.users.iter().all(|user| user.slot != gpu.slot) {
                    cold += 1;
                    gpu.confidential = match gpu.confidential {
                        Confidential::Off => Confidential::Off,
                        Confidential::On => Confidential::Used,
                        Confidential::Used | Confidential::Disabled => Confidential::Disabled,
                    };
                }
            }
        }
        self.sessions.push(id);
        self.counters.sessions += 1;
        self.delay = self.host.delays.init + self.host.delays.cold_gpu * f64::from(cold);
    }

    /// Fails unless the session is still open. A session does not outlive the driver that it was opened on.
    fn check_session(&self, session: Option<u64>) -> Result<(), Code> {
        self.driver_status()?;
        if session.is_none_or(|id| self.sessions.contains(&id)) { Ok(()) } else { Err(code::UNINITIALIZED) }
    }
}

impl Store {
    /// Resets one GPU, as `nvidia-smi -r` does.
    pub fn reset(&self, slot: u32, root: bool) -> Result<(), Failure> {
        self.reset_among(slot, &[slot], root)
    }

    /// Resets one of the GPUs that a single command names.
    pub fn reset_among(&self, slot: u32, named: &[u32], root: bool) -> Result<(), Failure> {
        let partial =
            self.read(|machine| machine.gpus.iter().any(|gpu| gpu.has_mig() && !named.contains(&gpu.slot)))?;
        self.change(slot, Change::Reset, Caller { partial, ..Caller::default() }, root).map(drop)
    }

    fn change(&self, slot: u32, change: Change, caller: Caller, root: bool) -> Result<u32, Failure> {
        let call = change.call();
        let trap = self.spring(call, Some(slot))?;
        let forced = match trap.filter(|trap| !trap.after).map(|trap| trap.effect) {
            Some(Effect::Code(code)) => Some(Err(code)),
            Some(Effect::Ignore) => Some(Ok(if call == Call::SetMode { code::SUCCESS } else { NO_INSTANCE })),
            Some(effect) => self.suffer(call, effect).map(|()| None)?,
            None => None,
        };
        let polled = trap.is_some_and(|trap| trap.effect == Effect::Held);
        let caller = Caller { polled, needs_sockets: self.needs_sockets, ..caller };
        let result = self.update(|machine| {
            machine.check_session(caller.session)?;
            let denied = (!machine.host.may_change(root)).then_some(Err(code::NO_PERMISSION));
            machine.change(slot, change, caller, forced.or(denied))
        })?;
        if let Some(trap) = trap.filter(|trap| trap.after) {
            self.suffer(call, trap.effect)?;
        }
        Ok(result?)
    }

    fn pass(&self, call: Call, slot: Option<u32>) -> Result<(), Failure> {
        self.spring(call, slot)?.map_or(Ok(()), |trap| self.suffer(call, trap.effect))
    }

    fn spring(&self, call: Call, slot: Option<u32>) -> io::Result<Option<Trap>> {
        let watched = self.read(|machine| machine.faults.iter().any(|trap| trap.watches(call, slot)))?;
        if watched { self.update(|machine| machine.spring(call, slot)) } else { Ok(None) }
    }

    fn suffer(&self, call: Call, effect: Effect) -> Result<(), Failure> {
        if matches!(effect, Effect::Hang | Effect::Pause) {
            self.update(|machine| machine.paused = Some(call))?;
        }
        match effect {
            Effect::Code(code) => Err(Failure::Code(code)),
            Effect::Ignore | Effect::Held => Ok(()),
            Effect::Hang => Err(Failure::Hang),
            Effect::Crash => Err(Failure::Crash),
            Effect::Pause => {
                while self.read(|machine| machine.paused.is_some())? {
                    std::thread::sleep(PAUSE_POLL);
                }
                Ok(())
            }
        }
    }
}
