//! What a client can ask of migd, over the bus or in its own process.

use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;

use crate::model::{
    Accounting, CheckedLayout, Fault, Finding, GpuRef, JobReport, LayoutList, Lease, LeaseList, LeaseRequest, Plan,
    Progress, Request, Settings, Status, Usage,
};

/// The requests that migd serves.
#[async_trait]
pub trait Client: Send + Sync {
    /// Reads the GPUs and returns the status. A missing driver is the state `no-driver`, not an error.
    async fn status(&self) -> Result<Status, Fault>;

    /// Measures each instance's use. While a job works there are no figures.
    async fn usage(&self) -> Result<Usage, Fault>;

    /// Returns what an apply would do. Whatever blocks it is part of the plan, and is not an error.
    async fn plan(&self, request: &Request) -> Result<Plan, Fault>;

    /// Plans each of a few layouts, with the options of `request`. Its document stands in for `layouts.d`.
    async fn plan_each(&self, names: &[String], request: &Request) -> Result<Vec<CheckedLayout>, Fault>;

    /// Validates the request and starts its job. An error means that nothing was started.
    async fn apply(&self, request: &Request) -> Result<u64, Fault>;

    /// Waits for a job's end, across a restart of the daemon. Safe to drop and call again.
    async fn follow(&self, job: u64, on_progress: &(dyn Fn(Progress) + Send + Sync)) -> Result<JobReport, Fault>;

    /// Asks a job to roll back and returns at once. `None` means the running job, else the one parked for a reboot.
    async fn cancel(&self, job: Option<u64>) -> Result<(), Fault>;

    /// Waits until the layout has been dealt with at this boot and no job is changing a GPU.
    /// The state is `applying` only if the time ran out.
    async fn wait(&self, timeout: Duration) -> Result<Status, Fault>;

    /// Waits as `wait` does, and then until every enabled bound unit is up on its instance.
    async fn wait_serving(&self, timeout: Duration) -> Result<Status, Fault>;

    /// Returns once the state or the layout may have changed since this client connected or last asked.
    #[cfg_attr(not(feature = "kubernetes"), allow(dead_code))]
    async fn changed(&self) -> Result<(), Fault>;

    /// The layouts of `layouts.d`, then the generated ones with their counts worked out.
    async fn layouts(&self) -> Result<LayoutList, Fault>;

    /// The last jobs, oldest first.
    async fn history(&self) -> Result<Vec<JobReport>, Fault>;

    /// Releases GPUs from the saved choice, or all of them if none is named. Changes no GPU.
    async fn forget(&self, gpus: &[GpuRef]) -> Result<(), Fault>;

    /// Says that this client keeps the GPUs at `layout`, the value of a label on `node`, for as long as it stays
    /// connected. An empty `layout` withdraws that.
    #[cfg_attr(not(feature = "kubernetes"), allow(dead_code))]
    async fn follow_label(&self, node: &str, layout: &str) -> Result<(), Fault>;

    async fn reset_failed(&self) -> Result<(), Fault>;

    async fn doctor(&self) -> Result<Vec<Finding>, Fault>;

    /// Leases devices. `on_queued` is called with each new position in the queue. Dropping the future withdraws the
    /// request.
    async fn acquire(&self, request: &LeaseRequest, on_queued: &(dyn Fn(u32) + Send + Sync)) -> Result<Lease, Fault>;

    /// Ends the lease or removes the waiting request of this name or id. With `force`, the lease's work is stopped. If
    /// the driver keeps an instance, that stays listed as `releasing`.
    async fn release(&self, lease: &str, force: bool) -> Result<(), Fault>;

    /// Makes a lease last this long from now.
    async fn extend(&self, lease: &str, duration: Duration) -> Result<Lease, Fault>;

    /// Keeps this process's cgroup, if it lies in a Slurm job, off the leases of every other job.
    async fn confine_to_job(&self) -> Result<(), Fault>;

    /// Each user's use of the pools in a period, which ends now unless it says otherwise.
    async fn accounting(&self, since_usec: u64, until_usec: Option<u64>) -> Result<Accounting, Fault>;

    async fn leases(&self) -> Result<LeaseList, Fault>;

    /// Returns the settings that are in force.
    async fn settings(&self) -> Result<Settings, Fault>;

    /// Returns the daemon's version, if one runs. Unlike every other call, this does not start the daemon.
    async fn running_version(&self) -> Result<String, Fault>;
}

/// Where a client's requests go.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Endpoint {
    /// The daemon on the system bus. `interactive` lets polkit prompt.
    Bus { interactive: bool },
    /// A daemon's peer-to-peer socket, as a path or a D-Bus address.
    Address(String),
    /// The engine in this process. With a `root`, migd's files lie under it and no unit is managed.
    Direct { root: Option<PathBuf> },
    /// The engine in this process, on simulated GPUs such as `8xA100-80GB`.
    Simulate(String),
    /// The daemon if it is on the bus, else `Direct`.
    BusOrDirect { root: Option<PathBuf> },
    /// `Direct`, with the settings and layouts of another folder than `/etc/migd`. Only plans use it.
    OtherSettings { root: Option<PathBuf>, folder: PathBuf },
}

/// Opens a client. The wiring supplies it, so that clients need not know the engine.
#[async_trait]
pub trait Connector: Send + Sync {
    async fn connect(&self, endpoint: &Endpoint) -> Result<Box<dyn Client>, Fault>;
}
