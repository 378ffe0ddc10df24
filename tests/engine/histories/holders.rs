//! A part of a history: a scheduler comes to run the node, and gives devices away among requests and faults.

use std::time::Duration;

use fastrand::Rng;
use migd::gpu::sim::machine::{Call, Effect, Trap};
use migd::model::{Change, JobResult, RebootPolicy, Request, SelfTestOptions, Viewer};

use super::goals::GOALS;
use crate::world::*;

const TRAIN: &str = "train.service";

/// A device that the scheduler has given away.
#[derive(Debug, Clone)]
struct Held {
    name: String,
    uuid: String,
    gpu: usize,
    /// The start of its GPU instance; `None` for a whole GPU.
    at: Option<u32>,
    /// Whether its GPU instance has other devices, which a job may destroy.
    has_neighbours: bool,
}

pub struct Holders<'a> {
    world: &'a World,
    rng: &'a mut Rng,
    story: &'a mut Vec<String>,
    manner: Manner,
    held: Vec<Held>,
}

impl<'a> Holders<'a> {
    /// `None` if this host's hardware will not take a layout.
    pub fn begin(world: &'a World, rng: &'a mut Rng, story: &'a mut Vec<String>) -> Option<Self> {
        world.disk.mend();
        world.configure(|settings| (settings.reboot, settings.timeouts.hook) = (RebootPolicy::Never, Duration::ZERO));
        let layout = rng.choice(["2g,1g:2", "1c.2g:2", "all-disabled"]).unwrap();
        let has_layout = world.submit(&Request::new(layout)).is_ok_and(|report| report.result.is_success());
        let is_sound = world.state().is_healthy() && world.machine(|it| it.gpus.iter().all(|gpu| !gpu.lost));
        let manner = rng.choice([Manner::Pods, Manner::Jobs, Manner::SteeredJobs]).unwrap();
        story.push(format!("{layout} under {manner:?}"));
        (has_layout && is_sound).then(|| Self { world, rng, story, manner, held: Vec::new() })
    }

