//! What the daemon does unasked: recovery, the boot job, drift checks, and answering a driver reload.

use std::time::Duration;

use tokio::time::Instant;

use super::service::Service;
use crate::engine::Engine;
use crate::model::{DriftAction, Fault, FaultKind, HostState, JobReport, Status};

/// Nothing announces a driver that arrives in a container, or the end of another process's job.
const FIRST_POLL: Duration = Duration::from_millis(250);
const LONGEST_POLL: Duration = Duration::from_secs(10);
const FOR_EVER: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FirstJob {
    /// The boot job runs once for each boot.
    OncePerBoot,
    /// A restart is how the layout is changed.
    EveryStart,
}

#[derive(Debug)]
pub enum Prompt {
    /// The kernel loaded the NVIDIA module.
    DriverLoaded,
    /// A read found this version, or no driver.
    DriverSeen(Option<String>),
    Publish(Box<Status>),
    Check,
    Reschedule,
}

struct Supervisor {
    service: Service,
    /// `Some(None)` once the driver has been found absent.
    driver: Option<Option<String>>,
    /// A job has missed the driver, and must run again once that appears.
    job_is_owed: bool,
    poll: Duration,
}

pub async fn run(service: Service, first_job: FirstJob) {
    let mut prompts = service.prompted.lock().await;
    let mut supervisor = Supervisor { service: service.clone(), driver: None, job_is_owed: false, poll: FIRST_POLL };
    supervisor.start(first_job).await;
    let mut last_check = Instant::now();
    loop {
        match tokio::time::timeout_at(last_check + supervisor.interval().await, prompts.recv()).await {
            Ok(None) => return,
            Ok(Some(Prompt::DriverLoaded)) => supervisor.driver_returned().await,
            Ok(Some(Prompt::DriverSeen(version))) => supervisor.saw_driver(version).await,
            Ok(Some(Prompt::Publish(status))) => service.blocking(move |engine| engine.publish_if_idle(&status)).await,
            Ok(Some(Prompt::Reschedule)) => {}
            Ok(Some(Prompt::Check)) | Err(_) => {
                supervisor.check().await;
                last_check = Instant::now();
            }
        }
    }
}

impl Supervisor {
    async fn start(&mut self, first_job: FirstJob) {
        let job = match first_job {
            FirstJob::OncePerBoot => self.run_job(Engine::start).await,
            FirstJob::EveryStart => self.run_job(Engine::recover).await | self.run_job(Engine::boot).await,
        };
        let rebooting = self.service.blocking(Engine::reboot_is_coming).await;
        // A daemon that is stopping may have left the boot job to the next, so it does not open the gate.
        self.service.view.send_modify(|view| (view.booted, view.rebooting) = (!view.stopping, rebooting));
        if !job && self.service.status_within(FOR_EVER).await.state.is_healthy() {
            let release = |engine: &Engine| engine.release_clients(&engine.usable_settings());
            self.service.changing(release).await.iter().for_each(|fault| tracing::warn!("{fault}"));
        }
    }

    /// Waits for the lock if another job has it. Returns whether a job ran.
    async fn run_job(&mut self, job: fn(&Engine) -> Result<Option<JobReport>, Fault>) -> bool {
        loop {
            match self.service.changing(job).await {
                Ok(None) => return false,
                Ok(Some(_)) => {
                    // A job that could not read the driver leaves its work to the driver's return.
                    self.driver =
                        self.service.view.borrow().settled.as_ref().map(|status| status.driver_version.clone());
                    self.job_is_owed = self.driver == Some(None);
                    return true;
                }
                Err(fault) if fault.kind == FaultKind::Busy => tokio::time::sleep(FIRST_POLL).await,
                Err(fault) => {
                    tracing::error!("{fault}");
                    return false;
                }
            }
        }
    }

    async fn interval(&mut self) -> Duration {
        let (state, rebooting, own_job) = {
            let view = self.service.view.borrow();
            (view.state, view.rebooting, view.job.is_some())
        };
        let drift = self.service.blocking(Engine::usable_settings).await.drift.interval;
        let drift = if drift.is_zero() { FOR_EVER } else { drift.min(FOR_EVER) };
        if rebooting || (!own_job && matches!(state, Some(HostState::NoDriver | HostState::Applying))) {
            return self.poll.min(drift);
        }
        self.poll = FIRST_POLL;
        drift
    }

    async fn check(&mut self) {
        self.poll = (self.poll * 2).min(LONGEST_POLL);
        if self.service.view.borrow().job.is_some() {
            return;
        }
        // A `migctl --direct` may have died, or a reboot may never have come.
        let _ = self.service.changing(Engine::recover).await;
        let status = self.service.status_within(FOR_EVER).await;
        if self.is_new_driver(&status.driver_version) {
            return self.driver_returned().await;
        }
        let repairs = self.service.blocking(Engine::usable_settings).await.drift.action == DriftAction::Repair;
        let is_drifted = status.state == HostState::Drifted;
        self.service.blocking(move |engine| engine.publish_if_idle(&status)).await;
        if repairs
            && is_drifted
            && let Err(fault) = self.service.changing(Engine::repair).await
        {
            tracing::warn!("cannot repair the drift now: {fault}");
        }
    }

    /// No instance outlives a reload, so where one is left the driver only failed to answer.
    fn is_new_driver(&self, version: &Option<String>) -> bool {
        let may_have_reloaded = self.job_is_owed || !self.service.view.borrow().has_instances();
        version.is_some() && may_have_reloaded && self.driver.as_ref().is_some_and(|known| known != version)
    }

    async fn saw_driver(&mut self, version: Option<String>) {
        if self.is_new_driver(&version) {
            self.driver_returned().await;
        } else {
            self.driver = Some(version);
        }
    }

    /// A reload loses every instance, just as a boot does.
    async fn driver_returned(&mut self) {
        tracing::info!("the driver has been loaded");
        (self.driver, self.job_is_owed) = (None, false);
        if !self.run_job(Engine::boot).await {
            self.service.status_within(FOR_EVER).await;
        }
    }
}
