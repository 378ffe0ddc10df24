//! When a job asks the schedulers, closes the node, and has it updated.

use std::collections::BTreeSet;
use std::time::Duration;

use super::state::Job;
use crate::engine::holders::Consulted;
use crate::model::{Fault, Holding, Phase, join};
use crate::scheduler::{Answer, Question, Update};

/// The bounds on the pause before a waiting job asks about a closed node again, which is a tenth of its wait so far.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Which schedulers a job asks.
#[derive(Clone, Copy)]
pub enum Whom {
    /// Those that it has not asked yet.
    Unasked,
    /// The same, less those that answer later, when the job closes the node.
    UnaskedAndUnsteered,
    Unsteered,
    /// Those that may have given a device away since they answered.
    Open,
}

impl Whom {
    fn includes(self, it: &Consulted<'_>) -> bool {
        match self {
            Self::Unasked => it.asked.is_none(),
            Self::UnaskedAndUnsteered => it.asked.is_none() && !it.is_steered,
            Self::Unsteered => !it.is_steered,
            Self::Open => !it.is_steered && is_open(it),
        }
    }
}

/// Learns what the schedulers have given away, and says whether any was asked. The latest read then shows it.
pub fn ask(job: &mut Job<'_>, whom: Whom) -> Result<bool, Fault> {
    let due: Vec<_> = job.holders.find(&job.settings).iter().filter(|it| whom.includes(it)).collect();
    if due.is_empty() {
        return Ok(false);
    }
    let check = Question::Check(&job.context.live.cancel);
    let ask = |job: &mut Job<'_>| put(job, |it| whom.includes(it).then_some(check));
    if due.iter().any(|it| it.scheduler.reads_gpus()) {
        job.while_waiting(ask);
        job.observe()?;
    } else {
        ask(job);
    }
    job.check_cancel().map(|()| true)
}

/// Closes the node of each steered scheduler, and says whether there is one. One that cannot be asked, or that
/// refuses, vetoes the job.
pub fn close(job: &mut Job<'_>) -> Result<bool, Fault> {
    let steered = job.holders.schedulers().iter().filter(|it| it.is_steered);
    let names = join(steered.map(|it| it.scheduler.name()), " and ");
    if names.is_empty() {
        return Ok(false);
    }
    job.enter(Phase::Before);
    job.announce(format!("draining the {names} node"));
    let close = Question::Close(&job.context.live.cancel);
    job.while_waiting(|job| put(job, |it| it.is_steered.then_some(close)));
    job.check_cancel()?;
    let steered = job.holders.schedulers().iter().filter(|it| it.is_steered && !job.holders.force);
    let answers = steered.filter_map(|it| it.answer.as_ref());
    let vetoes = answers.filter_map(|answer| answer.as_ref().map_or_else(Some, |answer| answer.refusal.as_ref()));
    Fault::combine(vetoes).map_or(Ok(true), Err)
}

/// Asks again while a job waits with its driver session closed: always where the node is open, and else if that is due.
pub fn ask_while_waiting(job: &mut Job<'_>) {
    let cancel = &job.context.live.cancel;
    put(job, |it| {
        let (first, last) = it.asked?;
        let is_due = is_open(it) || last.elapsed() >= (first.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        is_due.then_some(if it.is_closed { Question::Close(cancel) } else { Question::Check(cancel) })
    });
}

/// How long a request that names no time waits for these blockers. It waits only for the work on a node that it closed.
pub fn wait_limit(job: &Job<'_>, blockers: &[Holding]) -> Option<Duration> {
    let mut closed = job.holders.answers().filter(|(it, _)| it.is_closed);
    let drains = closed.any(|(it, answer)| blockers.iter().any(|held| it.scheduler.drains(answer, &held.holder)));
    drains.then_some(job.settings.timeouts.hook)
}

/// The pods and jobs among some blockers, by name.
pub fn awaited(blockers: &[Holding]) -> Option<String> {
    let scheduled = blockers.iter().filter(|blocker| blocker.holder.is_scheduled());
    let names: BTreeSet<String> = scheduled.map(|blocker| blocker.holder.to_string()).collect();
    (!names.is_empty()).then(|| join(names, ", "))
}

/// Tells each scheduler that migd steers of the devices, and has it reopen the node.
pub fn update(job: &mut Job<'_>) {
    let has_changed = !job.gpus.touched.is_empty();
    let is_due = |it: &&Consulted<'_>| {
        // One that has just vetoed the job would only keep it waiting once more.
        let vetoes = |answer: &Result<Answer, Fault>| match answer {
            Ok(answer) => answer.refusal.is_some() && !it.is_closed,
            Err(_) => true,
        };
        let has_vetoed = it.answer.as_ref().is_some_and(vetoes) && !has_changed;
        it.scheduler.steering_units(&job.settings).is_some()
            && (it.is_closed || has_changed || job.report.kind.is_layout_job())
            && !has_vetoed
    };
    let due: Vec<_> = job.holders.schedulers().iter().filter(is_due).map(|it| it.scheduler).collect();
    for scheduler in due {
        let when = match (job.record.permissions.manage_clients, job.rules().is_fresh_start) {
            (false, _) if !has_changed => continue,
            (false, _) => Update::Withheld,
            (true, true) => Update::Later,
            (true, false) => Update::Now,
        };
        if when == Update::Now {
            job.enter(Phase::After);
            job.announce(format!("updating the {} node", scheduler.name()));
        }
        scheduler.update(job.holders.site(&job.settings), when).into_iter().for_each(|warning| job.warn(warning));
    }
}

fn is_open(it: &Consulted<'_>) -> bool {
    it.answer.iter().flatten().any(|answer| answer.is_open)
}

fn put<'q>(job: &mut Job<'_>, question: impl Fn(&Consulted<'_>) -> Option<Question<'q>>) {
    job.holders.ask(&job.settings, &job.gpus.observation, question);
    job.take_holders();
}
