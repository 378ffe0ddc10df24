//! What a job asks of Slurm. Units of their own talk to the controller, because the daemon has no network.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::state::Job;
use crate::engine::query::slurm::{blocks, read};
use crate::host::{UnitWait, Verb};
use crate::model::{
    Blocker, Fault, FaultKind, Phase, SLURM_FOLLOWER_UNIT, SLURMD_UNIT, SlurmAnswer, SlurmQuestion, join,
};

/// The bounds on the pause before a waiting job asks Slurm again, which is a tenth of its wait so far.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Learns which devices Slurm has given away, without a drain, and reads the GPUs again.
pub fn look(job: &mut Job<'_>) -> Result<(), Fault> {
    if !job.settings.slurm.enabled || !job.record.permissions.manage_clients {
        return Ok(());
    }
    let answer = job.while_waiting(|job| read(job.context))?;
    take_answer(job, answer);
    job.observe()
}

/// Drains the node, and says whether there is one. From then on each read shows what Slurm has given away as busy.
pub fn drain(job: &mut Job<'_>) -> Result<bool, Fault> {
    if !job.settings.slurm.enabled {
        return Ok(false);
    }
    job.enter(Phase::Before);
    job.announce("draining the Slurm node".to_owned());
    let answer = job.while_waiting(|job| ask_to_drain(job));
    job.check_cancel()?;
    let answer = answer.map_err(|fault| {
        job.slurm.has_refused = true;
        Fault { kind: FaultKind::Vetoed, ..fault }
    })?;
    job.slurm.drained = Some((Instant::now(), Instant::now()));
    take_answer(job, answer);
    Ok(true)
}

/// Asks again while a job waits, if that is due. A controller that is away for a moment leaves the last answer.
pub fn keep_drained(job: &mut Job<'_>) {
    let Some((began, asked)) = job.slurm.drained else { return };
    if asked.elapsed() < (began.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE) {
        return;
    }
    match ask_to_drain(job) {
        Ok(answer) => take_answer(job, answer),
        Err(fault) => tracing::warn!("{fault}"),
    }
    job.slurm.drained = Some((began, Instant::now()));
}

/// How long a request that names no time waits for these blockers: only Slurm's are waited for.
pub fn wait_limit(job: &Job<'_>, blockers: &[Blocker]) -> Option<Duration> {
    let SlurmAnswer { allocated, has_jobs, .. } = &job.slurm.answer;
    // A job that is ending has given up its devices, and may still have a process on them.
    let is_slurms = |Blocker { process, .. }: &Blocker| match &process.holder {
        Some(holder) => allocated.values().any(|name| name == holder),
        None => {
            *has_jobs && process.unit.as_ref().is_some_and(|unit| unit == SLURMD_UNIT || unit.contains("slurmstepd"))
        }
    };
    blockers.iter().any(is_slurms).then_some(job.settings.timeouts.hook)
}

/// The Slurm jobs among a job's blockers, by name.
pub fn awaited(job: &Job<'_>) -> Option<String> {
    let names: BTreeSet<&String> =
        job.slurm.answer.allocated.values().filter(|name| blocks(name, &job.report.blockers)).collect();
    (!names.is_empty()).then(|| join(names, ", "))
}

/// Has the node brought up to date and resumed. What cannot be done at once is left to the follower.
pub fn update(job: &mut Job<'_>) {
    let is_due = job.slurm.drained.is_some() || job.report.kind.is_layout_job();
    if !job.settings.slurm.enabled || job.slurm.has_refused || !is_due {
        return;
    }
    if !job.record.permissions.manage_clients {
        if !job.gpus.touched.is_empty() {
            job.warn(format!("Slurm has not been told of this change; run `systemctl start {SLURM_FOLLOWER_UNIT}`"));
        }
        return;
    }
    // No boot waits for the controller.
    if !job.rules().is_fresh_start {
        job.enter(Phase::After);
        job.announce("updating the Slurm node".to_owned());
        let wait = UnitWait { timeout: job.settings.timeouts.unit, serial: false, cancel: None };
        match job.host().ask_slurm(SlurmQuestion::Update, &wait) {
            Ok(answer) => return answer.warnings.into_iter().for_each(|warning| job.warn(warning)),
            Err(fault) => {
                job.warn(format!("the Slurm node is not up to date, so {SLURM_FOLLOWER_UNIT} goes on: {fault}"))
            }
        }
    }
    let only_queued = UnitWait { timeout: Duration::ZERO, serial: false, cancel: None };
    job.host().change_units(Verb::Restart, &[SLURM_FOLLOWER_UNIT.to_owned()], &only_queued);
}

fn ask_to_drain(job: &Job<'_>) -> Result<SlurmAnswer, Fault> {
    let wait = UnitWait { timeout: job.settings.timeouts.unit, serial: false, cancel: Some(&job.context.live.cancel) };
    job.host().ask_slurm(SlurmQuestion::Drain, &wait)
}

fn take_answer(job: &mut Job<'_>, answer: SlurmAnswer) {
    let old = std::mem::replace(&mut job.slurm.answer, answer.clone());
    job.gpus.allocated.retain(|uuid, holder| old.allocated.get(uuid) != Some(holder));
    for (uuid, holder) in answer.allocated {
        job.gpus.allocated.entry(uuid).or_insert(holder);
    }
    // A new slurmd would number the devices anew, under jobs that know theirs by number.
    let keep_running = &mut job.record.permissions.keep_running;
    match (old.has_jobs, answer.has_jobs) {
        (false, true) => keep_running.push(SLURMD_UNIT.to_owned()),
        (true, false) => _ = keep_running.pop(),
        _ => {}
    }
    answer.warnings.into_iter().for_each(|warning| job.warn(warning));
}
