//! The last part of a history: the host gets pools, and users come and go among faults and jobs.
//!
//! Each assertion begins with the number of its promise in docs/reference/leases.md.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::time::Duration;

use fastrand::Rng;
use migd::gpu::sim::machine::{Call, Effect, Machine, Trap, code};
use migd::lease::Receipt;
use migd::lease::queue::Wanted;
use migd::model::{Account, DeviceProfile, FaultKind, Grant, Lease, LeaseDevice, LeaseRequest, LeaseState, Request};

use crate::world::*;

const PROFILES: [&str; 10] = ["1g", "1g", "2g", "4g", "10gb", "20gb", "1g:2", "2g,1g", "gpu", "gpu:2"];
const FIXED: [&str; 4] = ["{}", "{1g: 1}", "{2g: 1}", "{1g: 2, 2g: 1}"];

/// A GPU instance: its GPU, its start, its profile and its id.
type Instance = (u32, u32, String, u32);

/// A request that has no answer yet.
struct Asked {
    by: Account,
    request: LeaseRequest,
    receipt: Receipt,
    has_waited: bool,
}

pub struct Leases<'a> {
    world: &'a World,
    rng: &'a mut Rng,
    story: &'a mut Vec<String>,
    next_pid: u32,
    asked: Vec<Asked>,
    /// The leases that users have been told of, and have neither given back nor let run out.
    told: Vec<Lease>,
    /// The process that has inherited each of these leases from its own, which has exited.
    forks: BTreeMap<u64, u32>,
    /// Whether a job has run, after which a request that waits may have become impossible.
    has_applied: bool,
}

impl<'a> Leases<'a> {
    /// `None` if this host's hardware will not take a pool.
    pub fn begin(world: &'a World, rng: &'a mut Rng, story: &'a mut Vec<String>) -> Option<Self> {
        world.disk.mend();
        let never = Request { reboot: Some(migd::model::RebootPolicy::Never), ..Request::new("all-on-demand") };
        let has_pools = world.submit(&never).is_ok_and(|report| report.result.is_success());
        let is_sound = world.state().is_healthy() && world.machine(|it| it.gpus.iter().all(|gpu| !gpu.lost));
        let (asked, told, forks) = Default::default();
        (has_pools && is_sound).then_some(Self {
            world,
            rng,
            story,
            next_pid: 100,
            asked,
            told,
            forks,
            has_applied: false,
        })
    }

