//! A part of a history: services come to run on named instances. Each assertion begins with the promise that it checks:
//!
//! 1. a service starts on its own instance or not at all.
//! 2. a service is stopped only when its own instance changes.
//! 3. if a service that ran does not come back, the change is rolled back and the service runs as before.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use migd::gpu::sim::machine::{Call, Effect, Machine, Trap};
use migd::model::{JobResult, NameFate, RebootPolicy, Request, Viewer};

use crate::world::*;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// The GPU and the compute slices that each name should have.
type Sizes = BTreeMap<&'static str, (usize, u32)>;

pub struct Services<'a> {
    world: &'a World,
    rng: &'a mut Rng,
    story: &'a mut Vec<String>,
    sizes: Sizes,
    /// The sizes before the last change.
    earlier: Option<Sizes>,
}

impl<'a> Services<'a> {
    /// `None` if this host's hardware will not take a layout.
    pub fn begin(world: &'a World, rng: &'a mut Rng, story: &'a mut Vec<String>) -> Option<Self> {
        world.disk.mend();
        world.end_processes();
        world.configure(|settings| settings.reboot = RebootPolicy::Never);
        let has_layout = world.submit(&Request::new("1g")).is_ok_and(|report| report.result.is_success());
        let is_sound = world.state().is_healthy() && world.machine(|it| it.gpus.iter().all(|gpu| !gpu.lost));
        (has_layout && is_sound).then(|| Self { world, rng, story, sizes: Sizes::new(), earlier: None })
    }

    pub fn run(&mut self, mut count: impl FnMut(&'static str)) {
        self.world.add_models(&NAMES);
        self.world.host.state().idle.extend(NAMES.into_iter().filter(|_| self.rng.bool()).map(model));
        self.world.host.state().needs.insert(model("a"), 2);
        for _ in 0..self.rng.u8(4..9) {
            self.world.trace.clear();
            self.world.machine(|machine| machine.log.clear());
            let ending = match self.rng.u8(..8) {
                0 => self.lose_the_instances(),
                1 => self.repair(),
                _ => self.request(),
            };
            self.story.push(format!("{ending}: {:?} {:?}", self.world.services(), self.sizes));
            count(ending);
            assert!(self.holds(&self.sizes), "S1");
        }
    }

    /// Whether exactly the services that can run do, each alone on an instance of its own size.
    fn holds(&self, sizes: &Sizes) -> bool {
        let serving = self.world.serving();
        let found = |uuid: &String| self.world.machine(|it| locate(it, uuid)).map(|(gpu, _, slices)| (gpu, slices));
        let has_own = |name: &&str| {
            let can_run = sizes.get(name).filter(|(_, slices)| *name != "a" || *slices >= 2).copied();
            let own = serving.get(&model(name));
            own.and_then(|it| found(&it.uuids[0])) == can_run
                && self.world.running().contains(&model(name)) == own.is_some()
        };
        // A unit that no layout has named yet is free to run, and a boot starts it.
        let bound = self.world.host.state().bindings.clone();
        let uuids: BTreeSet<_> = serving.values().map(|it| &it.uuids).collect();
        uuids.len() == serving.len()
            && NAMES.iter().filter(|it| sizes.contains_key(*it) || bound.contains_key(&model(it))).all(has_own)
    }

    fn draw(&mut self) -> (Request, Sizes) {
        let (mut sizes, gpus) = (self.sizes.clone(), self.world.hardware().len());
        let (name, slices) = (self.rng.choice(NAMES).unwrap(), self.rng.u32(1..=2));
        match (self.rng.u8(..8), sizes.get_mut(name), &self.earlier) {
            (0..3, Some(own), _) => {
                own.1 = slices;
                (resize(name, &format!("{slices}g")), sizes)
            }
            (3, Some(_), _) => {
                sizes.remove(name);
                (remove(&[], name), sizes)
            }
            (4, _, Some(earlier)) => (undo(), earlier.clone()),
            _ => {
                for name in NAMES {
                    match self.rng.u8(..8) {
                        0 => drop(sizes.remove(name)),
                        1..4 => drop(sizes.insert(name, (self.rng.usize(..gpus), self.rng.u32(1..=2)))),
                        _ => {}
                    }
                }
                let mut words = |gpu: usize| {
                    let own = sizes.iter().filter(|(_, (at, _))| *at == gpu);
                    let mut words: Vec<String> = own.map(|(name, (_, slices))| format!("{slices}g:{name}")).collect();
                    self.rng.shuffle(&mut words);
                    words.join(" ")
                };
                let words: Vec<String> = (0..gpus).map(&mut words).collect();
                (serve(&words.iter().map(String::as_str).collect::<Vec<_>>()), sizes)
            }
        }
    }

    fn request(&mut self) -> &'static str {
        let (request, sizes) = self.draw();
        self.story.push(format!("{:?}", request.change));
        let (before, saved) = (self.world.serving(), self.world.saved());
        let plan = self.world.engine().plan(&request, &self.world.engine().read().unwrap(), &Viewer::Root);
        let kept = plan.iter().flat_map(|plan| &plan.names).filter(|it| it.fate == NameFate::Kept);
        let kept: Vec<String> = kept.map(|it| it.name.clone()).collect();
        let has_fault = self.rng.u8(..4) == 0;
        if has_fault {
            let effect = self.rng.choice([DRIVER_ERROR, Effect::Crash, Effect::Ignore]).unwrap();
            self.world.plant(Trap { nth: self.rng.u32(1..5), ..Trap::new(Call::Change, effect) });
        }
        if self.rng.u8(..3) == 0 {
            self.world.trace.kill_before("", self.rng.usize(..90));
        }
        let outcome = self.world.trace.unless_killed(|| self.world.submit(&request));
        self.world.clear_faults();
        self.assert_none_lost_its_instance(&before);
        let result = outcome.map(|outcome| outcome.map_or(JobResult::Refused, |report| report.result));
        let loses_power = result.is_none() && self.rng.bool();
        if loses_power {
            self.world.power_off(self.rng.choice([Loss::Everything, Loss::Data, Loss::Nothing]).unwrap());
            self.world.boot();
        } else if result.is_none() {
            self.world.restart();
        }

        let stopped = self.world.stopped_models();
        for (name, own) in before.values().map(|own| (&own.name, own)) {
            let log = self.world.machine(|machine| machine.log.clone());
            let was_changed = log.iter().any(|it| own.places.contains(&(it.gpu, it.start)));
            let was_asked = sizes.get(&name[..]) != self.sizes.get(&name[..]) || !kept.contains(name);
            let is_planned = plan.as_ref().is_ok_and(|plan| plan.names.iter().any(|it| it.name == *name));
            assert!(!stopped.contains(name) || (is_planned && was_asked), "promise 2: {name}");
            assert!(
                !was_changed || loses_power || stopped.contains(name),
                "promise 1: {name}'s instance changed under it"
            );
        }
        let is_doomed = before.contains_key(&model("a")) && sizes.get("a").is_some_and(|(_, slices)| *slices < 2);
        let is_new = self.world.saved().map(|it| it.entries) != saved.map(|it| it.entries);
        assert!(!(is_doomed && is_new), "promise 3: the change stands");
        if is_new {
            self.earlier = Some(std::mem::replace(&mut self.sizes, sizes));
        } else if !loses_power {
            let places = |all: BTreeMap<String, Serving>| all.into_values().map(|it| it.places).collect::<Vec<_>>();
            assert_eq!(places(self.world.serving()), places(before), "promise 3: the services are not as they were");
        }
        if result.is_none() || (!is_new && result.is_some_and(|result| result != JobResult::Refused)) {
            self.earlier = None;
        }
        match result {
            None => "services: killed",
            Some(JobResult::RolledBack) if is_doomed && !has_fault => "services: rolled back for one",
            Some(JobResult::Applied) if !stopped.is_empty() && stopped.len() < self.world.serving().len() => {
                "services: some restarted"
            }
            _ => "services: other",
        }
    }

