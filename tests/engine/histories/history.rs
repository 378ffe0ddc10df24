//! One random history. Each assertion begins with the number of its promise.

use std::collections::BTreeMap;

use fastrand::Rng;
use migd::gpu::sim::machine::{Call, Effect, Gpu, Host, Passthrough, Reset, Trap, UserKind, code};
use migd::model::{GpuRef, JobReport, JobResult, RebootPolicy, Request};
use migd::store::State;

use super::goals::{GOALS, Goal};
use super::holders::Holders;
use super::leases::Leases;
use super::services::Services;
use super::troubles::Troubles;
use crate::world::*;

/// The layout that is saved for each GPU.
type Names = Vec<Option<String>>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Order {
    layout: &'static str,
    gpus: Vec<usize>,
}

impl Order {
    fn laid_over(&self, names: &Names) -> Names {
        let name = |(gpu, old): (usize, &Option<String>)| {
            if self.gpus.contains(&gpu) { Some(self.layout.to_owned()) } else { old.clone() }
        };
        names.iter().enumerate().map(name).collect()
    }

    fn is_on(&self, gpus: &[Gpu]) -> bool {
        self.gpus.iter().all(|gpu| Goal::named(self.layout).is_on(&gpus[*gpu]))
    }
}

/// Only a reboot changes its mode.
fn is_stuck(gpu: &Gpu) -> bool {
    gpu.is_ampere() && gpu.passthrough.is_some_and(|it| it.reset != Reset::Works)
}

pub struct History {
    rng: Rng,
    world: World,
    policy: RebootPolicy,
    names: Names,
    /// Orders that a boot may still carry out.
    waiting: Vec<Order>,
    /// Orders that have had their reboot, and have not verified since.
    spent: Vec<Order>,
    story: Vec<String>,
    is_over: bool,
}

