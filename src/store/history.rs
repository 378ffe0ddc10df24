//! `history.json`: the last jobs, and how many ended in each way.
//!
//! Its types are its own, so that a report can gain or lose a field without changing a stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::format::Format;
use super::selftest::StoredSelfTest;
use crate::model::{
    Counts, Fault, FaultDetails, FaultKind, FlatHolder, HolderKind, Holding, JobKind, JobReport, JobResult, PciAddress,
    Phase, Process, Remedy,
};

const KEPT_JOBS: usize = 100;

/// The content of `history.json`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// Every job on the layout ever, so that counters do not fall as old jobs drop out.
    totals: BTreeMap<JobResult, u64>,
    /// Oldest first.
    jobs: Vec<Entry>,
    /// The id of a job that had begun and not ended when this was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reserved_id: Option<u64>,
}

/// Version 2 added kinds of job, and the fields that have a default.
impl Format for History {
    const FILE: &str = "history.json";
    const VERSION: u32 = 2;
}

impl History {
    pub fn totals(&self) -> &BTreeMap<JobResult, u64> {
        &self.totals
    }

    /// The jobs, oldest first and without their plans.
    pub fn reports(&self) -> impl DoubleEndedIterator<Item = JobReport> {
        self.jobs.iter().cloned().map(JobReport::from)
    }

    pub(super) fn highest_id(&self) -> u64 {
        self.jobs.iter().map(|job| job.id).chain(self.reserved_id).max().unwrap_or(0)
    }

    pub(super) fn has(&self, id: u64) -> bool {
        self.jobs.iter().any(|job| job.id == id)
    }

    pub(super) fn reserve(&mut self, id: u64) {
        self.reserved_id = Some(id).max(self.reserved_id);
    }

    /// Adds a job. A recovered one replaces its earlier entry.
    pub(super) fn add(&mut self, report: &JobReport) {
        self.reserved_id.take_if(|id| *id <= report.id);
        let before = self.jobs.len();
        self.jobs.retain(|job| job.id != report.id);
        if self.jobs.len() == before && report.kind.is_layout_job() {
            *self.totals.entry(report.result).or_default() += 1;
        }
        if report.selftest.is_some() {
            self.jobs.iter_mut().for_each(|job| job.selftest = None);
        }
        self.jobs.push(report.clone().into());
        // The last self-test stays however old it is, for `migctl report`.
        let mut surplus = self.jobs.len().saturating_sub(KEPT_JOBS);
        self.jobs.retain(|job| {
            let goes = surplus > 0 && job.selftest.is_none();
            surplus -= usize::from(goes);
            !goes
        });
    }

    /// Notes that a job which waited for a reboot was withdrawn.
    pub(super) fn withdraw(&mut self, id: u64, by: &str) {
        for job in self.jobs.iter_mut().filter(|job| job.id == id) {
            job.result = JobResult::RolledBack;
            job.error = Some(Fault::new(FaultKind::Cancelled, "the job was withdrawn before its reboot").into());
            job.reboot_helps = false;
            job.cancelled_by = Some(by.to_owned());
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Entry {
    id: u64,
    kind: JobKind,
    layout: String,
    requested_by: String,
    started_usec: u64,
    result: JobResult,
    changed: bool,
    error: Option<StoredFault>,
    rollback_error: Option<StoredFault>,
    unit_errors: Vec<String>,
    blockers: Vec<StoredBlocker>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    forced: Vec<String>,
    warnings: Vec<String>,
    stopped: Vec<String>,
    driver_changes: u32,
    devices: Counts,
    seconds: f64,
    phase_seconds: BTreeMap<Phase, f64>,
    outage_seconds: f64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    reboot_helps: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    changed_usec: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cancelled_by: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    selftest: Option<StoredSelfTest>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct StoredFault {
    kind: FaultKind,
    message: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    gpus: Vec<PciAddress>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    remedy: Option<Remedy>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct StoredBlocker {
    gpu: u32,
    address: PciAddress,
    instance: Option<String>,
    pid: u32,
    command: Option<String>,
    unit: Option<String>,
    container: Option<String>,
    pod: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    holder: Option<String>,
    /// Left out for a process and for a named holder, which `holder` tells apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kind: Option<HolderKind>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

/// Converts both ways between a report and an entry, which name these fields alike.
macro_rules! convert {
    ($($field:ident),+) => {
        impl From<JobReport> for Entry {
            fn from(job: JobReport) -> Self {
                Self {
                    $($field: job.$field,)+
                    error: job.error.map(Into::into),
                    rollback_error: job.rollback_error.map(Into::into),
                    blockers: job.blockers.into_iter().map(Into::into).collect(),
                    selftest: job.selftest.map(Into::into),
                }
            }
        }

        impl From<Entry> for JobReport {
            fn from(job: Entry) -> Self {
                Self {
                    $($field: job.$field,)+
                    error: job.error.map(Into::into),
                    rollback_error: job.rollback_error.map(Into::into),
                    blockers: job.blockers.into_iter().map(Into::into).collect(),
                    selftest: job.selftest.map(Into::into),
                    ..Self::new(job.id, job.kind, "")
                }
            }
        }
    };
}

convert! {
    id, kind, layout, requested_by, started_usec, result, changed, unit_errors, warnings, stopped, driver_changes,
    devices, seconds, phase_seconds, outage_seconds, reboot_helps, changed_usec, cancelled_by, forced
}

impl From<Fault> for StoredFault {
    fn from(Fault { kind, message, details }: Fault) -> Self {
        Self { kind, message, gpus: details.gpus, remedy: details.remedy }
    }
}

impl From<StoredFault> for Fault {
    fn from(StoredFault { kind, message, gpus, remedy }: StoredFault) -> Self {
        Self { kind, message, details: Box::new(FaultDetails { gpus, remedy, ..FaultDetails::default() }) }
    }
}

impl From<Holding> for StoredBlocker {
    fn from(Holding { gpu, address, instance, holder, reason }: Holding) -> Self {
        let FlatHolder { kind, process, holder, .. } = holder.into();
        let kind = kind.filter(|kind| !matches!(kind, HolderKind::Process | HolderKind::Named));
        let Process { pid, command, unit, container, pod, .. } = process;
        Self { gpu, address, instance, pid, command, unit, container, pod, holder, kind, reason }
    }
}

impl From<StoredBlocker> for Holding {
    fn from(stored: StoredBlocker) -> Self {
        let StoredBlocker { gpu, address, instance, pid, command, unit, container, pod, holder, kind, reason } = stored;
        let process = Process { command, unit, container, pod, ..Process::new(pid) };
        Self { gpu, address, instance, holder: FlatHolder { kind, process, holder, lease: None }.into(), reason }
    }
}