    pub fn run(&mut self, mut count: impl FnMut(&'static str)) {
        for _ in 0..self.rng.u8(4..16) {
            self.world.trace.clear();
            let event = match self.rng.u8(..16) {
                0..11 => self.user_event(&mut count),
                11 | 12 => self.job(),
                13 => self.restart(),
                14 => self.sick_gpu(),
                _ => self.restore(true),
            };
            count(event);
            self.story.push(format!("{event}: {:?}", self.world.hardware()));
            self.settle();
        }
        self.drain(count);
    }

    fn user_event(&mut self, count: &mut impl FnMut(&'static str)) -> &'static str {
        let trouble = self.plant_trouble();
        let event = self.act();
        let (before, users) = (self.instances(), self.world.machine(|machine| machine.users.clone()));
        let survived = self.world.trace.unless_killed(|| self.world.step()).is_some();
        self.world.clear_faults();
        self.world.disk.mend();
        self.hear_answers();
        assert_eq!(self.world.trace.only(&["stop", "start", "restart", "reboot", "signal"]), NOTHING, "3");
        if trouble != "lease: reload" {
            assert_eq!(self.world.machine(|machine| machine.users.clone()), users, "3: a process has gone");
            let after = self.instances();
            let mut gone = before.iter().filter(|instance| !after.contains(instance));
            let stays = |it: &Instance| self.is_fixed(it) || self.told.iter().any(|lease| holds(lease, it));
            assert!(!gone.any(stays), "3: another instance has changed");
        }
        if trouble == "lease: reload" {
            self.restore(false);
        } else if !survived && self.rng.bool() {
            count("lease: power cut");
            self.restore(true);
            if event == "lease: clock step" {
                self.forget_expired();
            }
        } else if !survived {
            self.restart();
        }
        count(trouble);
        event
    }

    /// After a boot, a step of the clock that was not stored looks like time for which the host was off.
    fn forget_expired(&mut self) {
        self.world.step();
        let left = self.world.leases();
        self.told.retain(|told| told.expires_usec.is_none() || left.iter().any(|lease| lease.id == told.id));
    }

    /// Does one thing that a user would, up to the daemon's next step.
    fn act(&mut self) -> &'static str {
        let (chosen, waiter) =
            (self.rng.choice(&self.told).cloned(), self.rng.choice(&self.asked).and_then(|it| it.by.pid));
        match (self.rng.u8(..14), chosen, waiter) {
            (0..3, Some(lease), _) => {
                self.give_back(&lease);
                "lease: given back"
            }
            (3, Some(Lease { device, .. }), _) => {
                self.world.occupy(device.gpu as usize, device.profile.instance().map(|_| device.start));
                "lease: work"
            }
            (4, ..) => {
                self.world.host.state().elapsed += Duration::from_secs(3600);
                self.told.retain(|lease| lease.expires_usec.is_none());
                "lease: an hour"
            }
            (5, ..) => {
                self.world.host.state().clock_step += self.rng.i64(-7200..7200);
                "lease: clock step"
            }
            (6 | 7, Some(lease @ Lease { pid: Some(pid), .. }), _) if !self.forks.contains_key(&lease.id) => {
                let (fork, now) = (pid + 10_000, self.world.leases().into_iter().find(|it| it.id == lease.id).unwrap());
                self.world.host.state().grants.insert(fork, Grant::of_lease(&now));
                self.world.exit(pid);
                self.forks.insert(lease.id, fork);
                "lease: fork"
            }
            (8 | 9, _, Some(pid)) => {
                self.world.host.state().stopped.insert(pid);
                "lease: stopped"
            }
            _ => self.ask(),
        }
    }

    fn ask(&mut self) -> &'static str {
        self.next_pid += 1;
        let profile = self.rng.choice(PROFILES).unwrap();
        let request = match self.rng.u8(..6) {
            0 => bound(profile),
            1..4 => waiting(profile),
            4 => named(profile, &format!("of-{}", self.next_pid)),
            _ => lasting(3600, request(profile)),
        };
        let by = Account { pid: Some(self.next_pid), ..account(self.rng.u32(7..10)) };
        self.story.push(format!("{by:?} asks for {request:?}"));
        let receipt = self.world.ask(by.clone(), Wanted::Acquire(request.clone()));
        self.asked.push(Asked { by, request, receipt, has_waited: false });
        if profile.starts_with("gpu") { "lease: asked for GPUs" } else { "lease: asked" }
    }

    fn give_back(&mut self, lease: &Lease) {
        self.story.push(format!("{lease} is given back"));
        self.told.retain(|told| told.id != lease.id);
        match self.forks.remove(&lease.id).or(lease.pid) {
            Some(pid) => self.world.exit(pid),
            None => {
                let release = Wanted::Release { lease: lease.id.to_string(), is_admin: false, force: false };
                self.world.ask(account(lease.uid), release).confirm();
            }
        }
    }

    fn plant_trouble(&mut self) -> &'static str {
        let point = self.rng.usize(..20);
        let name = match self.rng.u8(..12) {
            0 | 1 => {
                self.world.trace.kill_before("", point);
                "lease: kill"
            }
            2 => {
                let effects = [DRIVER_ERROR, Effect::Code(code::IN_USE), Effect::Crash, Effect::Ignore];
                let effect = self.rng.choice(effects).unwrap();
                let after = effect != Effect::Ignore && self.rng.bool();
                self.world.plant(Trap { nth: self.rng.u32(1..3), after, ..Trap::new(Call::Change, effect) });
                "lease: driver error"
            }
            3 => {
                let outside = self.world.clone();
                self.world.trace.before("", point, move || outside.machine(Machine::reload_driver));
                "lease: reload"
            }
            4 => {
                self.world.disk.break_folder("/var", ErrorKind::StorageFull);
                "lease: full disk"
            }
            _ => "lease: no trouble",
        };
        self.story.push(format!("  {name} at {point}"));
        name
    }