    /// What must hold at any moment, and so also right after a kill.
    fn assert_none_lost_its_instance(&self, before: &BTreeMap<String, Serving>) {
        for (unit, own) in self.world.serving() {
            let place = self.world.machine(|it| locate(it, &own.uuids[0])).map(|(gpu, start, _)| (gpu, start));
            assert_eq!(place, Some(own.places[0]), "promise 1: {unit}, which had {:?}", before.get(&unit));
        }
    }

    fn lose_the_instances(&mut self) -> &'static str {
        let before = self.world.services();
        if self.rng.bool() {
            self.world.power_off(Loss::Everything);
        } else {
            self.world.machine(Machine::reload_driver);
        }
        if self.rng.u8(..3) == 0 {
            self.world.trace.kill_before("", self.rng.usize(..60));
        }
        if self.world.trace.unless_killed(|| self.world.engine().boot().unwrap()).is_none() {
            self.world.restart();
            self.world.engine().boot().unwrap();
        }
        self.world.open_gate();
        assert_eq!(self.world.services(), before, "promise 1: a name has moved");
        "services: boot"
    }

    fn repair(&mut self) -> &'static str {
        let serving = self.world.serving();
        let Some((unit, own)) = self.rng.choice(&serving) else { return "services: other" };
        let (gpu, start) = own.places[0];
        self.world.end_processes();
        self.world.machine(|machine| machine.destroy(gpu, start.unwrap())).unwrap();
        self.world.check();
        self.world.engine().repair().unwrap().unwrap();
        assert_eq!(self.world.trace.only(&["stop"]), [format!("stop {unit}")], "S2");
        "services: repair"
    }
}
