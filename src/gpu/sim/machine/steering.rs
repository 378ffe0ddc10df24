//! What the outside world does to the machine. Nothing here is counted as a change, delayed or hit by a fault.

use super::boards::{MAX_GPUS, parse_spec};
use super::changes::Caller;
use super::{Change, Gpu, Load, Machine, User, UserKind};

impl Machine {
    /// Builds the GPUs of a spec such as `2xH100-80GB,A30-24GB`, with MIG off; or, given `@FILE`, the host in a report.
    pub fn new(spec: &str) -> Result<Self, String> {
        let mut machine = Self { version: Self::VERSION, ..Self::default() };
        if let Some(file) = spec.strip_prefix('@') {
            return machine.replay(file.as_ref()).map(|()| machine);
        }
        machine.add_gpus(spec)?;
        machine.boards = machine.gpus.iter().map(|gpu| gpu.board.clone()).collect();
        Ok(machine)
    }

    pub fn reboot(&mut self) {
        self.counters.reboots += 1;
        self.restart_driver(true);
    }

    pub fn reload_driver(&mut self) {
        self.restart_driver(false);
    }

    fn restart_driver(&mut self, reboot: bool) {
        self.driver_started = self.now;
        self.users.clear();
        self.sessions.clear();
        self.paused = None;
        for gpu in &mut self.gpus {
            gpu.wipe();
            if !gpu.is_ampere() {
                gpu.enabled = false;
                gpu.pending = false;
            } else if gpu.passthrough.is_none_or(|passthrough| reboot && passthrough.reboot_helps) {
                gpu.enabled = gpu.pending;
            }
        }
    }

    /// Plugs in cards after the last one.
    pub fn add_gpus(&mut self, spec: &str) -> Result<(), String> {
        let boards = parse_spec(spec)?;
        if self.gpus.len() + boards.len() > MAX_GPUS {
            return Err(format!("a machine has at most {MAX_GPUS} GPUs"));
        }
        let first = self.gpus.iter().map(|gpu| gpu.slot + 1).max().unwrap_or(0);
        self.gpus.extend((first..).zip(boards).map(|(slot, board)| Gpu::new(slot, board)));
        self.gpus.sort_by(|a, b| a.address.cmp(&b.address));
        Ok(())
    }

    /// Pulls a card. Later cards move down an index.
    pub fn remove_gpu(&mut self, index: usize) -> Result<(), String> {
        let slot = self.at_index(index)?.slot;
        self.gpus.remove(index);
        self.users.retain(|user| user.slot != slot);
        Ok(())
    }

    /// Starts a process on the GPU itself, or on one compute instance of the GPU instance that starts `at` a slice.
    pub fn add_user(&mut self, index: usize, at: Option<u32>, pid: u32, kind: UserKind) -> Result<&mut User, String> {
        let gpu = self.at_index(index)?;
        let ids = |start| {
            let ids = gpu.instance_at(start).and_then(|instance| Some((instance.id, instance.compute.first()?.id)));
            ids.ok_or_else(|| format!("GPU {index} has no compute instance at {start}"))
        };
        let on = at.map(ids).transpose()?;
        let user = User { pid, kind, slot: gpu.slot, on, lease: None, namespace: None, load: Load::default() };
        let position = self.users.len();
        self.users.push(user);
        Ok(&mut self.users[position])
    }

    /// Sets the current and the pending mode, whatever stands in the way.
    pub fn force_mode(&mut self, index: usize, enabled: bool) -> Result<(), String> {
        if !self.at_index(index)?.has_mig() {
            return Err(format!("GPU {index} has no MIG"));
        }
        let gpu = &mut self.gpus[index];
        gpu.enabled = enabled;
        gpu.pending = enabled;
        if !enabled {
            gpu.instances.clear();
            self.users.retain(|user| user.slot != gpu.slot || user.on.is_none());
        }
        Ok(())
    }

    /// Turns MIG on and creates a GPU instance. `compute` gives the slices of each compute instance; `None` fills it.
    pub fn create(&mut self, index: usize, name: &str, at: Option<u32>, compute: Option<&[u32]>) -> Result<(), String> {
        let profile = self.at_index(index)?.table().iter().find(|profile| profile.name == name);
        let profile = profile.ok_or_else(|| format!("GPU {index} has no profile {name}"))?.clone();
        self.force_mode(index, true)?;
        let refused = |code| format!("cannot create {name} on GPU {index}: NVML code {code}");
        let gpu = &mut self.gpus[index];
        let gi = gpu.create_instance(profile.id, at).map_err(refused)?;
        for slices in compute.unwrap_or(&[profile.slices]) {
            let offered = gpu.compute_profiles(gi).map_err(refused)?.into_iter().filter(|it| it.slices == *slices);
            let best = offered.rev().max_by_key(|it| (it.max_instances, it.sms));
            gpu.create_compute(gi, best.map_or(u32::MAX, |it| it.id)).map_err(refused)?;
        }
        Ok(())
    }

    /// Destroys the GPU instance that starts `at` a slice, unless it is busy.
    pub fn destroy(&mut self, index: usize, at: u32) -> Result<(), String> {
        let instance = self.at_index(index)?.instance_at(at);
        let instance = instance.ok_or_else(|| format!("GPU {index} has no instance at {at}"))?.clone();
        let gi = instance.id;
        for change in
            instance.compute.iter().map(|it| Change::DestroyCi { gi, ci: it.id }).chain([Change::DestroyGi { gi }])
        {
            self.carry_out(index, change, Caller::default())
                .map_err(|code| format!("cannot destroy {} on GPU {index}: NVML code {code}", instance.profile))?;
        }
        Ok(())
    }

    pub fn at_index(&self, index: usize) -> Result<&Gpu, String> {
        self.gpus.get(index).ok_or_else(|| format!("there is no GPU {index}; the machine has {}", self.gpus.len()))
    }
}
