//! One job in memory: its lock, its record, its report and its progress. The other modules are steps that act on it.

use std::collections::BTreeSet;
use std::time::{Instant, SystemTime};

use super::gpus::Gpus;
use super::service_progress::ServiceProgress;
use crate::engine::context::Context;
use crate::engine::events::{self, Event};
use crate::engine::holders::Holders;
use crate::engine::ignored;
use crate::engine::kind::{Rules, rules};
use crate::engine::live::Activity;
use crate::engine::lock::JobLock;
use crate::engine::processes::for_report;
use crate::engine::reboot_terms::RebootTerms;
use crate::engine::request::host_plan::HostPlan;
use crate::engine::request::objections::{Purpose, add_objections};
use crate::engine::request::services::{Revival, Services};
use crate::engine::request::target::Targets;
use crate::engine::saved::SavedChoice;
use crate::gpu::DriverError;
use crate::host::Host;
use crate::model::{
    Fault, FaultKind, Gpu, JobKind, JobReport, Observation, PciAddress, Phase, Progress, Remedy, Settings, Step,
};
use crate::store::{Choice, JobRecord, JobState, Marker, Permissions, StateGuard, StoreError};

/// Who asked for a job that migd began by itself.
pub const OWN_NAME: &str = "migd";

/// A running job. It holds the lock for as long as it lives.
pub struct Job<'e> {
    pub context: &'e Context,
    pub settings: Settings,
    /// The saved choice. Only the holder of the lock changes the file, so this stays true.
    pub choice: SavedChoice,
    pub record: JobRecord,
    pub report: JobReport,
    pub gpus: Gpus<'e>,
    /// GPUs whose pending mode waits for a reboot, and so is not to be cancelled.
    pub left_pending: BTreeSet<PciAddress>,
    /// The names and patterns of the clients that must stay down until the GPUs are final.
    pub client_patterns: Vec<String>,
    /// When the first client was asked to stop.
    pub outage_began: Option<Instant>,
    /// Whether the `refresh` units have run since a GPU last changed.
    pub is_refreshed: bool,
    /// Whether the clients have been started ahead of the job's end, on GPUs that have not changed since.
    pub has_started_clients: bool,
    pub services: ServiceProgress,
    /// The changes that the plan holds, for the progress figure.
    pub planned_changes: usize,
    /// The progress figure of a job that has no such plan.
    pub fraction: Option<f64>,

    pub reboot_terms: RebootTerms,
    pub holders: Holders<'e>,
    began: Instant,
    phase: (Phase, Instant),
    /// When the changes that `timeouts.job` limits began.
    changes_began: Option<Instant>,
    // Last, so that the session is closed before the lock is free.
    pub lock: JobLock<'e>,
}

impl<'e> Job<'e> {
    /// Takes the lock. Nobody hears of the job until `announce_start`.
    pub fn new(context: &'e Context, settings: Settings, kind: JobKind, requested_by: &str) -> Result<Self, Fault> {
        let began = Instant::now();
        let lock = JobLock::take(context)?;
        let id = lock.guard.last_job().max(context.live.shared().ended_job).saturating_add(1);
        let report = JobReport { started_usec: now_usec(), ..JobReport::new(id, kind, requested_by) };
        let record = JobRecord {
            id,
            kind,
            state: rules(kind).first_state,
            layout: String::new(),
            requested_by: requested_by.to_owned(),
            started_usec: report.started_usec,
            boot_id: context.host.boot_id()?,
            old: Default::default(),
            target: Default::default(),
            choice: None,
            replaces: None,
            still_parked: None,
            permissions: Permissions::default(),
            stopped: Vec::new(),
            after: Vec::new(),
            services: Default::default(),
        };
        Ok(Self {
            context,
            gpus: Gpus::new(context, &settings),
            reboot_terms: RebootTerms::of_settings(&settings),
            holders: Holders::unnamed(context, &settings),
            settings,
            choice: SavedChoice::load(&context.store),
            record,
            report,
            left_pending: BTreeSet::new(),
            client_patterns: Vec::new(),
            outage_began: None,
            is_refreshed: false,
            has_started_clients: false,
            services: ServiceProgress::new(if rules(kind).is_fresh_start { Revival::Down } else { Revival::None }),
            planned_changes: 0,
            fraction: None,

            began,
            phase: (Phase::Plan, began),
            changes_began: None,
            lock,
        })
    }

