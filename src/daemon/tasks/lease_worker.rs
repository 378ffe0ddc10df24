//! The task that steps the queue of leases whenever something calls for that, and sleeps otherwise.

use std::time::Duration;

use crate::daemon::service::handle::Service;
use crate::daemon::service::lease_watch::LeaseWatch;
use crate::daemon::service::wakeup::Wakeup;
use crate::engine::Engine;

/// How long after a lease changes the files of `[publish]` are written. Writing them takes a read of every GPU, so
/// several changes share one write.
const PUBLISH_DELAY: Duration = Duration::from_secs(1);

/// Serves leases until the daemon stops. It starts once the boot job has made the pools. Calls wait until then.
pub async fn run(service: Service) {
    tokio::spawn(publish_changes(service.clone()));
    let _ = service.view.subscribe().wait_for(|view| view.booted).await;
    let mut watch = LeaseWatch::default();
    while !service.view.borrow().stopping {
        let outlook = service.changing(step).await;
        tokio::select! {
            () = service.engine.lease_keeper().arrival() => {}
            () = watch.next(&service, &outlook) => {}
        }
    }
}

/// Each piece of work gets a thread of its own, so that a GPU that hangs takes none from the others.
fn step(engine: &Engine) -> crate::lease::Outlook {
    let (work, outlook) = engine.step_leases();
    for work in work {
        // As after any other panic, the restart recovers from the ledger.
        let run = move || {
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work.run())).map_err(|_| std::process::abort())
        };
        std::thread::spawn(run);
    }
    outlook
}

async fn publish_changes(service: Service) {
    let mut changes = service.lease_changes.subscribe();
    while changes.changed().await.is_ok() {
        tokio::time::sleep(PUBLISH_DELAY).await;
        changes.mark_unchanged();
        service.wake(Wakeup::Outdated);
    }
}
