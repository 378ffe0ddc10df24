//! What each change does to the machine.

use std::path::Path;

use super::code::{self, Code};
use super::{Call, Change, Gpu, Machine, Quirk, Record, Reset, User, UserKind};

/// Who asks for a change, and in what circumstances.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Caller {
    pub session: Option<u64>,
    /// A real process, which reaches a daemon only if its socket is there.
    pub needs_sockets: bool,
    /// A poller has the GPU open.
    pub polled: bool,
    /// A reset that leaves some GPUs of the machine out.
    pub partial: bool,
}

impl Machine {
    /// Makes and records a change, unless a fault has `forced` the answer. Gives the activation status or the new id.
    pub(super) fn change(
        &mut self,
        slot: u32,
        change: Change,
        caller: Caller,
        forced: Option<Result<u32, Code>>,
    ) -> Result<u32, Code> {
        let index = self.index_of(slot)?;
        let gpu = &self.gpus[index];
        let (profile, start) = match change {
            Change::CreateGi { profile_id, placement } => {
                (gpu.profile(profile_id).ok().map(|it| it.name.clone()), placement.map(|(start, _)| start))
            }
            Change::DestroyGi { gi } | Change::CreateCi { gi, .. } | Change::DestroyCi { gi, .. } => {
                gpu.instance(gi).ok().map(|it| (it.profile.clone(), it.start)).unzip()
            }
            Change::SetMode(_) | Change::Reset => (None, None),
        };
        let (address, was_enabled) = (gpu.address.clone(), gpu.enabled);
        let result = forced.unwrap_or_else(|| self.carry_out(index, change, caller));

        let call = change.call();
        self.counters.changes += u64::from(call.is_change());
        self.counters.resets += u64::from(call == Call::Reset);
        if result.is_ok() && forced.is_none() {
            self.counters.destroys += u64::from(call == Call::DestroyGi);
            self.counters.compute_destroys += u64::from(call == Call::DestroyCi);
            let (delays, gpu) = (self.host.delays, &self.gpus[index]);
            self.delay = match change {
                Change::SetMode(_) if gpu.is_ampere() && gpu.enabled != was_enabled => delays.set_mode,
                Change::SetMode(_) => 0.0,
                Change::CreateGi { .. } => delays.create_gi,
                Change::DestroyGi { .. } => delays.destroy_gi,
                Change::CreateCi { .. } => delays.create_ci,
                Change::DestroyCi { .. } => delays.destroy_ci,
                Change::Reset => delays.reset,
            };
        }
        let code = result.err().unwrap_or(code::SUCCESS);
        let (started, ended) = (self.now, self.now + self.delay);
        self.log.push(Record { call, gpu: index, address, profile, start, code, started, ended });
        result
    }

    /// Whether anything but the caller has the GPU open and will not let go.
    fn is_held(&self, slot: u32, caller: Caller) -> bool {
        let lets_go =
            |user: &User| user.kind.socket().is_some_and(|it| !caller.needs_sockets || Path::new(it).exists());
        caller.polled
            || (self.host.nvidia_drm && self.host.modeset)
            || self.users.iter().any(|user| user.slot == slot && !lets_go(user))
            || self.sessions.iter().any(|id| Some(*id) != caller.session)
    }

    pub(super) fn carry_out(&mut self, index: usize, change: Change, caller: Caller) -> Result<u32, Code> {
        let slot = self.gpus[index].slot;
        let held = self.is_held(slot, caller);
        let linked = self.host.nvswitch && self.users.iter().all(|user| user.kind != UserKind::FabricManager);
        if self.gpus[index].has(Quirk::DisturbsNextGpu) && change.call() == Call::CreateGi {
            self.gpus.iter_mut().skip(index + 1).take(1).for_each(|next| next.instances.clear());
        }
        let gpu = &mut self.gpus[index];
        let users = || self.users.iter().filter(move |user| user.slot == slot);
        let working = users().any(|user| user.kind.is_listed());
        let subscribed = users().any(|user| user.kind == UserKind::Subscriber && user.on.is_none());
        match change {
            _ if gpu.lost => Err(code::GPU_IS_LOST),
            Change::Reset => match gpu.passthrough.map_or(Reset::Works, |passthrough| passthrough.reset) {
                Reset::Unsupported => Err(code::NOT_SUPPORTED),
                _ if linked && caller.partial && gpu.is_ampere() => Err(code::UNKNOWN),
                _ if held => Err(code::IN_USE),
                Reset::Ignored => Ok(0),
                Reset::Works => {
                    gpu.wipe();
                    gpu.enabled = gpu.pending;
                    Ok(0)
                }
            },
            _ if !gpu.has_mig() => Err(code::NOT_SUPPORTED),
            Change::SetMode(false) if !gpu.instances.is_empty() && !gpu.has(Quirk::DisablesWithInstances) => {
                Err(code::IN_USE)
            }
            Change::SetMode(enabled) => {
                let blocked = working || (held && gpu.is_ampere() != gpu.has(Quirk::InvertsHolding));
                Ok(gpu.set_mode(enabled, blocked))
            }
            _ if !gpu.enabled => Err(code::NOT_SUPPORTED),
            Change::CreateGi { .. } if working && gpu.instances.is_empty() => Err(code::IN_USE),
            Change::CreateGi { profile_id, placement } => {
                let profile = gpu.profile(profile_id)?;
                if placement.is_some_and(|at| at.1 != profile.size && profile.placements().all(|it| it != at)) {
                    return Err(code::INVALID_ARGUMENT);
                }
                let id = gpu.create_instance(profile_id, placement.map(|(start, _)| start))?;
                if gpu.has(Quirk::RandomUuids) {
                    gpu.instance_mut(id)?.salt = self.counters.changes as u32;
                }
                Ok(id)
            }
            Change::CreateCi { gi, profile_id } => gpu.create_compute(gi, profile_id),
            Change::DestroyGi { gi } => {
                if !gpu.instance(gi)?.compute.is_empty() || subscribed {
                    return Err(code::IN_USE);
                }
                gpu.instances.retain(|instance| instance.id != gi);
                if gpu.has(Quirk::DisturbsSiblings) {
                    gpu.instances.iter_mut().for_each(|sibling| sibling.compute.clear());
                }
                Ok(0)
            }
            Change::DestroyCi { gi, ci } => {
                let compute = &mut gpu.instance_mut(gi)?.compute;
                let position = compute.iter().position(|it| it.id == ci).ok_or(code::INVALID_ARGUMENT)?;
                if subscribed || users().any(|user| user.on == Some((gi, ci))) {
                    return Err(code::IN_USE);
                }
                compute.remove(position);
                Ok(0)
            }
        }
    }
}

impl Gpu {
    /// Sets the mode, and gives the activation status. No source says what that is when a pending mode is cancelled on
    /// a held GPU, so it is the worse answer: "in use", although the mode is right.
    fn set_mode(&mut self, enabled: bool, blocked: bool) -> Code {
        let cancels = self.enabled == enabled && self.pending != enabled;
        if !(cancels && blocked && self.has(Quirk::KeepsPending)) {
            self.pending = enabled;
        }
        match self.passthrough {
            _ if self.enabled == enabled && !cancels => code::SUCCESS,
            _ if blocked => code::IN_USE,
            _ if cancels => code::SUCCESS,
            Some(passthrough) if self.is_ampere() => passthrough.activation,
            _ => {
                self.enabled = enabled;
                self.instances.clear();
                code::SUCCESS
            }
        }
    }
}