    pub fn rules(&self) -> Rules {
        rules(self.record.kind)
    }

    pub fn host(&self) -> &'e dyn Host {
        &*self.context.host
    }

    pub fn guard(&mut self) -> &mut StateGuard<'e> {
        &mut self.lock.guard
    }

    pub fn observation(&self) -> &Observation {
        &self.gpus.observation
    }

    /// Reads every GPU.
    pub fn observe(&mut self) -> Result<(), Fault> {
        self.gpus.observe(self.choice.or_empty())
    }

    /// Reads every GPU, with a second try. Once GPUs have changed, one failed read is no reason to give up.
    pub fn observe_again(&mut self) -> Result<(), Fault> {
        self.observe().or_else(|_| self.observe())
    }

    /// The saved choice, or an empty one if there is none or it cannot be read.
    pub fn saved(&self) -> &Choice {
        self.choice.or_empty()
    }

    /// The choice that will be saved if the job goes on in the direction that it has.
    pub fn lasting_choice(&self) -> &Choice {
        let is_turning_back = matches!(self.record.state, JobState::RollingBack | JobState::Parked);
        self.record.choice.as_ref().filter(|_| !is_turning_back).unwrap_or(self.saved())
    }

    /// The names and the bound units as they stand now.
    pub fn load_services(&self) -> Result<Services<'_>, Fault> {
        Services::load(self.context, self.lasting_choice(), self.services.revival)
    }

    /// Whether the whole host is in maintenance, so that the job runs no `before`, `refresh` or `after` unit.
    pub fn is_host_in_maintenance(&self) -> bool {
        self.context.store.is_marked(Marker::Maintenance)
    }

    /// Whether the latest read shows the saved choice on every managed GPU.
    pub fn holds_saved_choice(&self) -> bool {
        self.choice.get().is_ok() && self.saved().holds(self.observation())
    }

    /// Replaces the saved choice. `None` removes it.
    pub fn replace_choice(&mut self, choice: Option<Choice>) -> Result<(), Fault> {
        let written = self.lock.guard.save_choice(choice.as_ref());
        self.choice = match written {
            Ok(()) => SavedChoice::of(choice.filter(|choice| !choice.entries.is_empty())),
            // The rename may have gone through although its sync did not.
            Err(_) => SavedChoice::load(&self.context.store),
        };
        Ok(written?)
    }

    /// Refuses if an earlier job is still stored as running.
    pub fn require_no_other(&self) -> Result<(), Fault> {
        match self.lock.guard.state().running.as_ref().map(|job| (job.id, job.state)) {
            None => Ok(()),
            Some((id, JobState::Rebooting)) => {
                Err(Fault::new(FaultKind::Busy, format!("the host is rebooting for job {id}; try again afterwards")))
            }
            Some((id, _)) => Err(Fault::new(FaultKind::Busy, format!("job {id} has not ended")).advise(Remedy::Wait)),
        }
    }

    /// Stores the new job durably.
    pub fn begin(&mut self) -> Result<(), Fault> {
        self.lock.guard.begin(&self.record)?;
        self.gpus.admit_leases();
        Ok(())
    }

    /// Stores the job durably in its next state.
    pub fn advance(&mut self, next: JobState) -> Result<(), Fault> {
        Ok(self.lock.guard.advance(&mut self.record, next)?)
    }

    /// Moves on to a state whatever the disk says. What cannot be stored is a warning.
    pub fn proceed(&mut self, next: JobState) {
        let stored = self.lock.guard.proceed(&mut self.record, next);
        self.warn_unless(stored);
    }

    pub fn warn(&mut self, warning: impl ToString) {
        let warning = warning.to_string();
        if !self.report.warnings.contains(&warning) {
            self.report.warnings.push(warning);
        }
    }

    /// Turns a failed write into a warning.
    pub fn warn_unless(&mut self, stored: Result<(), StoreError>) {
        stored.unwrap_or_else(|error| self.warn(error));
    }

    /// Saves the record's choice with the placements just verified, and says whether the choice is new.
    pub fn save_choice(&mut self) -> Result<bool, Fault> {
        let Some(mut choice) = self.record.choice.clone() else { return Ok(false) };
        choice.pin_placements(&self.record.target, self.observation());
        let is_new = !self.saved().is_same(&choice);
        if *self.saved() == choice {
            self.warn_unless(self.context.store.sync_choice());
        } else if self.choice_to_save().is_some() {
            self.replace_choice(Some(choice))?;
        } else if let Err(fault) = self.replace_choice(Some(choice)) {
            self.warn(format!("the next boot may give the instances other placements: {fault}"));
        }
        Ok(is_new)
    }

    /// The record's choice, if it has to be saved. One that differs only in its placements need not be.
    pub fn choice_to_save(&self) -> Option<&Choice> {
        let saved = self.saved();
        self.record.choice.as_ref().filter(|choice| {
            !saved.is_same(choice)
                || saved.configured != choice.configured
                || !saved.retired.is_superset(&choice.retired)
        })
    }

    /// Notes that the target has verified: it may have a reboot again, and no earlier job waits for one on its GPUs.
    pub fn mark_verified(&mut self) {
        self.lock.guard.refund_reboot(&self.record.target);
        let stored = self.lock.guard.set_parked(self.record.still_parked.as_deref().cloned());
        self.warn_unless(stored);
    }

    /// Plans `targets` from the latest read, as far as this job may go.
    pub fn plan(&self, targets: &Targets) -> Result<HostPlan, Fault> {
        let mut observation = self.observation().clone();
        observation.gpus.iter_mut().for_each(|gpu| self.overlook_pending(gpu));
        let (clients, permissions) = (&self.settings.clients, &self.record.permissions);
        let host_plan =
            HostPlan::of_host(self.host(), targets, &observation, clients, permissions, &self.load_services()?)?;
        Ok(self.with_objections(host_plan, targets))
    }

    /// A plan with what the schedulers have said against it so far.
    pub fn with_objections(&self, mut host_plan: HostPlan, targets: &Targets) -> HostPlan {
        add_objections(&mut host_plan, &self.holders, &self.settings, self.purpose(targets));
        host_plan
    }

    pub fn purpose<'a>(&'a self, targets: &'a Targets) -> Purpose<'a> {
        Purpose {
            layout: &self.report.layout,
            targets: self.record.kind.is_layout_job().then_some(targets),
            observation: self.observation(),
            saved: self.saved(),
            choice: self.record.choice.as_ref(),
        }
    }

    /// Marks the holders in the latest read and in all that follow, and spares the clients that their work needs.
    pub fn take_holders(&mut self) {
        self.gpus.set_allocations(self.holders.allocations());
        self.record.permissions.keep_running = self.holders.keep_running();
        self.holders.warnings().collect::<Vec<_>>().into_iter().for_each(|warning| self.warn(warning));
    }

    /// Puts a plan's plans and blockers into the report.
    pub fn report_plans(&mut self, host_plan: &HostPlan) {
        let host = self.host();
        self.report.gpus = host_plan.plans.clone();
        self.report.names.clone_from(&host_plan.services.names);
        self.report.gpus.iter_mut().for_each(|plan| plan.blockers = for_report(host, &plan.blockers));
        self.report.blockers = for_report(host, &host_plan.blockers);
    }

    /// Hides a pending mode that waits for a reboot, so that no plan cancels it.
    pub fn overlook_pending(&self, gpu: &mut Gpu) {
        if let Some(mig) = &mut gpu.mig
            && self.left_pending.contains(&gpu.address)
        {
            mig.pending = mig.enabled;
        }
    }

    /// Makes one change. It announces it and runs `meanwhile` once the driver is at work: both wake other processes,
    /// which would take the CPU that the driver's child is about to need.
    pub fn change(
        &mut self,
        address: PciAddress,
        step: &Step,
        activity: &str,
        mut meanwhile: impl FnMut(),
    ) -> Result<(), DriverError> {
        let (context, progress) = (self.context, self.progress(activity.to_owned()));
        self.gpus.change(address, step, &mut || {
            meanwhile();
            announce(context, progress.clone());
        })?;
        self.note_changes(1);
        Ok(())
    }

    /// Counts changes that the driver has just made.
    pub fn note_changes(&mut self, count: u32) {
        self.report.driver_changes += count;
        if count > 0 {
            self.report.changed_usec = Some(now_usec());
            self.is_refreshed = false;
        }
    }

    /// Runs `wait` with no driver session, so that neither readers nor a reset have to wait for this job.
    pub fn while_waiting<T>(&mut self, wait: impl FnOnce(&mut Self) -> T) -> T {
        self.gpus.release();
        self.lock.set_activity(Activity::Waiting);
        let outcome = wait(self);
        self.lock.set_activity(Activity::Changing);
        outcome
    }

    pub fn rename(&mut self, layout: &str) {
        self.record.layout = layout.to_owned();
        self.report.layout = layout.to_owned();
    }

    /// Makes the job known, to the journal and to whoever follows it.
    pub fn announce_start(&mut self, layout: &str) {
        self.rename(layout);
        events::log_start(&self.report);
        let warnings = ignored::warnings(&*self.context.sources, self.host(), &self.record.permissions.keep_running);
        warnings.into_iter().for_each(|it| self.warn(it));
        publish_progress(self.context, self.progress(String::new()));
    }

    /// Moves on to a phase, and books the time of the last.
    pub fn enter(&mut self, phase: Phase) {
        let (left, since) = std::mem::replace(&mut self.phase, (phase, Instant::now()));
        *self.report.phase_seconds.entry(left).or_default() += since.elapsed().as_secs_f64();
        self.report.seconds = self.began.elapsed().as_secs_f64();
        if phase != left && phase != Phase::Done {
            self.announce(String::new());
        }
    }

    /// Tells followers what the job is doing, once it has been announced.
    pub fn announce(&self, activity: String) {
        announce(self.context, self.progress(activity));
    }

    pub fn check_cancel(&self) -> Result<(), Fault> {
        if !self.context.live.is_cancelled() {
            return Ok(());
        }
        let by = self.context.live.shared().cancelled_by.clone();
        let cause = by.map_or("migd was stopped".to_owned(), |by| format!("the job was cancelled by {by}"));
        Err(Fault::new(FaultKind::Cancelled, cause))
    }

    /// Gives the changes that follow the whole of `timeouts.job`.
    pub fn start_clock(&mut self) {
        self.changes_began = Some(Instant::now());
    }

    pub fn check_deadline(&self) -> Result<(), Fault> {
        let limit = self.settings.timeouts.job;
        if self.changes_began.is_none_or(|began| began.elapsed() < limit) {
            return Ok(());
        }
        let limit = humantime::format_duration(limit);
        let message = format!("the changes took more than {limit}; check `dmesg`, or raise timeouts.job");
        Err(Fault::new(FaultKind::TimedOut, message))
    }

    fn progress(&self, activity: String) -> Progress {
        let share = f64::from(self.report.driver_changes) / (self.planned_changes + 1) as f64;
        Progress {
            id: self.report.id,
            layout: self.report.layout.clone(),
            phase: self.phase.0,
            fraction: self.fraction.unwrap_or(share).min(0.99),
            activity,
        }
    }
}

fn announce(context: &Context, progress: Progress) {
    if context.live.shared().progress.is_some() {
        publish_progress(context, progress);
    }
}

fn publish_progress(context: &Context, progress: Progress) {
    context.live.update(|shared| shared.progress = Some(progress.clone()));
    (context.observer)(Event::Progress(progress));
}

fn now_usec() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64)
}
