//! The host's state: the hardware as it is, against the saved choice.

use super::Engine;
use super::converge::label;
use super::live::busy;
use crate::model::{Fault, FaultKind, Gpu, GpuStatus, HostState, JobReport, JobResult, Observation, Status, Want};
use crate::plan;
use crate::store::{Choice, History, Ledger, StoreError};

/// A read of the GPUs, or why there is none.
pub type Reading = Result<Observation, Fault>;

impl Engine {
    /// While a job runs this opens no session, which would block an Ampere mode change.
    pub fn read(&self) -> Reading {
        let jobs_latest = || self.live.shared().reading.clone().unwrap_or_else(|| Err(busy()));
        // A stream of readers must not keep a job from the lock that it waits for.
        if self.live.shared().claimed {
            return jobs_latest();
        }
        // A user who may not take the lock may not change a GPU either, and is let through.
        let lock = self.store.try_lock(false);
        if matches!(lock, Ok(None)) {
            return jobs_latest();
        }
        let mut observation = (self.driver)(&self.usable_settings()).open()?.observe()?;
        self.name_users(&mut observation);
        Ok(observation)
    }

    pub fn status(&self, reading: &Reading) -> Status {
        let mut status = self.status_given(reading, self.store.load());
        status.job = self.live.shared().progress.clone();
        let is_at_work = status.job.as_ref().is_some_and(|job| job.host_state() == HostState::Applying);
        if is_at_work || reading.as_ref().is_err_and(|fault| fault.kind == FaultKind::Busy) {
            status.state = HostState::Applying;
            status.problems.clear();
        } else if let Some(job) = self.interrupted_job() {
            status.state = if status.state.is_healthy() { HostState::Degraded } else { status.state };
            status.problems.push(format!("job {job} was interrupted; the daemon, or the next apply, ends it"));
        }
        status
    }

    /// A job whose process is gone. Its clients may be down.
    pub fn interrupted_job(&self) -> Option<u64> {
        let _no_job = self.store.try_lock(false).ok()??;
        let intent = self.store.load::<Ledger>().ok()?.running?;
        (intent.settled != Some(JobResult::Rebooting)).then_some(intent.job)
    }

    pub fn history(&self) -> Result<Vec<JobReport>, Fault> {
        Ok(self.store.load::<History>()?.jobs)
    }

    /// The status as if no job ran.
    pub(super) fn status_given(&self, reading: &Reading, ledger: Result<Ledger, StoreError>) -> Status {
        // In order of precedence: the first one names the state.
        let mut problems: Vec<(HostState, String)> = Vec::new();
        let mut warnings = Vec::new();
        let settings = self.sources.settings();
        let choice = self.store.choice();
        let is_chosen =
            !matches!(choice, Ok(None)) || settings.as_ref().is_ok_and(|settings| settings.layout.is_some());
        let unreadable = [settings.err().map(|fault| fault.message), describe(&choice), describe(&ledger)];
        let (choice, ledger) = (choice.unwrap_or_default(), ledger.unwrap_or_default());

        match reading {
            Err(fault) if is_chosen || ledger.parked.is_some() => {
                problems.push((HostState::NoDriver, fault.to_string()))
            }
            Err(fault) => warnings.push(fault.to_string()),
            Ok(_) => {}
        }
        problems.extend(ledger.alarm.map(|alarm| (alarm.state, alarm.message)));
        problems.extend(unreadable.into_iter().flatten().map(|message| (HostState::Degraded, message)));
        if let Some(intent) = ledger.running.filter(|intent| intent.settled == Some(JobResult::Rebooting)) {
            problems.push((HostState::RebootRequired, format!("the host is rebooting to finish {:?}", intent.layout)));
        } else if let Some(intent) = ledger.parked {
            let message = format!("{:?} needs a reboot to finish; `migctl cancel` withdraws it", intent.layout);
            problems.push((HostState::RebootRequired, message));
        }

        let observation = reading.clone().unwrap_or_default();
        let saved = choice.clone().unwrap_or_default();
        let gpus: Vec<GpuStatus> = observation.gpus.iter().map(|gpu| gpu_status(gpu, &saved)).collect();
        for status in &gpus {
            let place = label(&observation, status.gpu.address);
            problems.extend(
                status.differences.iter().map(|difference| (HostState::Drifted, format!("{place}: {difference}"))),
            );
        }
        if reading.is_ok() {
            problems.extend(saved.missing(&observation).into_iter().map(|gpu| (HostState::Drifted, gpu)));
            warnings.extend(saved.shortfall(&observation));
        }
        warnings.extend(self.file_warnings(&saved, &observation));

        let healthy = if choice.is_some() { HostState::Ready } else { HostState::Unmanaged };
        let state = problems.first().map_or(healthy, |(state, _)| *state);
        let mut messages: Vec<String> = Vec::new();
        for (_, message) in problems {
            if !messages.iter().any(|earlier| earlier.contains(&message)) {
                messages.push(message);
            }
        }
        Status {
            state,
            layout: choice.map(|choice| choice.layout),
            problems: messages,
            warnings,
            driver_version: reading.is_ok().then_some(observation.driver_version),
            gpus,
            lost_gpus: observation.lost,
            job: None,
            last_job: self.history().unwrap_or_default().pop(),
        }
    }

    /// Broken files, and saved layouts that have been edited since: an edit alone changes no GPU.
    fn file_warnings(&self, saved: &Choice, observation: &Observation) -> Vec<String> {
        let files = self.sources.layouts();
        let mut warnings = files.warnings;
        for layout in files.layouts.iter().map(|known| &known.layout) {
            let edit = observation.gpus.iter().find_map(|gpu| {
                let (_, want) =
                    saved.decides(gpu).filter(|(name, want)| *name == layout.name && **want != Want::Keep)?;
                let now = &layout.entries.iter().rfind(|entry| entry.selector.matches(gpu))?.want;
                let differences = if now == want { Vec::new() } else { plan::differences(gpu, now) };
                (!differences.is_empty()).then(|| format!("GPU {}: {}", gpu.index, differences.join("; ")))
            });
            warnings.extend(edit.map(|edit| {
                format!("{:?} has been edited since it was applied ({edit}); apply it again", layout.name)
            }));
        }
        warnings
    }
}

fn describe<T>(stored: &Result<T, StoreError>) -> Option<String> {
    stored.as_ref().err().map(StoreError::to_string)
}

fn gpu_status(gpu: &Gpu, saved: &Choice) -> GpuStatus {
    let decided = saved.decides(gpu);
    GpuStatus {
        gpu: gpu.clone(),
        layout: decided.map(|(layout, _)| layout.to_owned()),
        differences: decided.map(|(_, want)| plan::differences(gpu, want)).unwrap_or_default(),
        devices: gpu.mig.as_ref().map(|mig| mig.devices()).unwrap_or_default(),
        room: gpu.mig.as_ref().map(plan::room).unwrap_or_default(),
    }
}
