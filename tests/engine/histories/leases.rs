//! The last part of a history: the host gets pools, and users come and go among faults and jobs.
//!
//! Each assertion begins with the number of its promise in docs/reference/leases.md.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::time::Duration;

use fastrand::Rng;
use migd::gpu::sim::machine::{Call, Effect, Machine, Trap, code};
use migd::lease::{Depth, Receipt, Wanted};
use migd::model::{FaultKind, Lease, LeaseRequest, LeaseState, Request};

use crate::world::*;

const PROFILES: [&str; 6] = ["1g", "1g", "2g", "4g", "10gb", "20gb"];
const FIXED: [&str; 4] = ["{}", "{1g: 1}", "{2g: 1}", "{1g: 2, 2g: 1}"];

/// A GPU instance: its GPU, its start, its profile and its id.
type Instance = (u32, u32, String, u32);

pub struct Leases<'a> {
    world: &'a World,
    rng: &'a mut Rng,
    story: &'a mut Vec<String>,
    next_uid: u32,
    asked: Vec<Receipt>,
    /// The leases that users have been told of, and have neither given back nor let run out.
    told: Vec<Lease>,
}

impl<'a> Leases<'a> {
    /// `None` if this host's hardware will not take a pool.
    pub fn begin(world: &'a World, rng: &'a mut Rng, story: &'a mut Vec<String>) -> Option<Self> {
        world.disk.mend();
        let never = Request { reboot: Some(migd::model::RebootPolicy::Never), ..Request::new("all-on-demand") };
        let has_pools = world.submit(&never).is_ok_and(|report| report.result.is_success());
        let is_sound = world.state().is_healthy() && world.machine(|it| it.gpus.iter().all(|gpu| !gpu.lost));
        (has_pools && is_sound).then(|| Self { world, rng, story, next_uid: 100, asked: Vec::new(), told: Vec::new() })
    }

    pub fn run(&mut self, mut count: impl FnMut(&'static str)) {
        for _ in 0..self.rng.u8(3..12) {
            self.world.trace.clear();
            let event = match self.rng.u8(..12) {
                0..9 => self.user_event(&mut count),
                9 | 10 => self.job(),
                _ => self.restore(true),
            };
            count(event);
            self.settle();
            self.story.push(format!("{event}: {:?} {:?}", self.world.hardware(), self.world.leases()));
        }
        self.drain(count);
    }

    fn user_event(&mut self, count: &mut impl FnMut(&'static str)) -> &'static str {
        let trouble = self.plant_trouble();
        let event = self.act();
        let (before, users) = (self.instances(), self.world.machine(|machine| machine.users.clone()));
        let survived = self.world.trace.unless_killed(|| self.world.try_turn(Depth::Due)).is_some();
        self.world.clear_faults();
        self.world.disk.mend();
        self.hear_answers();
        assert_eq!(self.world.trace.only(&["stop", "start", "restart", "reboot"]), NOTHING, "2");
        if trouble == "lease: reload" {
            self.restore(false);
        } else {
            assert_eq!(self.world.machine(|machine| machine.users.clone()), users, "2: a process has gone");
            let after = self.instances();
            let mut gone = before.iter().filter(|instance| !after.contains(instance));
            let stays = |it: &Instance| self.is_fixed(it) || self.told.iter().any(|lease| holds(lease, it));
            assert!(!gone.any(stays), "2: another instance has changed");
        }
        if !survived && self.rng.bool() {
            count("lease: power cut");
            self.restore(true);
        } else if !survived {
            self.world.restart();
        }
        count(trouble);
        event
    }

    /// Does one thing that a user would, up to the daemon's turn.
    fn act(&mut self) -> &'static str {
        let chosen = self.rng.choice(&self.told).cloned();
        match (self.rng.u8(..10), chosen) {
            (0..3, Some(lease)) => {
                self.give_back(&lease);
                "lease: given back"
            }
            (3, Some(lease)) => {
                self.world.occupy(lease.gpu as usize, Some(lease.start));
                "lease: work"
            }
            (4, _) => {
                self.world.host.state().elapsed += Duration::from_secs(3600);
                self.told.retain(|lease| lease.expires_usec.is_none());
                "lease: an hour"
            }
            _ => self.ask(),
        }
    }

    fn ask(&mut self) -> &'static str {
        self.next_uid += 1;
        let profile = self.rng.choice(PROFILES).unwrap();
        let request = match self.rng.u8(..5) {
            0 => bound(profile),
            1 | 2 => waiting(profile),
            3 => named(profile, &format!("of-{}", self.next_uid)),
            _ => LeaseRequest { duration: Some(Duration::from_secs(3600)), ..request(profile) },
        };
        self.story.push(format!("{} asks for {request:?}", self.next_uid));
        self.asked.push(self.world.order(account(self.next_uid), Wanted::Acquire(request)));
        "lease: asked"
    }

    fn give_back(&mut self, lease: &Lease) {
        self.story.push(format!("{lease} is given back"));
        self.told.retain(|told| told.id != lease.id);
        match lease.pid {
            Some(pid) => self.world.exit(pid),
            None => {
                let release = Wanted::Release { lease: lease.id.to_string(), of_anyone: false };
                self.world.order(account(lease.uid), release);
            }
        }
    }

    fn plant_trouble(&mut self) -> &'static str {
        let point = self.rng.usize(..16);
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
        let request = from_file(&format!("{{devices: all, mig-enabled: true, on-demand: true, mig-devices: {fixed}}}"));
        let point = if self.rng.bool() { self.rng.usize(..45) } else { usize::MAX };
        self.story.push(format!("apply {fixed} beside the pool, with a kill at {point}"));
        self.world.trace.kill_before("", point);
        if self.world.trace.unless_killed(|| self.world.submit(&request)).is_none() {
            self.world.restart();
        }
        "lease: beside a job"
    }