    /// An apply, which may be killed, or a `forget` that leases have to refuse.
    fn job(&mut self) -> &'static str {
        if !self.told.is_empty() && self.rng.u8(..4) == 0 {
            let refusal = match self.rng.bool() {
                true => self.world.engine().forget(&[], "test").unwrap_err(),
                false => self.world.refusal(&Request::new("all-disabled")),
            };
            assert_eq!(refusal.kind, FaultKind::InUse);
            return "lease: refuses a job";
        }
        let fixed = self.rng.choice(FIXED).unwrap();
        let mut entries = format!("{{devices: all, mig-enabled: true, on-demand: true, mig-devices: {fixed}}}");
        // In a virtual machine, a change of mode may take a reboot.
        let is_whole = self.rng.u8(..3) == 0 && self.world.machine(|machine| machine.gpus[0].passthrough.is_none());
        if is_whole {
            entries += ", {devices: [0], mig-enabled: false, on-demand: true}";
        }
        let request = from_file(&entries);
        let point = if self.rng.bool() { self.rng.usize(..45) } else { usize::MAX };
        self.story.push(format!("apply {entries}, with a kill at {point}"));
        self.has_applied = true;
        self.world.trace.kill_before("", point);
        if self.world.trace.unless_killed(|| self.world.submit(&request)).is_none() {
            self.restart();
        }
        if is_whole { "lease: pool of whole GPUs" } else { "lease: beside a job" }
    }

    /// A new daemon. The commands that waited ask again, the last first, and keep their ids.
    fn restart(&mut self) -> &'static str {
        let ids = |world: &World| BTreeSet::from_iter(world.lease_list(0).waiting.iter().map(|it| (it.id, it.pid)));
        let before = ids(self.world);
        self.world.restart();
        self.asked.retain(|asked| asked.has_waited);
        for asked in self.asked.iter_mut().rev() {
            asked.receipt = self.world.ask(asked.by.clone(), Wanted::Acquire(asked.request.clone()));
        }
        self.world.step();
        let mut after = ids(self.world).into_iter();
        assert!(after.all(|(id, pid)| before.iter().all(|old| old.1 != pid || old.0 == id)), "5: a place is lost");
        "lease: restart"
    }

    /// One GPU is lost for a minute, and the others go on giving leases.
    fn sick_gpu(&mut self) -> &'static str {
        let sick = self.rng.usize(..self.world.hardware().len());
        let is_empty = |(gpu, contents): (usize, &String)| gpu != sick && contents == "on";
        let has_room = self.asked.is_empty() && self.world.hardware().iter().enumerate().any(is_empty);
        self.world.set_lost(sick, true);
        self.next_pid += 1;
        let lease = self.world.acquire_as(7, self.next_pid, bound("1g"));
        assert!(lease.is_ok() || !has_room, "6: {lease:?}");
        self.told.extend(lease);
        self.world.pass(60);
        self.hear_answers();
        self.world.set_lost(sick, false);
        "lease: sick GPU"
    }

    /// A boot, or the job that follows a driver reload.
    fn restore(&mut self, loses_power: bool) -> &'static str {
        if loses_power {
            self.world.power_off(self.rng.choice([Loss::Everything, Loss::Data, Loss::Nothing]).unwrap());
            self.asked.clear();
            self.world.boot();
            self.told.retain(|lease| lease.pid.is_none());
        } else {
            self.world.engine().boot().unwrap();
            // A fork has the UUID of an instance that is gone, and the one that comes back may have another.
            let lost: Vec<Lease> = self.told.iter().filter(|it| self.forks.contains_key(&it.id)).cloned().collect();
            lost.iter().for_each(|lease| self.give_back(lease));
        }
        "lease: boot"
    }

    fn hear_answers(&mut self) {
        self.asked.retain_mut(|asked| {
            asked.has_waited |= *asked.receipt.position.borrow() > 0;
            match heard(&mut asked.receipt) {
                Some(Ok(lease)) => {
                    assert!(!self.world.host.state().stopped.contains(&asked.by.pid.unwrap()), "2: it is stopped");
                    self.told.extend(lease);
                }
                Some(Err(fault)) if asked.has_waited => {
                    assert!(self.has_applied && fault.kind == FaultKind::DoesNotFit, "5: {fault}")
                }
                Some(Err(_)) => {}
                None => return true,
            }
            false
        });
    }

    /// Lets the retries run, and then holds the leases against the simulator.
    fn settle(&mut self) {
        self.world.step();
        self.world.pass(60);
        self.hear_answers();
        let (leases, instances) = (self.world.leases(), self.instances());
        self.story.push(format!(
            "  {:?}",
            Vec::from_iter(leases.iter().map(|it| (it.id, it.places(), it.state, &it.problem)))
        ));
        self.check_privacy(&leases);
        for instance in &instances {
            let owners = leases.iter().filter(|lease| holds(lease, instance)).count();
            assert_eq!(owners + usize::from(self.is_fixed(instance)), 1, "4: {instance:?}");
        }
        for lease in &leases {
            assert!(lease.devices.iter().all(|device| self.exists(device)), "2: {lease} lacks a device");
            let has_exited = |pid: u32| self.world.host.state().exited.contains(&pid);
            let is_over = self.forks.get(&lease.id).copied().or(lease.pid).is_some_and(has_exited);
            assert!(!is_over || self.is_busy(lease), "2: {lease} outlives its work");
        }
        for told in &self.told {
            let now = leases.iter().find(|lease| lease.id == told.id).map(|it| (it.device.gpu, it.state));
            let state = if self.forks.contains_key(&told.id) { LeaseState::Overdue } else { LeaseState::Active };
            assert_eq!(now, Some((told.device.gpu, state)), "2: {told} is lost");
        }
        assert!(self.world.state().is_healthy(), "a lease has made the host unwell");
        assert!(self.world.machine(|machine| machine.sessions.is_empty()), "a session is left open");
    }

    /// Holds the device filter against a read of the GPUs.
    fn check_privacy(&self, leases: &[Lease]) {
        let (access, gpus) = (self.world.trace.access(), self.world.engine().read().unwrap().gpus);
        // What an ended lease leaves behind is open to nobody.
        let leases = Vec::from_iter(leases.iter().filter(|lease| !lease.has_ended()));
        assert_eq!(access.openings.len(), leases.len(), "1");
        let mut taken = BTreeSet::new();
        for (lease, device) in leases.iter().flat_map(|lease| lease.devices.iter().map(move |device| (lease, device))) {
            assert!(taken.insert(&device.uuid), "1: two leases share a device");
            let gpu = &gpus[device.gpu as usize];
            let guard = access.pools.iter().find(|guard| Some(guard.gpu_minor) == gpu.minor).expect("1: no guard");
            let minor = gpu.instance_at(device.start).and_then(|instance| instance.cap_minor);
            let opens = |it: &&migd::model::Opening| {
                minor.map_or(it.gpu_minors.contains(&guard.gpu_minor), |minor| it.cap_minors.contains(&minor))
            };
            assert_eq!(Vec::from_iter(access.openings.iter().filter(opens).map(|it| it.uid)), [lease.uid], "1");
            assert!(
                minor.map_or(guard.is_whole, |minor| !guard.is_whole && !guard.open_cap_minors.contains(&minor)),
                "1"
            );
        }
    }

    /// Everyone finishes, and for each that does a small request arrives. Large requests must neither starve nor deadlock.
    fn drain(&mut self, mut count: impl FnMut(&'static str)) {
        self.world.end_processes();
        self.world.host.state().stopped.clear();
        self.asked.iter().for_each(|_| count("lease: served after a wait"));
        for _ in 0..300 {
            self.settle();
            let Some(lease) = self.world.leases().into_iter().next() else { break };
            self.give_back(&lease);
            if !self.asked.is_empty() {
                self.next_pid += 1;
                let _ = self.world.acquire(self.next_pid, bound("1g"));
            }
        }
        assert!(self.asked.is_empty(), "5: a request still waits");
        assert!(self.instances().iter().all(|instance| self.is_fixed(instance)), "4");
    }

    fn instances(&self) -> Vec<Instance> {
        let gpus = self.world.machine(|machine| machine.gpus.clone());
        let of_gpu = |(gpu, index): (migd::gpu::sim::machine::Gpu, u32)| {
            gpu.instances.into_iter().map(move |it| (index, it.start, it.profile, it.id))
        };
        gpus.into_iter().zip(0..).flat_map(of_gpu).collect()
    }

    fn is_fixed(&self, (gpu, start, profile, _): &Instance) -> bool {
        let address = self.world.machine(|machine| machine.gpus[*gpu as usize].address.parse().unwrap());
        let saved = self.world.saved().unwrap().placements.remove(&address).unwrap_or_default();
        saved.iter().any(|it| it.start == *start && it.profile.to_string() == *profile)
    }

    fn exists(&self, device: &LeaseDevice) -> bool {
        let found = device.uuid.as_ref().and_then(|uuid| self.world.machine(|machine| locate(machine, uuid)));
        let start = (device.profile != DeviceProfile::Whole).then_some(device.start);
        found.is_some_and(|(gpu, at, _)| (gpu as u32, at) == (device.gpu, start))
    }

    fn is_busy(&self, Lease { device, .. }: &Lease) -> bool {
        self.world.machine(|machine| {
            let gpu = &machine.gpus[device.gpu as usize];
            let id = gpu.instance_at(device.start).map(|instance| instance.id);
            machine.users.iter().any(|user| user.slot == gpu.slot && user.on.map(|(on, _)| on) == id)
        })
    }
}

fn holds(lease: &Lease, (gpu, start, profile, _): &Instance) -> bool {
    lease.devices.iter().any(|it| (it.gpu, it.start) == (*gpu, *start) && it.profile.to_string() == *profile)
}
