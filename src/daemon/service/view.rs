//! What the daemon knows without asking the driver.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use crate::engine::Event;
use crate::model::{HostState, JobKind, JobReport, JobResult, PciAddress, Phase, PlacedInstance, Progress, Status};

/// How many reports are kept with their plan. The history keeps the rest without it.
const RECENT_REPORTS: usize = 4;

/// The daemon's state in memory, which its tasks watch.
#[derive(Default)]
pub struct View {
    /// `None` until the first read. It is `applying` for as long as a job runs.
    pub state: Option<HostState>,
    pub layout: String,
    pub job: Option<Progress>,
    /// Whether the running job has only units left to start.
    pub gpus_final: bool,
    /// When the running job was done with the GPUs.
    gpus_final_at: Option<Instant>,
    /// When the last boot job that reached the driver was done with the GPUs.
    boot_job_done_at: Option<Instant>,
    /// Whether this boot's layout has been dealt with, whatever the result.
    pub booted: bool,
    /// Whether this process is the daemon, and not a `migctl --direct`. Only the daemon retries failed writes by
    /// itself.
    pub is_supervised: bool,
    pub rebooting: bool,
    pub stopping: bool,
    /// The status from the last read outside a job, or from the end of the last job.
    pub latest: Option<Arc<Status>>,
    pub recent: VecDeque<Arc<JobReport>>,
    /// A counter that rises whenever clients should read the status again.
    pub generation: u64,
}

impl View {
    pub fn take(&mut self, event: Event) {
        match event {
            Event::Progress(progress) => {
                if progress.phase == Phase::RollBack || self.job.as_ref().is_none_or(|job| job.id != progress.id) {
                    self.gpus_final = false;
                }
                let state = Some(progress.host_state());
                if self.state != state {
                    self.state = state;
                    self.generation += 1;
                }
                self.job = Some(progress);
            }
            Event::LeasesChanged => self.generation += 1,
            Event::GpusFinal => (self.gpus_final, self.gpus_final_at) = (true, Some(Instant::now())),
            Event::Finished(report, status) => {
                let done_at = self.gpus_final_at.take();
                if report.kind == JobKind::Boot && status.driver_version.is_some() {
                    self.boot_job_done_at = done_at;
                }
                // The next job may have begun already.
                if self.job.as_ref().is_none_or(|job| job.id == report.id) {
                    self.job = None;
                    self.gpus_final = false;
                    self.show(status.into());
                }
                self.generation += 1;
                self.rebooting = report.result == JobResult::Rebooting;
                self.recent.push_front(report.into());
                self.recent.truncate(RECENT_REPORTS);
            }
        }
    }

    /// Stores a status, and says whether it differs from the last one in a way that clients see.
    pub fn show(&mut self, status: Arc<Status>) -> bool {
        let layout = status.layout.clone().unwrap_or_default();
        let is_same = |old: &Arc<Status>| hardware(old) == hardware(&status) && old.missing_gpus == status.missing_gpus;
        let is_new =
            self.state != Some(status.state) || self.layout != layout || !self.latest.as_ref().is_some_and(is_same);
        self.state = Some(status.state);
        self.layout = layout;
        self.latest = Some(status);
        self.generation += u64::from(is_new);
        is_new
    }

    /// Whether a boot job has laid the GPUs out since the module was loaded at `loaded`, as one that waited for it has.
    pub fn has_had_boot_job_since(&self, loaded: Instant) -> bool {
        self.boot_job_done_at.is_some_and(|done| done > loaded)
    }

    pub fn has_instances(&self) -> bool {
        self.latest.iter().flat_map(|status| hardware(status)).any(|(_, _, instances, _)| !instances.is_empty())
    }

    /// Whether the boot gate may open. The gate waits for the layout, and not for any unit to start.
    pub fn is_layout_final(&self) -> bool {
        self.booted && !self.rebooting && (self.job.is_none() || self.gpus_final)
    }

    /// Whether a job is doing more than waiting.
    pub fn is_job_at_work(&self) -> bool {
        self.job.as_ref().is_some_and(|job| !matches!(job.phase, Phase::WaitDriver | Phase::Before | Phase::WaitIdle))
    }
}

/// Each GPU with its mode, its instances and the layout that manages it.
fn hardware(status: &Status) -> Vec<(PciAddress, bool, Vec<PlacedInstance>, Option<&str>)> {
    let with_mig = status.gpus.iter().filter_map(|each| Some((each, each.gpu.mig.as_ref()?)));
    with_mig.map(|(each, mig)| (each.gpu.address, mig.enabled, mig.placed(), each.layout.as_deref())).collect()
}