    /// A boot, or the job that follows a driver reload.
    fn restore(&mut self, loses_power: bool) -> &'static str {
        if loses_power {
            self.world.power_off(self.rng.choice([Loss::Everything, Loss::Data, Loss::Nothing]).unwrap());
            self.world.boot();
        } else {
            self.world.engine().boot().unwrap();
        }
        let before = std::mem::take(&mut self.told);
        let leases = self.world.leases();
        self.told
            .extend(before.into_iter().filter(|it| it.pid.is_none() || leases.iter().any(|left| left.id == it.id)));
        "lease: boot"
    }

    fn hear_answers(&mut self) {
        self.asked.retain_mut(|receipt| match receipt.answer.try_recv() {
            Ok(Ok(lease)) => {
                let given = format!("give lease {} to {}", lease.id, lease.uid);
                assert!(self.world.trace.only(&["give"]).contains(&given), "1: its nodes are not its owner's");
                self.told.push(lease);
                false
            }
            Ok(Err(_)) => false,
            Err(error) => error == tokio::sync::oneshot::error::TryRecvError::Empty,
        });
    }

    /// Lets the retries run, and then holds the leases against the simulator.
    fn settle(&mut self) {
        self.world.pass(60);
        self.hear_answers();
        let (leases, instances) = (self.world.leases(), self.instances());
        let places: BTreeSet<_> = leases.iter().map(|lease| (lease.gpu, lease.start)).collect();
        assert_eq!(places.len(), leases.len(), "1: two leases share an instance");
        for instance in &instances {
            let owners = leases.iter().filter(|lease| holds(lease, instance)).count();
            assert_eq!(owners + usize::from(self.is_fixed(instance)), 1, "3: {instance:?}");
        }
        for lease in &leases {
            assert!(instances.iter().any(|instance| holds(lease, instance)), "{lease} has no instance");
            let has_exited = lease.pid.is_some_and(|pid| self.world.host.state().exited.contains(&pid));
            assert!(!has_exited || self.is_busy(lease), "3: {lease} outlives its process");
        }
        for told in &self.told {
            let now = leases.iter().find(|lease| lease.id == told.id).map(|it| (it.gpu, it.start, it.state));
            assert_eq!(now, Some((told.gpu, told.start, LeaseState::Active)), "{told} is lost");
        }
        assert!(self.world.state().is_healthy(), "a lease has made the host unwell");
        assert!(self.world.machine(|machine| machine.sessions.is_empty()), "a session is left open");
    }

    /// Everyone finishes, and for each that does a small request arrives.
    fn drain(&mut self, mut count: impl FnMut(&'static str)) {
        self.world.end_processes();
        self.asked.iter().for_each(|_| count("lease: served after a wait"));
        for _ in 0..100 {
            let Some(lease) = self.world.leases().into_iter().next() else { break };
            self.give_back(&lease);
            if !self.asked.is_empty() {
                self.next_uid += 1;
                let _ = self.world.acquire(self.next_uid, bound("1g"));
            }
            self.settle();
        }
        assert!(self.asked.is_empty(), "4: a request still waits");
        assert!(self.instances().iter().all(|instance| self.is_fixed(instance)), "3");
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

    fn is_busy(&self, lease: &Lease) -> bool {
        self.world.machine(|machine| {
            let gpu = &machine.gpus[lease.gpu as usize];
            let id = gpu.instance_at(lease.start).unwrap().id;
            machine.users.iter().any(|user| user.slot == gpu.slot && user.on.is_some_and(|(on, _)| on == id))
        })
    }
}

fn holds(lease: &Lease, (gpu, start, profile, _): &Instance) -> bool {
    (lease.gpu, lease.start) == (*gpu, *start) && lease.profile.to_string() == *profile
}
