//! The one list of who holds the host's devices.
//!
//! A read of the GPUs already has the processes and the leases. This adds whoever a request names and whatever the
//! schedulers have given away, and marks all of them in the read, so that the planner and every view see one answer.

use std::collections::BTreeSet;
use std::time::Instant;

use super::context::Context;
use crate::config::with_type;
use crate::model::{Allocations, Fault, FaultKind, Gpu, Holder, Observation, Remedy, Request, Settings};
use crate::scheduler::{Answer, Question, Scheduler, Site};
use crate::store::LastAnswer;

/// The holders that one job or one plan goes by.
pub struct Holders<'e> {
    context: &'e Context,
    /// Those that the request names.
    named: Allocations,
    /// The clients that the request keeps running, as written and with their type. Talos's services have none.
    keep_running: BTreeSet<String>,
    /// Whether the request overrides what the schedulers say.
    pub force: bool,
    /// Every scheduler but one that the caller steers, whose holders are among the named ones.
    schedulers: Vec<Consulted<'e>>,
}

/// A scheduler, and what it has said.
pub struct Consulted<'e> {
    pub scheduler: &'e dyn Scheduler,
    /// Whether this job closes and updates it.
    pub is_steered: bool,
    /// `None` until it is asked. An error means that it runs this node and cannot be asked.
    pub answer: Option<Result<Answer, Fault>>,
    /// When it was first and last asked.
    pub asked: Option<(Instant, Instant)>,
    /// Whether this job has closed the node.
    pub is_closed: bool,
}

impl<'e> Holders<'e> {
    /// The holders that a request names. No scheduler is looked for until it is asked.
    pub fn new(context: &'e Context, settings: &Settings, request: &Request) -> Self {
        let consulted = |scheduler: &'e dyn Scheduler| Consulted {
            scheduler,
            is_steered: request.manage_clients && scheduler.steering_units(settings).is_some(),
            answer: None,
            asked: None,
            is_closed: false,
        };
        let schedulers = context.schedulers.iter().map(Box::as_ref).filter(|it| !it.is_steered_by(request));
        let mut holders = Self {
            context,
            named: Allocations::new(),
            keep_running: request.keep_running.iter().flat_map(|unit| [unit.clone(), with_type(unit)]).collect(),
            force: request.force,
            schedulers: schedulers.map(consulted).collect(),
        };
        holders.name(request.allocated.clone());
        holders
    }

    /// The holders of a job or a query that has no request.
    pub fn unnamed(context: &'e Context, settings: &Settings) -> Self {
        Self::new(context, settings, &Request::new(""))
    }

    /// Adds holders by name, each with the UUID of its device.
    pub fn name(&mut self, holders: impl IntoIterator<Item = (String, String)>) {
        holders.into_iter().for_each(|(uuid, name)| self.named.entry(uuid).or_default().push(Holder::Named(name)));
    }

    pub fn site<'s>(&self, settings: &'s Settings) -> Site<'s>
    where
        'e: 's,
    {
        Site { host: &*self.context.host, store: &self.context.store, settings }
    }

    /// Drops the schedulers that do not run this node, and returns the others.
    pub fn find(&mut self, settings: &Settings) -> &[Consulted<'e>] {
        let site = self.site(settings);
        self.schedulers.retain(|it| it.asked.is_some() || it.is_steered || it.scheduler.is_here(site));
        &self.schedulers
    }

    /// Puts a question to each scheduler for which `question` gives one. Call `find` first.
    pub fn ask<'q>(
        &mut self,
        settings: &Settings,
        observation: &Observation,
        question: impl Fn(&Consulted<'e>) -> Option<Question<'q>>,
    ) {
        let (context, site) = (self.context, self.site(settings));
        for consulted in &mut self.schedulers {
            let Some(question) = question(consulted) else { continue };
            let (name, answer) = (consulted.scheduler.name(), consulted.scheduler.ask(site, question, observation));
            consulted.asked = Some((consulted.asked.map_or_else(Instant::now, |(first, _)| first), Instant::now()));
            match answer {
                Ok(answer) => {
                    remember(context, name, &answer.allocated);
                    consulted.is_closed |= matches!(question, Question::Close(_)) && answer.refusal.is_none();
                    consulted.answer = Some(Ok(answer));
                }
                // A closed node gets no new work, so the last answer still has every holder.
                Err(fault) if consulted.is_closed => tracing::warn!("{fault}"),
                Err(fault) => {
                    let message = format!("{name} cannot be asked who holds this node's devices: {fault}");
                    consulted.answer = Some(Err(Fault::new(FaultKind::Vetoed, message).advise(Remedy::MendScheduler)));
                }
            }
        }
    }

    /// Asks every scheduler of this node as a reader does.
    pub fn read(&mut self, settings: &Settings, observation: &Observation) {
        self.find(settings);
        self.ask(settings, observation, |it| it.asked.is_none().then_some(Question::Read));
    }

    pub fn schedulers(&self) -> &[Consulted<'e>] {
        &self.schedulers
    }

    /// The schedulers that have answered, with their answers.
    pub fn answers(&self) -> impl Iterator<Item = (&Consulted<'e>, &Answer)> {
        self.schedulers.iter().filter_map(|it| Some((it, it.answer.as_ref()?.as_ref().ok()?)))
    }

    /// Marks the holders in a read, in place of any that it had.
    pub fn mark(&self, gpus: &mut [Gpu]) {
        let all = self.allocations();
        gpus.iter_mut().for_each(|gpu| gpu.set_allocations(&all));
    }

    pub fn allocations(&self) -> Allocations {
        merged(self.answers().map(|(_, answer)| &answer.allocated).chain([&self.named]))
    }

    /// The clients that a job must leave running, for the request's sake or a scheduler's.
    pub fn keep_running(&self) -> Vec<String> {
        self.keep_running.iter().chain(self.answers().flat_map(|(_, answer)| &answer.keep_running)).cloned().collect()
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.answers().flat_map(|(_, answer)| answer.warnings.clone())
    }
}

