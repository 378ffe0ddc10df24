//! Jobs, rollback and recovery. Everything here blocks, and nothing knows D-Bus or an output format.
//!
//! docs/development/jobs.md follows one apply through these modules.

mod client_health;
mod context;
mod events;
mod holders;
mod ignored;
mod job;
mod kind;
mod leases;
mod live;
mod lock;
mod names;
mod ops;
mod processes;
mod query;
mod reading;
mod reboot_terms;
mod request;
mod saved;
mod sources;

use std::path::PathBuf;

use crate::device_files;
use crate::lease::queue::Scope;
use crate::lease::{Keeper, Outlook, Work};
use crate::model::{
    Account, Accounting, Change, CheckedLayout, Fault, Finding, GpuRef, JobReport, LayoutList, LeaseList, Observation,
    Plan, Request, Requester, Settings, Status, Usage, Viewer,
};
use crate::store::{History, LockKind, Marker, State};
use context::Context;
pub use context::{DriverFactory, Observer, Parts};
pub use events::Event;
pub use live::{Reading, busy};
pub use query::status::WaitRole;
pub use request::lookup::brings_units;
pub use sources::{ConfigFolder, Sources};

/// The way in to the engine. It keeps nothing in memory that a restart would miss: the truth is the hardware and
/// the store.
pub struct Engine(Context);

impl Engine {
    pub fn new(parts: Parts, observer: Observer) -> Self {
        Self(Context::new(parts, observer))
    }

    // Requests

    /// Runs a job to its end. An error means that no job began; otherwise `accepted` gets its id early on.
    pub fn apply(
        &self,
        request: &Request,
        by: impl Into<Requester>,
        accepted: impl FnOnce(u64),
    ) -> Result<JobReport, Fault> {
        match &request.change {
            Change::SelfTest(options) => ops::selftest::run(&self.0, request, *options, &by.into(), accepted),
            Change::BeginMaintenance(reason) => ops::maintenance::begin(&self.0, request, reason, &by.into(), accepted),
            Change::Layout(_) | Change::Small(_) => ops::apply::apply(&self.0, request, &by.into(), accepted),
        }
    }

    /// Asks a job to roll back, or withdraws the parked one. With no id it takes whichever there is.
    pub fn cancel(&self, id: Option<u64>, by: impl Into<Requester>) -> Result<(), Fault> {
        ops::edits::cancel(&self.0, id, &by.into())
    }

    /// Releases GPUs from the saved choice; all of them if none is named.
    pub fn forget(&self, gpus: &[GpuRef], by: impl Into<Requester>) -> Result<(), Fault> {
        ops::edits::forget(&self.0, gpus, &by.into())
    }

    /// Clears the failure and the reboot guard, and discards damaged state files.
    pub fn reset_failed(&self, by: impl Into<Requester>) -> Result<(), Fault> {
        ops::edits::reset_failed(&self.0, &by.into())
    }

    // Leases

    /// Where calls about leases are handed in. They are answered by `step_leases` or `settle_leases`.
    pub fn lease_keeper(&self) -> &Keeper {
        &self.0.keeper
    }

    /// Takes one step of the queue. The caller has to run the work, on any threads.
    pub fn step_leases(&self) -> (Vec<Work>, Outlook) {
        leases::advance(&self.0)
    }

    /// Takes steps of the queue and runs their work on this thread, until it has to wait.
    pub fn settle_leases(&self) -> Outlook {
        leases::settle(&self.0, Scope::All)
    }

    /// Ends the leases that are over, where no daemon watches them.
    pub fn end_leases_that_are_over(&self) {
        leases::end_what_is_over(&self.0);
    }

    /// Gives up the queue as the daemon stops.
    pub fn leave_leases(&self) {
        leases::leave(&self.0);
    }

    /// Whether a daemon runs on these files, and so owns the queue.
    pub fn has_daemon(&self) -> bool {
        matches!(self.0.store.try_lock(LockKind::NoDaemon), Ok(None))
    }

    /// The folders with the files that a step of the queue reads.
    pub fn lease_folders(&self) -> Vec<PathBuf> {
        let paths = self.0.store.paths();
        let settings = paths.choice.parent().into_iter().flat_map(|etc| [etc.to_owned(), etc.join("config.d")]);
        settings.chain([paths.state.clone(), paths.runtime.clone()]).collect()
    }

    // What the daemon does unasked

    /// Ends an interrupted job, then runs the boot job unless this boot has had it.
    pub fn start(&self) -> Result<Option<JobReport>, Fault> {
        ops::recover::start(&self.0)
    }

