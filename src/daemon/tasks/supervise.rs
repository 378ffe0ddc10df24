//! The work that the daemon starts by itself: recovery, the boot job, drift checks, and restoring the layout after a
//! driver reload.

use std::time::Duration;

use tokio::time::Instant;

use crate::backoff::Backoff;
use crate::daemon::service::handle::{FOR_EVER, Service};
use crate::daemon::service::wakeup::Wakeup;
use crate::engine::Engine;
use crate::lease::queue::Event;
use crate::model::{DriftAction, Fault, FaultKind, HostState, JobReport, PublishSettings, Remedy};

/// The first pause between checks while the daemon waits for something that sends no event: a driver that arrives in a
/// container, the end of another process's job, or free space on a disk.
const FIRST_POLL: Duration = Duration::from_millis(250);
const LONGEST_POLL: Duration = Duration::from_secs(10);
/// If a read takes this long, the drift interval becomes at least `SLOW_READ_FACTOR` times the read's duration.
const SLOW_READ: Duration = Duration::from_secs(1);
const SLOW_READ_FACTOR: u32 = 100;
const PERSISTENCE_UNIT: &str = "nvidia-persistenced.service";
const PERSISTENCE_TIMEOUT: Duration = Duration::from_secs(15);

/// When the daemon runs the boot job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FirstJob {
    /// Once for each boot.
    OncePerBoot,
    /// At each start, where a restart is how the layout is changed.
    EveryStart,
    /// Only to finish a job that was interrupted or that waited for this boot. The node agent restores the layout
    /// otherwise.
    UnfinishedOnly,
}

/// What the last read found out about the driver.
#[derive(PartialEq, Eq)]
enum DriverState {
    Unread,
    Absent,
    Version(String),
}

struct Supervisor {
    service: Service,
    first_job: FirstJob,
    driver: DriverState,
    /// How many checks in a row have found that news is still expected.
    polls: u32,
}

pub async fn run(service: Service, first_job: FirstJob) {
    let mut supervisor = Supervisor { service: service.clone(), first_job, driver: DriverState::Unread, polls: 0 };
    supervisor.start().await;
    let mut last_check = Instant::now();
    loop {
        let check_at = last_check + supervisor.interval().await;
        let is_unsaved = service.blocking(Engine::has_unsaved_state).await;
        let wake_at = if is_unsaved { check_at.min(Instant::now() + LONGEST_POLL) } else { check_at };
        match tokio::time::timeout_at(wake_at, service.wakeups.next()).await {
            Ok(Wakeup::DriverLoaded(time)) => supervisor.driver_loaded(time).await,
            Ok(Wakeup::DriverRemoved) => supervisor.driver_removed().await,
            Ok(Wakeup::DriverSeen(version)) => supervisor.saw_driver(version).await,
            Ok(Wakeup::Publish(status)) => service.blocking(move |engine| engine.publish_if_idle(&status)).await,
            Ok(Wakeup::Outdated) => supervisor.publish().await,
            Ok(Wakeup::JobEnded) => service.engine.lease_keeper().post(Event::Exited),
            Err(_) if wake_at < check_at => supervisor.save_unsaved_state().await,
            Ok(Wakeup::Check) | Err(_) => {
                supervisor.check().await;
                last_check = Instant::now();
            }
        }
    }
}

impl Supervisor {
    async fn start(&mut self) {
        self.service.view.send_modify(|view| view.is_supervised = true);
        let ran_job = match self.first_job {
            FirstJob::OncePerBoot => self.run_job(Engine::start).await,
            _ => {
                self.allow_layout_setting().await;
                let recovered = self.run_job(Engine::recover).await;
                // A recovery reads the GPUs, after which a boot job would leave the setting aside.
                self.allow_layout_setting().await;
                recovered | self.boot().await
            }
        };
        let rebooting = self.service.blocking(Engine::reboot_is_coming).await;
        self.service.view.send_modify(|view| {
            // A daemon that is stopping may have left the boot job to the next, so it does not open the gate.
            view.booted = !view.stopping;
            view.rebooting = rebooting;
        });
        if !ran_job && self.look().await.is_healthy() {
            self.service
                .changing(Engine::release_held_clients)
                .await
                .iter()
                .for_each(|fault| tracing::warn!("{fault}"));
        }
    }

    /// Lets the next job apply an edited `layout` setting, where every start counts as a boot.
    async fn allow_layout_setting(&self) {
        if self.first_job == FirstJob::EveryStart {
            self.service.blocking(Engine::allow_layout_setting).await;
        }
    }

    /// Runs the boot job, unless `--no-restore` leaves the layout to a client. Says whether a job ran.
    async fn boot(&mut self) -> bool {
        let is_due = self.first_job != FirstJob::UnfinishedOnly || self.service.blocking(Engine::has_parked_job).await;
        is_due && self.run_job(Engine::boot).await
    }

