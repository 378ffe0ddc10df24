//! The client of an engine in the same process: `--direct` and `--simulate`.

use std::time::Duration;

use async_trait::async_trait;

use crate::api::{Client, Remote};
use crate::daemon::service::handle::Service;
use crate::daemon::service::lease_watch::{LEASE_TIMEOUT, LeaseWatch, lease_timeout};
use crate::engine::{Engine, Parts, WaitRole};
use crate::host::accounts::{describe_user, find_user, user_name};
use crate::lease::queue::Wanted;
use crate::model::{
    Account, Accounting, CheckedLayout, Fault, FaultKind, Finding, GpuRef, HostState, JobReport, LayoutList, Lease,
    LeaseList, LeaseRequest, Plan, Progress, RebootPolicy, Request, Requester, Settings, Status, Usage, Viewer,
};

/// The pause between two reads of the host's state. A job in another process sends this one no signal.
const POLL: Duration = Duration::from_millis(250);
/// The deadline of a read. It can be long, because each driver call has its own deadline and no bus times this caller
/// out.
const READ_TIMEOUT: Duration = Duration::from_secs(3600);
/// The viewer for this client's answers. Nothing needs redacting, because the kernel already hides from this process
/// what its user may not see.
const VIEWER: Viewer = Viewer::Root;

/// A client that runs the engine itself.
pub struct Local {
    service: Service,
    /// The running daemon, if it reads the GPUs for this process.
    reader: Option<Remote>,
    /// Whether a daemon on the bus would have the same leases.
    passes_leases_on: bool,
}

impl Local {
    pub fn new(parts: Parts) -> Self {
        let service = Service::new(parts);
        service.view.send_modify(|view| view.booted = true);
        Self { service, reader: None, passes_leases_on: false }
    }

    /// Makes a running daemon do all reads of the GPUs. A user who may not take the driver lock could otherwise have a
    /// session open just when a job needs the GPUs to itself.
    pub fn reading_through(self, daemon: Remote) -> Self {
        Self { reader: Some(daemon), ..self }
    }

    /// Ends the leases that are over, as a daemon would have done meanwhile.
    pub async fn end_leases_that_are_over(&self) {
        self.service.changing(Engine::end_leases_that_are_over).await;
    }

    /// Lets a running daemon serve the calls about leases, since it owns their queue.
    pub fn passing_leases_on(self) -> Self {
        Self { passes_leases_on: true, ..self }
    }

    async fn lease_daemon(&self) -> Option<Remote> {
        let daemon = if self.passes_leases_on { Remote::connect(None, false).await.ok()? } else { return None };
        daemon.is_running().await.then_some(daemon)
    }

    /// Owns the queue whenever something has changed, until this call has been answered.
    async fn ask(
        &self,
        by: Account,
        wanted: Wanted,
        wait: Duration,
        on_queued: &(dyn Fn(u32) + Send + Sync),
    ) -> Result<Option<Lease>, Fault> {
        let (mut receipt, mut watch) = (self.service.engine.lease_keeper().ask(by, wanted), LeaseWatch::default());
        let began = tokio::time::Instant::now();
        while began.elapsed() < wait.saturating_add(LEASE_TIMEOUT) {
            let outlook = self.service.changing(Engine::settle_leases).await;
            if let Ok(answer) = receipt.answer.try_recv() {
                receipt.confirm();
                return answer;
            }
            if self.service.blocking(Engine::has_daemon).await {
                let message = "a daemon runs here, and owns the leases; ask it, with --address in place of --direct";
                return Err(Fault::new(FaultKind::Busy, message));
            }
            if receipt.position.has_changed().unwrap_or(false) {
                on_queued(*receipt.position.borrow_and_update());
            }
            watch.next(&self.service, &outlook).await;
        }
        Err(lease_timeout())
    }
}

fn own_account() -> Account {
    let uid = rustix::process::geteuid().as_raw();
    Account { uid, user: user_name(uid).unwrap_or(uid.to_string()), pid: Some(std::process::id()) }
}

fn no_answer() -> Fault {
    Fault::new(FaultKind::NoLease, "the lease has just ended; try again")
}

/// The request with `never` as its default for a reboot. With no daemon to finish the job, only an explicit option
/// allows a reboot.
fn without_default_reboot(request: &Request) -> Request {
    Request { reboot: request.reboot.or(Some(RebootPolicy::Never)), ..request.clone() }
}

fn requester() -> Requester {
    let pid = Some(std::process::id());
    Requester { name: format!("{}, with no daemon", describe_user(rustix::process::getuid().as_raw(), pid)), pid }
}

#[async_trait]
impl Client for Local {
    async fn status(&self) -> Result<Status, Fault> {
        match &self.reader {
            Some(daemon) => daemon.status().await,
            None => Ok(self.service.status_within(&VIEWER, READ_TIMEOUT).await.answer),
        }
    }

    async fn usage(&self) -> Result<Usage, Fault> {
        match &self.reader {
            Some(daemon) => daemon.usage().await,
            None => self.service.blocking(Engine::usage).await,
        }
    }

    async fn plan(&self, request: &Request) -> Result<Plan, Fault> {
        let request = without_default_reboot(request);
        match &self.reader {
            Some(daemon) => daemon.plan(&request).await,
            None => self.service.blocking(move |engine| engine.plan(&request, &engine.read()?, &VIEWER)).await,
        }
    }

