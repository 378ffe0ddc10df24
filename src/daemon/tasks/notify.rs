//! Sends systemd the daemon's readiness, status line and watchdog pings. Without systemd it does nothing.

use std::time::Duration;

use sd_notify::NotifyState;

use crate::daemon::service::handle::Service;

/// How much more time systemd is asked to allow for a stop, each time that the rollback makes progress.
const STOP_EXTENSION_USEC: u32 = 300_000_000;

pub async fn run(service: Service) {
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    // The pings come from the thread that answers D-Bus, so that systemd restarts the daemon if that thread hangs.
    if let Some(limit) = sd_notify::watchdog_enabled() {
        tokio::spawn(feed_watchdog(limit / 3));
    }
    let mut view = service.view.subscribe();
    loop {
        let (line, stopping) = {
            let view = view.borrow_and_update();
            let line = match (&view.job, view.state) {
                (Some(job), _) => {
                    format!("job {}, {:?}: {} {}", job.id, job.layout, job.phase, job.activity.escape_debug())
                }
                (None, Some(state)) if view.layout.is_empty() => state.to_string(),
                (None, Some(state)) => format!("{state}: {:?}", view.layout),
                (None, None) => "starting".to_owned(),
            };
            (line, view.stopping)
        };
        let mut states = vec![NotifyState::Status(&line)];
        // Extend the timeout only during a stop, because an extension also delays the watchdog.
        if stopping {
            states.extend([NotifyState::Stopping, NotifyState::ExtendTimeoutUsec(STOP_EXTENSION_USEC)]);
        }
        let _ = sd_notify::notify(&states);
        if view.changed().await.is_err() {
            return;
        }
    }
}

async fn feed_watchdog(every: Duration) {
    loop {
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(every).await;
    }
}