    /// Runs a job, and says whether there was one. If another has the lock, this waits for that one to end.
    async fn run_job(&mut self, job: fn(&Engine) -> Result<Option<JobReport>, Fault>) -> bool {
        loop {
            match self.service.changing(job).await {
                Ok(None) => return false,
                Ok(Some(_)) => {
                    let latest = self.service.view.borrow().latest.clone();
                    self.driver = latest.map_or(DriverState::Unread, |status| status.driver_version.clone().into());
                    self.service.wakeups.forget_driver_seen();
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

    /// Brings the view up to date. On a host where migd manages nothing this opens no driver session, which could take
    /// a minute without persistence mode.
    async fn look(&self) -> HostState {
        if !self.service.blocking(Engine::has_nothing_to_watch).await {
            return self.service.read().await.status.state;
        }
        let unread = |engine: &Engine| {
            let status = engine.status_unread();
            engine.publish_if_idle(&status);
            status
        };
        let status = self.service.blocking(unread).await;
        let state = status.state;
        self.service
            .view
            .send_if_modified(|view| view.job.is_none() && view.state != Some(state) && view.show(status.into()));
        state
    }

    /// The time from one check to the next.
    async fn interval(&mut self) -> Duration {
        let (settings, awaits_driver) =
            self.service.blocking(|engine| (engine.usable_settings(), engine.awaits_driver())).await;
        let took = self.service.snapshots.slots().latest.as_ref().map_or(Duration::ZERO, |latest| latest.took);
        let drift = match settings.drift.interval {
            Duration::ZERO => FOR_EVER,
            interval if took >= SLOW_READ => interval.max(took * SLOW_READ_FACTOR).min(FOR_EVER),
            interval => interval.min(FOR_EVER),
        };
        let view = self.service.view.borrow();
        // Do not poll a mismatched driver. Each try writes to the kernel log, and the kernel announces the reload that
        // fixes it.
        let is_mismatched = view.latest.as_ref().is_some_and(|status| status.remedy == Some(Remedy::ReloadDriver));
        let expects_driver = view.state == Some(HostState::NoDriver) || (awaits_driver && self.restores());
        let expects_news = view.state == Some(HostState::Applying) || (expects_driver && !is_mismatched);
        if view.rebooting || (view.job.is_none() && expects_news) {
            return Backoff::between(FIRST_POLL, LONGEST_POLL).after(self.polls).min(drift);
        }
        self.polls = 0;
        drift
    }

    fn restores(&self) -> bool {
        self.first_job != FirstJob::UnfinishedOnly
    }

    async fn publish(&self) {
        if self.service.blocking(Engine::usable_settings).await.publish != PublishSettings::default() {
            let status = self.service.read().await.status.clone();
            self.service.blocking(move |engine| engine.publish_if_idle(&status)).await;
        }
    }

    async fn save_unsaved_state(&self) {
        let was_degraded = self.service.view.borrow().state == Some(HostState::Degraded);
        if self.service.changing(Engine::save_unsaved_state).await.is_ok() && was_degraded {
            let is_saved = !self.service.blocking(Engine::has_unsaved_state).await;
            if is_saved {
                self.look().await;
            }
        }
    }

    async fn check(&mut self) {
        self.polls = self.polls.saturating_add(1);
        if self.service.view.borrow().job.is_some() {
            return;
        }
        // A `migctl --direct` may have died, or a reboot may never have come.
        let _ = self.service.changing(Engine::recover).await;
        let awaits_driver = self.restores() && self.service.blocking(Engine::awaits_driver).await;
        if !awaits_driver && self.service.blocking(Engine::has_nothing_to_watch).await {
            self.look().await;
            return;
        }
        let snapshot = self.service.read().await;
        let mut status = snapshot.status.clone();
        if (awaits_driver && status.driver_version.is_some()) || self.is_new_driver(&status.driver_version) {
            return self.driver_returned().await;
        }
        let with_holders = move |engine: &Engine| {
            let has_scheduler = snapshot.reading.as_ref().is_ok_and(|it| engine.refresh_holders(it));
            has_scheduler.then(|| engine.status(&snapshot.reading))
        };
        if status.state != HostState::Applying
            && let Some(fresh) = self.service.blocking(with_holders).await
        {
            status = fresh.into();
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

    /// Whether the driver has been loaded anew since the last read. A reload destroys every instance, so if an instance
    /// is left, the driver had only failed to answer.
    fn is_new_driver(&self, version: &Option<String>) -> bool {
        let has_changed = self.driver != DriverState::Unread && self.driver != version.clone().into();
        version.is_some() && has_changed && !self.service.view.borrow().has_instances()
    }

    async fn saw_driver(&mut self, version: Option<String>) {
        let was_awaited = version.is_some() && self.restores() && self.service.blocking(Engine::awaits_driver).await;
        if was_awaited || self.is_new_driver(&version) {
            self.driver_returned().await;
        } else {
            self.driver = version.into();
        }
    }

    /// Reads the GPUs if some have names, because a read takes away the files of those that have lost their devices.
    async fn driver_removed(&self) {
        if self.service.blocking(Engine::has_names).await {
            self.service.read().await;
        }
    }

    /// Runs the boot job for a module that was loaded at `time`, unless one has run since. A second job could stop a
    /// client that the first has just let start.
    ///
    /// nvidia-persistenced gets the GPUs first. Without it each session starts them anew, and in
    /// confidential-computing mode the end of the first session disables them.
    async fn driver_loaded(&mut self, time: std::time::Instant) {
        if self.service.view.borrow().has_had_boot_job_since(time) {
            return;
        }
        let deadline = Instant::now() + PERSISTENCE_TIMEOUT;
        while Instant::now() < deadline && self.service.blocking(|engine| engine.is_coming_up(PERSISTENCE_UNIT)).await {
            tokio::time::sleep(FIRST_POLL).await;
        }
        self.driver_returned().await;
    }

    /// Runs the boot job for a new driver. A reload loses every instance, just as a boot does.
    async fn driver_returned(&mut self) {
        tracing::info!("the driver has been loaded");
        self.driver = DriverState::Unread;
        if !self.boot().await {
            self.look().await;
        }
    }
}

impl From<Option<String>> for DriverState {
    fn from(version: Option<String>) -> Self {
        version.map_or(Self::Absent, Self::Version)
    }
}
