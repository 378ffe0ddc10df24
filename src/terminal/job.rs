//! Starting a job and staying with it to its end.

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::password::PasswordAgent;
use super::progress::Meter;
use super::reply::{Reply, tell};
use super::session::Session;
use super::view::{self, text};
use crate::api::{Client, Endpoint};
use crate::model::{Fault, FaultKind, JobReport, Request};

/// Why there is no report.
pub enum JobError {
    /// Nothing was started.
    Refused(Fault),
    /// The job started, so GPUs may have changed.
    Lost { id: u64, fault: Fault },
}

impl From<Fault> for JobError {
    fn from(fault: Fault) -> Self {
        Self::Refused(fault)
    }
}

impl From<JobError> for Fault {
    fn from(error: JobError) -> Self {
        match error {
            JobError::Refused(fault) => fault,
            JobError::Lost { id, fault } => {
                fault.within(format!("the result of job {id} is unknown (see `migctl history`)"))
            }
        }
    }
}

impl JobError {
    pub fn reply(self) -> Reply {
        match self {
            Self::Refused(fault) => Reply::failure(&fault),
            Self::Lost { id, .. } => {
                let mut fault = Fault::from(self);
                if fault.kind == FaultKind::NoJob {
                    // Its exit code would promise that nothing has changed.
                    fault.kind = FaultKind::Degraded;
                }
                Reply::new(&serde_json::json!({ "id": id, "result": "unknown", "error": fault }), "").fault(&fault)
            }
        }
    }
}

/// Ctrl-C and SIGTERM. Once this exists, neither ends the process.
pub struct Interrupts([Signal; 2]);

impl Interrupts {
    pub fn catch() -> Result<Self, Fault> {
        Ok(Self([catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

fn catch(kind: SignalKind) -> Result<Signal, Fault> {
    signal(kind).map_err(|error| Fault::new(FaultKind::Storage, format!("cannot catch signals: {error}")))
}

/// Runs one job. An interrupt cancels it, and the wait goes on until it has rolled back.
pub async fn run(session: &Session<'_>, client: &dyn Client, request: &Request) -> Result<JobReport, JobError> {
    let _agent = PasswordAgent::start(&session.endpoint).await;
    // Caught before the job exists, so that no moment is left in which Ctrl-C abandons it.
    let mut interrupts = Interrupts::catch()?;
    if !matches!(session.endpoint, Endpoint::Bus { .. } | Endpoint::Address(_)) {
        // The job may run in this process, and must outlive a dropped connection as the daemon's would.
        drop(catch(SignalKind::hangup())?);
    }
    if request.force && !session.json {
        // A request that has no plan is refused in a moment, with the same fault.
        let forced = client.plan(request).await.map(|plan| view::plan::forced(&plan.forced)).unwrap_or_default();
        forced.lines().for_each(tell);
    }
    let id = client.apply(request).await?;
    let meter = Meter::new(session.json);
    let show = |progress| meter.show(&progress);
    loop {
        tokio::select! {
            report = client.follow(id, &show) => return report.map_err(|fault| JobError::Lost { id, fault }),
            () = interrupts.next() => meter.say(&match client.cancel(Some(id)).await {
                Ok(()) => format!("Cancelling job {id} if that is still possible, and waiting for it to end."),
                Err(fault) if fault.kind == FaultKind::NoDaemon => return Err(JobError::Lost { id, fault }),
                Err(fault) => format!("Job {id} goes on: {}", text::lines(&fault.message)),
            }),
        }
    }
}

pub fn reply(report: &JobReport) -> Reply {
    let reply = Reply::new(report, view::job::outcome(report)).warnings(&report.warnings).code(report.exit_code());
    match report.fault() {
        Some(fault) => reply.error(fault.message),
        None => reply,
    }
}