    pub fn run(&mut self, mut count: impl FnMut(&'static str)) {
        self.world.scheduler.state().manner = Some(self.manner);
        [DCGM, TRAIN].into_iter().for_each(|unit| self.world.install(unit, true));
        self.world.host.state().requires.insert(TRAIN.to_owned(), DCGM.to_owned());
        for _ in 0..self.rng.u8(3..8) {
            self.come_and_go();
            self.world.trace.clear();
            self.world.machine(|machine| machine.log.clear());
            let users = self.world.machine(|machine| machine.users.clone());
            let (ending, overridden) = if self.rng.u8(..6) == 0 { (self.repair(), Vec::new()) } else { self.request() };
            self.story.push(format!("{ending}: {:?} {:?}", self.world.hardware(), self.held));
            count(ending);
            self.held.retain(|held| !overridden.iter().any(|line: &String| line.starts_with(&held.name)));
            self.assert_nobody_lost_a_device();
            assert_eq!(self.world.machine(|machine| machine.users.clone()), users, "3: a unit's work was ended");
        }
    }

    fn come_and_go(&mut self) {
        self.held.retain(|_| self.rng.u8(..3) > 0);
        self.world.end_processes();
        let observation = self.world.engine().read().unwrap();
        let index = self.rng.usize(..observation.gpus.len());
        let (gpu, name) = (&observation.gpus[index], format!("holder-{}", self.story.len()));
        let mig = gpu.mig.as_ref().unwrap();
        let instance = self.rng.choice(&mig.instances).filter(|it| !it.compute.is_empty());
        if instance.is_some() || !mig.enabled {
            let device = instance.and_then(|it| self.rng.choice(&it.compute));
            let uuid = device.map_or(gpu.uuid.clone(), |it| it.uuid.clone().unwrap());
            let (at, has_neighbours) =
                (instance.map(|it| it.placement.start), instance.is_some_and(|it| it.compute.len() > 1));
            if self.rng.u8(..6) == 0 {
                self.world.occupy(index, at);
            } else if self.held.iter().all(|held| held.uuid != uuid) {
                self.held.push(Held { name: format!("{name}."), uuid, gpu: index, at, has_neighbours });
            }
        }
        let mut state = self.world.scheduler.state();
        state.given = self.held.iter().map(|held| (held.uuid.clone(), held.name.clone())).collect();
        (state.is_down, state.is_drained) = (self.rng.u8(..10) == 0, self.rng.bool());
    }

    /// Returns how it ended, and what `force` overrode.
    fn request(&mut self) -> (&'static str, Vec<String>) {
        let gpu = [self.rng.u32(..self.world.hardware().len() as u32)];
        let request = match self.rng.u8(..16) {
            0..3 => add(&gpu, "1g"),
            3..6 => remove(&gpu, self.rng.choice(["1g", "2g", "1c.2g"]).unwrap()),
            6 => undo(),
            7 if !self.held.is_empty() => Request {
                change: Change::SelfTest(SelfTestOptions { mode: false }),
                ..on(&[self.held[0].gpu as u32], "")
            },
            _ => on(&gpu, self.rng.choice(GOALS).unwrap().layout),
        };
        let is_down = self.world.scheduler.state().is_down;
        let request = Request {
            force: request.layout().is_some() && !is_down && self.rng.u8(..6) == 0,
            manage_clients: self.rng.u8(..8) > 0,
            keep_running: Vec::from_iter(self.rng.bool().then(|| KUBELET.to_owned())),
            ..request
        };
        self.story.push(format!("{request:?}"));
        let plan = self.world.engine().plan(&request, &self.world.engine().read().unwrap(), &Viewer::Root);
        if self.rng.u8(..4) == 0 {
            let effect = self.rng.choice([DRIVER_ERROR, Effect::Crash]).unwrap();
            self.world.plant(Trap { nth: self.rng.u32(1..5), ..Trap::new(Call::Change, effect) });
        } else if self.rng.u8(..4) == 0 {
            self.world.trace.kill_before("gpu", self.rng.usize(..4));
        }
        let outcome = self.world.trace.unless_killed(|| self.world.submit(&request));
        self.world.clear_faults();
        let foreseen = plan.as_ref().map(|plan| plan.forced.clone()).unwrap_or_default();
        let Some(outcome) = outcome else {
            self.world.restart();
            return ("holders: killed", foreseen);
        };
        let (result, forced) =
            outcome.map_or((JobResult::Refused, Vec::new()), |report| (report.result, report.forced));
        let is_clear = plan.is_ok_and(|plan| plan.blockers.is_empty() && plan.refusal.is_none());
        assert_eq!(is_clear, result != JobResult::Refused, "3: the plan and the job disagree");
        if result == JobResult::Refused {
            assert_eq!(self.world.actions(), NOTHING, "2");
            return ("holders: refused", forced);
        }
        assert_eq!(forced, foreseen, "3: `force` overrode something that its plan did not name");
        let has_holders = !self.held.is_empty() && result == JobResult::Applied;
        (
            if !forced.is_empty() {
                "holders: forced"
            } else if has_holders {
                "holders: beside a job"
            } else {
                "holders: other"
            },
            forced,
        )
    }

    fn repair(&mut self) -> &'static str {
        let index = self.rng.usize(..self.world.hardware().len());
        let instances = self.world.machine(|machine| machine.gpus[index].instances.clone());
        let is_free = |start: &u32| self.held.iter().all(|held| (held.gpu, held.at) != (index, Some(*start)));
        if let Some(start) = instances.iter().map(|it| it.start).find(is_free) {
            let _ = self.world.machine(|machine| machine.destroy(index, start));
        }
        self.world.machine(|machine| machine.log.clear());
        if self.world.engine().repair().unwrap().is_some() { "holders: repair" } else { "holders: no repair" }
    }

    /// A new instance can get an old UUID, so the driver's own log is checked too.
    fn assert_nobody_lost_a_device(&self) {
        let log = self.world.machine(|machine| machine.log.clone());
        let now = serde_json::to_string(&self.world.engine().read().unwrap()).unwrap();
        for held in &self.held {
            let harms = |call| match held.at {
                Some(_) => call == Call::DestroyGi || (call == Call::DestroyCi && !held.has_neighbours),
                None => call == Call::SetMode,
            };
            let harm = log.iter().find(|it| it.gpu == held.gpu && it.start == held.at && harms(it.call));
            assert!(harm.is_none() && now.contains(&held.uuid), "3: {held:?} lost its device: {harm:?}");
        }
        let restarts_kubelet = self.manner == Manner::Pods && self.world.trace.count("stop kubelet") > 0;
        let renumbers = self.manner == Manner::Jobs && self.world.trace.count("gpu") > 0;
        assert!(self.held.is_empty() || !(restarts_kubelet || renumbers), "3: a bystander's scheduler was upset");
    }
}