impl History {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let spec = rng.choice(["A30", "A30", "A100", "H100", "2xA30", "A30,H100"]).unwrap();
        let world = World::new(spec);
        let policy = rng.choice([RebootPolicy::Never, RebootPolicy::IfIdle, RebootPolicy::Always]).unwrap();
        world.configure(|settings| settings.reboot = policy);
        if rng.u8(..4) == 0 {
            world.machine(|machine| machine.host.version = Host::R535.into());
        }
        for gpu in 0..world.hardware().len() {
            if rng.bool() {
                let profile = world.machine(|machine| machine.gpus[gpu].table()[0].name.clone());
                world.machine(|machine| machine.create(gpu, &profile, Some(rng.u32(..4)), None)).unwrap();
            }
        }
        let passthrough = (rng.u8(..4) == 0).then(|| Passthrough {
            reset: rng.choice([Reset::Works, Reset::Unsupported, Reset::Ignored]).unwrap(),
            reboot_helps: rng.u8(..3) > 0,
            ..Passthrough::default()
        });
        passthrough.into_iter().for_each(|passthrough| world.pass_through(passthrough));
        let story = vec![format!("{spec} {:?}, reboot {policy}, {passthrough:?}", world.hardware())];
        let names = vec![None; world.hardware().len()];
        Self { rng, world, policy, names, waiting: Vec::new(), spent: Vec::new(), story, is_over: false }
    }

    pub fn story(&self) -> String {
        let (effects, status) = (self.world.trace.only(&[""]), self.world.status());
        format!("{}\n{effects:?}\n{:?} {:?}", self.story.join("\n"), self.world.hardware(), status.problems)
    }

    pub fn run(&mut self, endings: &mut BTreeMap<&'static str, u32>) {
        // Most are short, to be many; one in fifty is long.
        let events = if self.rng.u8(..50) == 0 { 25 } else { self.rng.u8(2..=4) };
        for event in 0..events {
            self.world.trace.clear();
            let ending = match if event == 0 { 0 } else { self.rng.u8(..12) } {
                0..7 => self.apply(),
                7..9 => self.power_cycle(),
                9 => self.drift_and_repair(),
                _ => self.withdraw_or_restart(),
            };
            *endings.entry(ending).or_default() += 1;
            self.story.push(format!("  {ending}: {:?} {:?}", self.world.hardware(), self.names));
            self.world.assert_clients_run();
            assert!(self.world.machine(|machine| machine.sessions.is_empty()), "8: a session is left open");
            if self.is_over {
                break;
            }
        }
        let mut count = |ending| *endings.entry(ending).or_default() += 1;
        let events = if events > 4 { 12 } else { self.rng.u8(1..=3) };
        let Self { world, rng, story, .. } = self;
        let mut troubles = Troubles { world, rng, story, last_id: 0, damaged: Vec::new() };
        (0..events).for_each(|_| count(troubles.draw()));
        troubles.follow_remedies(&mut count);
        if rng.u8(..4) == 0 {
            Holders::begin(world, rng, story).into_iter().for_each(|mut holders| holders.run(&mut count));
        } else if rng.u8(..6) == 0 {
            Leases::begin(world, rng, story).into_iter().for_each(|mut leases| leases.run(&mut count));
        } else if rng.u8(..5) == 0 {
            Services::begin(world, rng, story).into_iter().for_each(|mut services| services.run(&mut count));
        }
    }

    fn gpus(&self) -> Vec<Gpu> {
        self.world.machine(|machine| machine.gpus.clone())
    }

    fn saved_names(&self) -> Names {
        let entries = self.world.saved().unwrap_or_default().entries;
        let name = |gpu: &Gpu| {
            let own = GpuRef::Address(gpu.address.parse().unwrap());
            let entry =
                entries.iter().rfind(|it| it.selector.devices.as_ref().is_none_or(|named| named.contains(&own)));
            entry.map(|entry| entry.layout.clone())
        };
        self.gpus().iter().map(name).collect()
    }

    fn start_or_end_work(&mut self) {
        if self.rng.bool() {
            self.world.end_processes();
        }
        for (index, gpu) in self.gpus().iter().enumerate() {
            let at = self.rng.choice(&gpu.instances).filter(|it| !it.compute.is_empty()).map(|it| it.start);
            match self.rng.u8(..12) {
                0..3 if at.is_some() || !gpu.enabled => self.world.occupy(index, at),
                3 => self.world.spawn(index, None, UserKind::Monitor, "nvtop", "user.scope"),
                _ => continue,
            };
            self.story.push(format!("  a process starts on GPU {index}, near {at:?}"));
        }
    }

    /// Says whether the driver now lies.
    fn plant_fault(&mut self) -> bool {
        let effects = [DRIVER_ERROR, Effect::Code(code::IN_USE), Effect::Hang, Effect::Crash, Effect::Ignore];
        let effect = self.rng.choice(effects).unwrap();
        let call = if self.rng.u8(..5) == 0 { Call::GetMode } else { Call::Change };
        let lies = effect == Effect::Ignore;
        let trap = Trap { nth: self.rng.u32(1..6), after: !lies && self.rng.bool(), ..Trap::new(call, effect) };
        self.story.push(format!("  {trap:?}"));
        self.world.plant(trap);
        lies
    }

    fn maybe_plan_a_kill(&mut self) {
        if self.rng.u8(..3) == 0 {
            let point = self.rng.usize(..45);
            self.story.push(format!("  a kill is due at {point}"));
            self.world.trace.kill_before("", point);
        }
    }

    fn apply(&mut self) -> &'static str {
        self.start_or_end_work();
        let goal = self.rng.choice(GOALS).unwrap();
        let only = self.rng.bool().then(|| self.rng.usize(..self.names.len()));
        let order = Order { layout: goal.layout, gpus: only.map_or((0..self.names.len()).collect(), |gpu| vec![gpu]) };
        let gpus = only.iter().map(|gpu| GpuRef::Index(*gpu as u32)).collect();
        let request = Request { gpus, ..Request::new(goal.layout) };
        self.story.push(format!("apply {} to {only:?}", goal.layout));
        let lies = self.rng.u8(..3) == 0 && self.plant_fault();
        self.maybe_plan_a_kill();

        let (before, users) = (self.gpus(), self.world.machine(|machine| machine.users.clone()));
        let is_known_misfit = |gpu: &usize| {
            !goal.fits(&before[*gpu]) && self.world.machine(|machine| !machine.listed(&before[*gpu]).is_empty())
        };
        let misfit = order.gpus.iter().any(is_known_misfit);
        self.world.machine(|machine| machine.log.clear());
        let outcome = self.world.trace.unless_killed(|| self.world.submit(&request));
        self.world.clear_faults();
        let result = outcome.map(|outcome| outcome.map_or(JobResult::Refused, |report| report.result));

        if misfit || result == Some(JobResult::Refused) {
            assert_eq!(self.world.trace.count("gpu"), 0, "2");
        }
        self.assert_clients_were_down(false);
        if self.world.trace.count("reboot") > 0 {
            assert!(lies || order.gpus.iter().any(|gpu| is_stuck(&before[*gpu])), "7: nothing called for a reboot");
            assert!(self.policy != RebootPolicy::Never, "7");
            assert!(self.policy == RebootPolicy::Always || !users.iter().any(|user| user.kind.is_listed()), "7");
            assert!(!self.spent.contains(&order), "7: a second reboot");
            self.spent.push(order.clone());
        }

        let loses_power = result.is_none() && self.rng.bool();
        if result.is_none() && !loses_power {
            self.story.push("  the daemon restarts".to_owned());
            self.world.restart();
        }
        for record in self.world.machine(|machine| machine.log.clone()) {
            let gpu = &before[record.gpu];
            let differs = order.gpus.contains(&record.gpu) && !goal.is_on(gpu);
            assert!(differs || (record.call == Call::SetMode && gpu.pending != gpu.enabled), "4: {record:?}");
        }
        if loses_power || self.world.host.state().reboot_asked {
            self.waiting.push(order);
            self.power_cycle();
        } else {
            assert_eq!(self.world.machine(|machine| machine.users.clone()), users, "3");
            self.assert_old_or_new(order, &before, result);
        }
        result.map_or("killed", Into::into)
    }

    fn assert_old_or_new(&mut self, order: Order, before: &[Gpu], result: Option<JobResult>) {
        let (gpus, names) = (self.gpus(), self.saved_names());
        let is_old = names == self.names && gpus.iter().map(contents).eq(before.iter().map(contents));
        let is_new = names == order.laid_over(&self.names) && order.is_on(&gpus);
        let is_settled = order.gpus.iter().all(|gpu| gpus[*gpu].pending == gpus[*gpu].enabled);
        match result {
            Some(JobResult::Applied | JobResult::Unchanged) => assert!(is_new && is_settled, "1"),
            Some(JobResult::Refused | JobResult::RolledBack | JobResult::RebootRequired) => assert!(is_old, "5"),
            Some(other) => panic!("5: one passing fault gave {other}"),
            None => assert!(is_old || is_new, "5"),
        }
        if is_new {
            self.spent.retain(|spent| *spent != order);
        }
        if result.is_some_and(JobResult::is_success) {
            self.waiting.iter_mut().for_each(|earlier| earlier.gpus.retain(|gpu| !order.gpus.contains(gpu)));
        } else if result.is_none_or(|result| result == JobResult::RebootRequired) {
            self.waiting.push(order);
        }
        self.names = names;
    }

    /// Instances change only between the stop and the start of the clients.
    fn assert_clients_were_down(&self, mut are_down: bool) {
        for effect in self.world.trace.only(&["gpu create", "gpu destroy", "stop slurmd", "start"]) {
            are_down = (are_down || effect.starts_with("stop")) && !effect.starts_with("start");
            assert!(are_down || !effect.starts_with("gpu"), "6: {effect} under a running client");
        }
    }

    fn power_cycle(&mut self) -> &'static str {
        let loss = self.rng.choice([Loss::Everything, Loss::Data, Loss::Nothing]).unwrap();
        self.story.push(format!("power cycle, losing {loss:?}"));
        let before = self.gpus();
        self.world.power_off(loss);
        self.world.trace.clear();
        self.maybe_plan_a_kill();
        let report = self.world.trace.unless_killed(|| self.world.restart()).unwrap_or_else(|| self.world.restart());
        self.assert_clients_were_down(true);
        assert_eq!(self.world.trace.count("reboot"), 0, "7: a boot rebooted");
        self.world.open_gate();

        let (gpus, names) = (self.gpus(), self.saved_names());
        let was_asked_for = |(gpu, name): (usize, &Option<String>)| {
            let mut orders = self.waiting.iter().filter(|order| order.gpus.contains(&gpu));
            *name == self.names[gpu] || orders.any(|order| name.as_deref() == Some(order.layout))
        };
        assert!(names.iter().enumerate().all(was_asked_for), "5: {names:?} was never asked for");
        // A boot can bring about a mode that only another reboot would undo, for a job that then cannot be finished.
        let is_stranded = |(gpu, before): (&Gpu, &Gpu)| is_stuck(gpu) && gpu.enabled != before.enabled;
        if gpus.iter().zip(&before).any(is_stranded) && names == self.names {
            assert!(!self.world.state().is_healthy(), "1: the status hides a wrong mode");
            self.is_over = true;
            return "stranded";
        }
        for (gpu, name) in gpus.iter().zip(&names) {
            assert!(name.as_ref().is_none_or(|name| Goal::named(name).is_on(gpu)), "6: GPU {}", gpu.slot);
        }
        self.assert_true(report.as_ref(), &names);
        self.spent.retain(|order| !order.is_on(&gpus));
        self.waiting.clear();
        self.names = names;
        "boot"
    }

    fn assert_true(&self, report: Option<&JobReport>, names: &Names) {
        if report.is_some_and(|report| report.result.is_success()) {
            let is_right = |(gpu, name): (&Gpu, &Option<String>)| {
                name.as_ref().is_none_or(|name| Goal::named(name).is_on(gpu) && gpu.pending == gpu.enabled)
            };
            assert!(self.gpus().iter().zip(names).all(is_right), "1");
        }
    }

    fn drift_and_repair(&mut self) -> &'static str {
        let index = self.rng.usize(..self.names.len());
        let start = self.rng.choice(&self.gpus()[index].instances).map(|instance| instance.start);
        let removed = start.is_some_and(|start| self.world.machine(|machine| machine.destroy(index, start)).is_ok());
        self.story.push(format!("drift on GPU {index} at {start:?}: {removed}"));
        if removed && self.names[index].is_some() {
            assert!(!self.world.state().is_healthy(), "1: the status hides drift");
        }
        self.maybe_plan_a_kill();
        let report = self.world.trace.unless_killed(|| self.world.engine().repair().unwrap());
        let report = report.unwrap_or_else(|| self.world.restart());
        self.assert_true(report.as_ref(), &self.names);
        assert_eq!((self.saved_names(), self.world.trace.count("reboot")), (self.names.clone(), 0), "7");
        if report.is_some() { "repair" } else { "no repair" }
    }

    fn withdraw_or_restart(&mut self) -> &'static str {
        let before: Vec<String> = self.gpus().iter().map(contents).collect();
        let is_parked = self.world.store().load::<State>().value.parked.is_some();
        if is_parked && self.rng.bool() {
            self.world.engine().cancel(None, "test").unwrap();
            assert_eq!(self.world.hardware(), before, "5: a withdrawn job leaves no mode pending");
            self.waiting.clear();
            return "withdrawn";
        }
        self.world.restart();
        assert_eq!(
            (self.world.actions(), self.world.trace.count("open")),
            (vec![], 0),
            "8: an idle start did something"
        );
        "restart"
    }
}