/// Marks in a read what the schedulers last said. Returns when the oldest of those answers was given.
pub fn mark_last_answers<'g>(context: &Context, gpus: impl IntoIterator<Item = &'g mut Gpu>) -> Option<u64> {
    let answers = context.store.last_answers();
    let all = merged(answers.values().map(|answer| &answer.allocated));
    gpus.into_iter().for_each(|gpu| gpu.set_allocations(&all));
    answers.values().map(|answer| answer.asked_usec).min()
}

/// Asks the schedulers afresh for the sake of `mark_last_answers`, and forgets one that has left the node.
pub fn refresh_last_answers<'e>(context: &'e Context, settings: &Settings, observation: &Observation) -> Holders<'e> {
    let mut holders = Holders::unnamed(context, settings);
    holders.read(settings, observation);
    let mut answers = context.store.last_answers();
    let has_left = |name: &String| holders.schedulers.iter().all(|it| it.scheduler.name() != name);
    if answers.keys().any(has_left) {
        answers.retain(|name, _| !has_left(name));
        let _ = context.store.set_last_answers(answers);
    }
    holders
}

fn remember(context: &Context, scheduler: &str, allocated: &Allocations) {
    let mut answers = context.store.last_answers();
    let answer = LastAnswer { asked_usec: context.host.now_usec(), allocated: allocated.clone() };
    answers.insert(scheduler.to_owned(), answer);
    // Only views read the file, and a user who may not write it has had a fresh answer anyway.
    let _ = context.store.set_last_answers(answers);
}

fn merged<'a>(lists: impl Iterator<Item = &'a Allocations>) -> Allocations {
    let mut all = Allocations::new();
    for (uuid, holders) in lists.flatten() {
        all.entry(uuid.clone()).or_default().extend_from_slice(holders);
    }
    all
}
