//! Waits for whatever calls for the next step of the queue of leases, without polling.

use std::time::Duration;

use super::handle::{FOR_EVER, Service};
use crate::host::folder_watch::FolderWatch;
use crate::host::process_watch::ProcessWatch;
use crate::lease::Outlook;
use crate::lease::queue::Event;
use crate::model::{Fault, FaultKind, Remedy};

/// How long a call waits for a boot job to end, or for the lease lock. It is shorter than the client's own deadline.
pub const LEASE_TIMEOUT: Duration = Duration::from_secs(240);
/// The pause between steps while a process or a folder cannot be watched.
const BLIND_POLL: Duration = Duration::from_secs(2);

/// The watches on the leases' processes, and on the files that jobs and other processes write.
#[derive(Default)]
pub struct LeaseWatch {
    processes: ProcessWatch,
    files: Option<FolderWatch>,
}

impl LeaseWatch {
    /// Returns when something that `outlook` lists has happened. Safe to drop and call again.
    pub async fn next(&mut self, service: &Service, outlook: &Outlook) {
        let keeper = service.engine.lease_keeper();
        if self.files.is_none() {
            let watch = FolderWatch::new().and_then(|mut it| it.follow(service.engine.lease_folders()).map(|()| it));
            self.files = watch.ok();
            if self.files.is_some() {
                // A file may have changed since the step read it.
                return;
            }
        }
        let is_blind =
            self.processes.follow(&outlook.processes).is_err() || (outlook.has_leases && self.files.is_none());
        let pause = outlook.pause.unwrap_or(FOR_EVER).min(if is_blind { BLIND_POLL } else { FOR_EVER });
        let matters = |name: &str| {
            let is_of_others = !keeper.is_resident() && ["ledger.json", "queue.json"].contains(&name);
            let is_read =
                is_of_others || ["intent.json", "maintenance.json"].contains(&name) || name.ends_with(".toml");
            // On a host without leases, only a new choice can make a pool.
            (outlook.has_leases && is_read) || name == "selected.toml"
        };
        let has_changed = async {
            match &mut self.files {
                Some(files) => files.changed(matters).await.is_ok(),
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = self.processes.ended() => keeper.post(Event::Exited),
            () = tokio::time::sleep(pause) => if is_blind { keeper.post(Event::Exited) },
            is_sound = has_changed => drop(self.files.take_if(|_| !is_sound)),
        }
    }
}

/// The fault of a call that was not taken up within `LEASE_TIMEOUT`.
pub fn lease_timeout() -> Fault {
    Fault::new(FaultKind::Busy, "a job has kept the GPUs to itself for minutes").advise(Remedy::Wait)
}