    async fn plan_each(&self, names: &[String], request: &Request) -> Result<Vec<CheckedLayout>, Fault> {
        let (names, request) = (names.to_vec(), without_default_reboot(request));
        match &self.reader {
            Some(daemon) => daemon.plan_each(&names, &request).await,
            None => {
                self.service.blocking(move |engine| engine.plan_each(&names, &request, &engine.read()?, &VIEWER)).await
            }
        }
    }

    async fn apply(&self, request: &Request) -> Result<u64, Fault> {
        self.service.apply(without_default_reboot(request), requester()).await
    }

    async fn follow(&self, job: u64, on_progress: &(dyn Fn(Progress) + Send + Sync)) -> Result<JobReport, Fault> {
        self.service.follow(job, on_progress).await
    }

    async fn cancel(&self, job: Option<u64>) -> Result<(), Fault> {
        self.service.cancel(job, requester()).await
    }

    async fn wait(&self, timeout: Duration) -> Result<Status, Fault> {
        let began = tokio::time::Instant::now();
        loop {
            let status = self.status().await?;
            if status.state != HostState::Applying
                || began.elapsed() >= timeout
                || self.service.blocking(|engine| engine.wait_role(std::process::id())).await == WaitRole::Awaited
            {
                return Ok(status);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn wait_serving(&self, timeout: Duration) -> Result<Status, Fault> {
        let began = tokio::time::Instant::now();
        self.wait(timeout).await?;
        loop {
            let is_serving = self.service.blocking(Engine::is_serving).await;
            if is_serving || began.elapsed() >= timeout {
                return Ok(Status { serving: Some(is_serving), ..self.status().await? });
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn changed(&self) -> Result<(), Fault> {
        let _ = self.service.view.subscribe().changed().await;
        Ok(())
    }

    async fn layouts(&self) -> Result<LayoutList, Fault> {
        match &self.reader {
            Some(daemon) => daemon.layouts().await,
            None => Ok(self.service.layouts(&VIEWER).await.answer),
        }
    }

    async fn history(&self) -> Result<Vec<JobReport>, Fault> {
        Ok(self.service.history(&VIEWER).await?.answer)
    }

    async fn forget(&self, gpus: &[GpuRef]) -> Result<(), Fault> {
        self.service.forget(gpus.to_vec(), requester()).await
    }

    async fn follow_label(&self, _node: &str, _layout: &str) -> Result<(), Fault> {
        Err(Fault::new(FaultKind::NoDaemon, "only the daemon can be told of a Node's label; start migd"))
    }

    async fn reset_failed(&self) -> Result<(), Fault> {
        self.service.reset_failed(requester()).await
    }

    async fn settings(&self) -> Result<Settings, Fault> {
        Ok(self.service.settings(&VIEWER).await?.answer)
    }

    async fn running_version(&self) -> Result<String, Fault> {
        Err(Fault::new(FaultKind::NoDaemon, "the engine runs in this process"))
    }

    async fn acquire(&self, request: &LeaseRequest, on_queued: &(dyn Fn(u32) + Send + Sync)) -> Result<Lease, Fault> {
        if let Some(daemon) = self.lease_daemon().await {
            return daemon.acquire(request, on_queued).await;
        }
        let mut owner = own_account();
        if let Some(user) = &request.user {
            (owner.uid, owner.user) = find_user(user)?;
        }
        self.ask(owner, Wanted::Acquire(request.clone()), request.wait, on_queued).await?.ok_or_else(no_answer)
    }

    /// Ends anyone's lease, since this process may write the ledger.
    async fn release(&self, lease: &str, force: bool) -> Result<(), Fault> {
        if let Some(daemon) = self.lease_daemon().await {
            return daemon.release(lease, force).await;
        }
        let wanted = Wanted::Release { lease: lease.to_owned(), is_admin: true, force };
        self.ask(own_account(), wanted, Duration::ZERO, &|_| ()).await.map(drop)
    }

    async fn extend(&self, lease: &str, duration: Duration) -> Result<Lease, Fault> {
        if let Some(daemon) = self.lease_daemon().await {
            return daemon.extend(lease, duration).await;
        }
        let by = own_account();
        let wanted = Wanted::Extend { lease: lease.to_owned(), is_admin: by.uid == 0, duration };
        self.ask(by, wanted, Duration::ZERO, &|_| ()).await?.ok_or_else(no_answer)
    }

    async fn confine_to_job(&self) -> Result<(), Fault> {
        Err(Fault::new(FaultKind::InvalidArgs, "only the daemon can confine a task; leave out --direct and --simulate"))
    }

    async fn leases(&self) -> Result<LeaseList, Fault> {
        if let Some(daemon) = self.lease_daemon().await {
            return daemon.leases().await;
        }
        self.end_leases_that_are_over().await;
        // No daemon watches the devices, so read the GPUs to find out what is free, and whether one has gone.
        self.service.blocking(|engine| engine.leases(Some(&own_account()), &VIEWER, engine.read().ok().as_ref())).await
    }

    async fn accounting(&self, since_usec: u64, until_usec: Option<u64>) -> Result<Accounting, Fault> {
        Ok(self.service.accounting(&VIEWER, since_usec, until_usec).await?.answer)
    }

    async fn doctor(&self) -> Result<Vec<Finding>, Fault> {
        match &self.reader {
            Some(daemon) => daemon.doctor().await,
            None => Ok(self.service.blocking(|engine| engine.doctor(&engine.read(), &VIEWER)).await),
        }
    }
}
