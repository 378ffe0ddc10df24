//! What each of the units runs.

use std::time::Duration;

use super::answers;
use super::daemons;
use super::memory::{Held, Permit, Rejected, Remembered, Start, lock, write_json};
use super::snapshot::NodeSnapshot;
use super::unsteered;
use super::update::{Attempts, Outcome, update};
use crate::backoff::Backoff;
use crate::engine::Engine;
use crate::model::{Fault, HostState, SLURM_FOLLOWER_UNIT, SLURMD_UNIT, SlurmAnswer, SlurmQuestion};

const PAUSES: Backoff = Backoff::between(Duration::from_millis(250), Duration::from_secs(5));

/// Leaves the answer to a question of the daemon's, or the fault, where the daemon reads it.
pub async fn answer(question: SlurmQuestion, engine: &Engine) -> Result<(), Fault> {
    let answer = async {
        let only_reads = matches!(question, SlurmQuestion::Read | SlurmQuestion::Check);
        if only_reads && !engine.usable_settings().slurm.enabled {
            return unsteered::read(engine).await;
        }
        let _lock = if only_reads { None } else { Some(lock().await?) };
        let mut snapshot = NodeSnapshot::read(engine).await?;
        match question {
            SlurmQuestion::Read | SlurmQuestion::Check => answers::read(&snapshot).await,
            SlurmQuestion::Drain => answers::drain(&mut snapshot).await,
            SlurmQuestion::Update => {
                Rejected::forget();
                let outcome = update(&mut snapshot, &mut Attempts::default()).await?;
                if matches!(outcome, Outcome::Waiting(_)) {
                    daemons::start_follower().await?;
                }
                let unused =
                    snapshot.unused_pools().map(|it| format!("{}; {}", it.message, it.remedy.unwrap_or_default()));
                let warnings = describe(&outcome).into_iter().chain(unused).collect();
                Ok(SlurmAnswer { warnings, ..SlurmAnswer::default() })
            }
        }
    };
    write_json(&question.answer_file(), &answer.await)
}

/// Makes passes until nothing is left to do, however long the jobs or the controller take.
pub async fn follow(engine: &Engine) -> Result<(), Fault> {
    let (mut attempts, mut pauses, mut told) = (Attempts::default(), PAUSES, None);
    while engine.usable_settings().slurm.enabled {
        let outcome = follow_once(engine, &mut attempts).await;
        let news = match &outcome {
            Ok(outcome) => outcome.as_ref().and_then(describe),
            Err(fault) => Some(fault.to_string()),
        };
        if news != told {
            news.iter().for_each(|news| tracing::warn!("{news}"));
            (told, pauses) = (news, PAUSES);
        }
        if let Ok(Some(Outcome::Agreed | Outcome::LeftDrained(_))) = outcome {
            return Ok(());
        }
        tokio::time::sleep(pauses.next_pause().unwrap_or_default()).await;
    }
    // The integration has been turned off, and must not take slurmd with it.
    if Held::forget() { daemons::restart(SLURMD_UNIT).await } else { Ok(()) }
}

/// Makes one pass for the follower. It leaves the node to a job that runs, was interrupted or waits for its reboot.
async fn follow_once(engine: &Engine, attempts: &mut Attempts) -> Result<Option<Outcome>, Fault> {
    let _lock = lock().await?;
    let (last_job, has_job) = engine.job_stamp();
    if has_job {
        return Ok(None);
    }
    let status = engine.status(&engine.read());
    if status.state == HostState::Applying || engine.job_stamp() != (last_job, false) {
        return Ok(None);
    }
    update(&mut NodeSnapshot::of(engine.usable_settings().slurm, &status).await?, attempts).await.map(Some)
}

/// Whether slurmd may start now. It does not ask the controller, so that no boot waits for one.
///
/// With other devices than were agreed, slurmd would die of its `gres.conf`, or register and have Slurm overwrite an
/// administrator's drain. It is held instead, and the follower starts it.
pub async fn admit(engine: &Engine) -> Result<bool, Fault> {
    if Permit::forget() || !engine.usable_settings().slurm.enabled {
        return Ok(true);
    }
    let mut agreed = NodeSnapshot::read(engine).await.ok().filter(|snapshot| {
        snapshot.obstacle.is_none()
            && snapshot.was_agreed()
            && snapshot.conf.needs_edits(&snapshot.devices) == Ok(false)
    });
    if let Some(snapshot) = &agreed
        && snapshot.tell_hooks().await.is_err()
    {
        agreed = None;
    }
    match &agreed {
        Some(snapshot) => {
            Held::forget();
            Start::note(Some(&snapshot.devices))?;
        }
        None => {
            tracing::info!("{SLURM_FOLLOWER_UNIT} starts slurmd, once the controller answers");
            Held {}.save()?;
        }
    }
    daemons::start_follower().await?;
    Ok(agreed.is_some())
}

fn describe(outcome: &Outcome) -> Option<String> {
    match outcome {
        Outcome::Agreed => None,
        Outcome::LeftDrained(reason) => {
            Some(format!("the Slurm node stays out of service for {reason:?}, because migd did not drain it"))
        }
        Outcome::Waiting(why) => Some(format!("the Slurm node stays drained, and migd will resume it later: {why}")),
    }
}