    /// Ends an interrupted job, if there is one.
    pub fn recover(&self) -> Result<Option<JobReport>, Fault> {
        ops::recover::recover(&self.0)
    }

    /// Reapplies the choice, after a boot or a driver reload. With nothing chosen there is no job.
    pub fn boot(&self) -> Result<Option<JobReport>, Fault> {
        ops::boot::boot(&self.0)
    }

    /// Lets the next boot job apply an edited `layout` setting, as the first one of a boot does.
    pub fn allow_layout_setting(&self) {
        self.0.store.unmark(Marker::GpusRead).unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// Mends drift wherever nothing busy is in the way. If that is nowhere, there is no job.
    pub fn repair(&self) -> Result<Option<JobReport>, Fault> {
        ops::repair::repair(&self.0)
    }

    /// Writes what a full or read-only disk has missed. It opens no session and touches no unit.
    pub fn save_unsaved_state(&self) -> Result<(), Fault> {
        ops::recover::save_unsaved_state(&self.0)
    }

    /// Removes the files of the names whose devices a read does not show, and brings back those whose devices it does.
    pub fn tend_names(&self, reading: &Reading) -> Result<(), Fault> {
        ops::tend::tend_names(&self.0, reading)
    }

    /// Clears a failure whose clients have all started since.
    pub fn clear_mended_failure(&self) -> Result<(), Fault> {
        client_health::clear_mended_failure(&self.0)
    }

    /// Lets clients start under `hold-clients`, and starts those that were held.
    pub fn release_held_clients(&self) -> Vec<Fault> {
        job::clients::release_held_clients(&self.0, &self.usable_settings())
    }

    /// Asks the schedulers who has which device, for the sake of `status`, `top` and the metrics. Says whether this
    /// node has a scheduler.
    pub fn refresh_holders(&self, observation: &Observation) -> bool {
        !holders::refresh_last_answers(&self.0, &self.usable_settings(), observation).schedulers().is_empty()
    }

    /// Writes the files of `[publish]`, unless a job has something newer to say.
    pub fn publish_if_idle(&self, status: &Status) {
        query::publisher::publish_if_idle(&self.0, status);
    }

    /// Brings the services and the running job up to date in the metrics file. It opens no session. `false` means that
    /// the file needs a new read of the GPUs.
    pub fn refresh_metrics(&self) -> bool {
        query::publisher::refresh_metrics(&self.0)
    }

    /// The bound units that the metrics file shows.
    pub fn units_in_metrics(&self) -> Vec<String> {
        query::publisher::units_in_metrics(&self.0)
    }

    /// Cancels the running job and refuses new ones.
    pub fn stop(&self) {
        self.0.live.stop();
    }

    // Reading

    /// A read of the GPUs that is in no job's way.
    pub fn read(&self) -> Reading {
        reading::read(&self.0)
    }

    pub fn status(&self, reading: &Reading) -> Status {
        query::status::status(&self.0, reading)
    }

    /// The status as if no job ran.
    pub fn status_at_rest(&self, reading: &Reading) -> Status {
        query::status::status_at_rest(&self.0, reading)
    }

    /// Takes out of a status what `/proc` would not show to `viewer`.
    pub fn redact(&self, status: &mut Status, viewer: &Viewer) {
        query::status::redact_status(&self.0, status, viewer);
    }

    /// Measures each instance's use. It gives way to a job at once.
    pub fn usage(&self) -> Result<Usage, Fault> {
        query::usage::usage(&self.0)
    }

    /// Takes out of a measurement what `/proc` would not show to `viewer`.
    pub fn redact_usage(&self, usage: &mut Usage, viewer: &Viewer) {
        query::usage::redact_usage(&self.0, usage, viewer);
    }

    /// What an apply would do.
    pub fn plan(&self, request: &Request, observation: &Observation, viewer: &Viewer) -> Result<Plan, Fault> {
        query::preview::plan(&self.0, &*self.0.sources, request, observation, viewer)
    }

    /// What an apply of each of these layouts would do, with the options of `request`.
    pub fn plan_each(
        &self,
        names: &[String],
        request: &Request,
        observation: &Observation,
        viewer: &Viewer,
    ) -> Result<Vec<CheckedLayout>, Fault> {
        query::plan_each::plan_each(&self.0, names, request, observation, viewer)
    }

    /// The layouts that have names. Without a read of the GPUs there are only the files.
    pub fn layouts(&self, observation: Option<&Observation>) -> LayoutList {
        request::lookup::all_layouts(&*self.0.sources, observation)
    }

    pub fn doctor(&self, reading: &Reading, viewer: &Viewer) -> Vec<Finding> {
        query::doctor::doctor(&self.0, reading, viewer)
    }

    /// Whether any instance has had a name in this boot.
    pub fn has_names(&self) -> bool {
        !self.0.store.names().is_empty()
    }

    /// Whether every enabled bound unit is up on its instance. It opens no session.
    pub fn is_serving(&self) -> bool {
        query::names::is_serving(&self.0)
    }

    /// Who holds what, who waits and what is free, with the quota of the user `by`. It opens no session.
    pub fn leases(
        &self,
        by: Option<&Account>,
        viewer: &Viewer,
        read: Option<&Observation>,
    ) -> Result<LeaseList, Fault> {
        query::leases::list(&self.0, by, viewer, read)
    }

    /// Each user's use of the pools in a period.
    pub fn accounting(&self, since_usec: u64, until_usec: Option<u64>) -> Result<Accounting, Fault> {
        query::leases::accounting(&self.0, since_usec, until_usec)
    }

    /// Where NVIDIA's CDI spec may lie.
    pub fn cdi_folders(&self) -> [PathBuf; 2] {
        let paths = self.0.store.paths();
        [paths.cdi.clone(), paths.static_cdi.clone()]
    }

    /// Whether a lease or a name has a CDI device, which follows NVIDIA's spec.
    pub fn has_cdi_devices(&self) -> bool {
        device_files::has_cdi_devices(&self.0.store)
    }

    /// Brings those devices in line with NVIDIA's spec. A failure is logged.
    pub fn follow_nvidia_spec(&self) {
        device_files::follow_nvidia(&self.0.store).unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// The last jobs, oldest first.
    pub fn history(&self) -> Result<Vec<JobReport>, Fault> {
        let history = self.0.store.load::<History>();
        match (history.unreadable, history.stale) {
            (Some(error), None) => Err(error.into()),
            _ => Ok(history.value.reports().collect()),
        }
    }

    /// The settings in force.
    pub fn settings(&self) -> Result<Settings, Fault> {
        self.0.sources.settings()
    }

    /// The settings, or as much of them as is sound.
    pub fn usable_settings(&self) -> Settings {
        self.0.usable_settings()
    }

    /// What the process `pid` is to the running job.
    pub fn wait_role(&self, pid: u32) -> WaitRole {
        query::status::wait_role(&self.0, pid)
    }

    /// Whether a reboot that migd asked for is still to be expected.
    pub fn reboot_is_coming(&self) -> bool {
        ops::boot::reboot_is_coming(&self.0)
    }

    /// Waits, briefly, until a request that holds the lock has become a job or has been refused.
    pub fn await_announcement(&self) {
        drop(lock::await_announcement(&self.0.live));
    }

    /// Whether a job waits for a reboot, or has just had it.
    pub fn has_parked_job(&self) -> bool {
        self.0.store.load::<State>().value.parked.is_some()
    }

    /// A value that changes whenever a job begins or ends, in this process or another.
    pub fn job_stamp(&self) -> (u64, bool) {
        let state = self.0.store.load::<State>().value;
        (state.last_job, state.running.is_some())
    }

    /// Whether a job lost the driver, so that the boot job is due once that answers.
    pub fn awaits_driver(&self) -> bool {
        self.0.store.is_marked(Marker::DriverLost)
    }

    /// Whether a unit is starting, or is about to be started.
    pub fn is_coming_up(&self, unit: &str) -> bool {
        self.0.host.is_coming_up(unit)
    }

    /// The status of a host with nothing to watch, with no read of the GPUs.
    pub fn status_unread(&self) -> Status {
        Status { driver_version: None, ..self.status(&Ok(Observation::default())) }
    }

    /// Whether a job is stored as running whose process is gone.
    pub fn has_interrupted_job(&self) -> bool {
        query::status::has_interrupted_job(&self.0)
    }

    /// Whether a full or read-only disk has missed a write.
    pub fn has_unsaved_state(&self) -> bool {
        ops::recover::has_unsaved_state(&self.0)
    }

    /// Whether nothing is chosen, amiss or published, so that the daemon has no reason to read the GPUs.
    pub fn has_nothing_to_watch(&self) -> bool {
        query::status::has_nothing_to_watch(&self.0)
    }
}
