//! The commands that change what migd intends, without asking for a layout.

use crate::model::{Fault, GpuRef, JobResult, Remedy};
use crate::terminal::job::JobError;
use crate::terminal::password::PasswordAgent;
use crate::terminal::progress::Meter;
use crate::terminal::reply::{EXIT_DIFFERS, Reply};
use crate::terminal::session::Session;
use crate::terminal::view::{self, text};

pub async fn cancel(session: &Session<'_>) -> Result<Reply, Fault> {
    let client = session.client().await?;
    let status = client.status().await?;
    let running = status.job.map(|job| job.id);
    let _agent = PasswordAgent::start(&session.endpoint).await;
    client.cancel(running).await?;
    let Some(id) = running else {
        return Ok(Reply::done(match status.remedy {
            Some(Remedy::Cancel) => "Ended the job that was interrupted; `migctl history` has its result.",
            _ => "Withdrew the layout that was waiting for a reboot.",
        }));
    };
    let meter = Meter::new(session.json);
    let report = match client.follow(id, &|progress| meter.show(&progress)).await {
        Ok(report) => report,
        Err(fault) => return Ok(JobError::Lost { id, fault }.reply()),
    };
    Ok(match report.result {
        JobResult::RolledBack | JobResult::Refused => {
            Reply::new(&report, format!("Cancelled job {id}. The GPUs are as they were before it."))
        }
        JobResult::Applied | JobResult::Unchanged => Reply::new(&report, view::job::outcome(&report))
            .error(format!("job {id} was too far along to cancel; apply the old layout to go back"))
            .code(EXIT_DIFFERS),
        _ => crate::terminal::job::reply(&report),
    })
}

pub async fn forget(session: &Session<'_>, gpus: &[GpuRef]) -> Result<Reply, Fault> {
    let _agent = PasswordAgent::start(&session.endpoint).await;
    let client = session.client().await?;
    client.forget(gpus).await?;
    let which = if gpus.is_empty() { "any GPU".to_owned() } else { format!("GPU {}", text::devices(gpus)) };
    let next_boot = client.status().await.ok().and_then(|status| status.next_boot_layout);
    let warning = next_boot.map(|layout| {
        format!("the next boot will apply {layout:?}, which the `layout` setting names; unset that to prevent it")
    });
    let until = if warning.is_some() { ", until the next boot" } else { "" };
    Ok(Reply::done(format!("migd no longer manages {which}{until}. No instance was changed."))
        .warnings(warning.as_slice()))
}

pub async fn reset_failed(session: &Session<'_>) -> Result<Reply, Fault> {
    let _agent = PasswordAgent::start(&session.endpoint).await;
    session.client().await?.reset_failed().await?;
    Ok(Reply::done("Cleared the failed state. migd may reboot again for a layout that needs it."))
}
