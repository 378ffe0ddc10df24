//! What the daemon knows without asking the driver.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::engine::Event;
use crate::model::{HostState, JobReport, JobResult, PciAddress, PlacedInstance, Progress, Status};

/// Reports whose plan is still at hand. The history keeps the rest without it.
const RECENT_REPORTS: usize = 4;

#[derive(Default)]
pub struct View {
    /// `None` until the first read.
    pub state: Option<HostState>,
    pub layout: String,
    pub job: Option<Progress>,
    /// Whether this boot's layout has been dealt with, well or badly.
    pub booted: bool,
    pub rebooting: bool,
    pub stopping: bool,
    /// The outcome of the running or latest job, once its GPUs are final.
    pub settled: Option<Arc<Status>>,
    pub recent: VecDeque<Arc<JobReport>>,
    /// Rises whenever a client that mirrors the state should look again.
    pub generation: u64,
    hardware: Vec<(PciAddress, bool, Vec<PlacedInstance>, Option<String>)>,
}

impl View {
    pub fn take(&mut self, event: Event) {
        match event {
            Event::Progress(progress) => {
                if self.job.as_ref().is_none_or(|job| job.id != progress.id) {
                    self.settled = None;
                }
                self.generation += u64::from(self.state.replace(progress.host_state()) != self.state);
                self.job = Some(progress);
            }
            Event::Settled(status) => self.settled = Some(status.into()),
            Event::Finished(report, status) => {
                // The next job may have begun already.
                if self.job.as_ref().is_none_or(|job| job.id == report.id) {
                    self.job = None;
                    self.show(&status);
                    self.settled = Some(status.into());
                }
                self.generation += 1;
                self.rebooting = report.result == JobResult::Rebooting;
                self.recent.push_front(report.into());
                self.recent.truncate(RECENT_REPORTS);
            }
        }
    }

    /// Returns whether anything is new.
    pub fn show(&mut self, status: &Status) -> bool {
        let hardware: Vec<_> = (status.gpus.iter())
            .filter_map(|gpu| {
                gpu.gpu.mig.as_ref().map(|mig| (gpu.gpu.address, mig.enabled, mig.placed(), gpu.layout.clone()))
            })
            .collect();
        let layout = status.layout.clone().unwrap_or_default();
        let is_new = self.state != Some(status.state) || self.layout != layout || self.hardware != hardware;
        (self.state, self.layout, self.hardware) = (Some(status.state), layout, hardware);
        self.generation += u64::from(is_new);
        is_new
    }

    pub fn has_instances(&self) -> bool {
        self.hardware.iter().any(|(_, _, instances, _)| !instances.is_empty())
    }

    /// The gate waits for the layout, and never for a unit.
    pub fn is_settled(&self) -> bool {
        self.booted && !self.rebooting && (self.job.is_none() || self.settled.is_some())
    }
}
