//! The task that serves leases. It takes a turn when an order arrives, a holder's process ends or a lease's time is up,
//! and sleeps otherwise.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::daemon::service::handle::{FOR_EVER, Service};
use crate::daemon::service::lease_inbox::LOCK_POLL;
use crate::daemon::service::wakeup::Wakeup;
use crate::engine::Engine;
use crate::host::watch::ProcessWatch;
use crate::lease::{Depth, Order, Outlook};

/// The pause between turns while an order waits. Nothing announces that another process has made room for a waiting
/// order.
const QUEUE_POLL: Duration = Duration::from_secs(1);
/// The pause after a turn that could not read or write the ledger, or watch a process.
const FAILURE_PAUSE: Duration = Duration::from_secs(10);
/// How long after a lease changes the files of `[publish]` are written. Writing them takes a read of every GPU, so
/// several changes share one write.
const PUBLISH_DELAY: Duration = Duration::from_secs(1);

struct LeaseWorker {
    service: Service,
    orders: Vec<Order>,
    /// The depth of a turn that found the lock taken, and has to be made up for.
    postponed: Depth,
    processes: ProcessWatch,
    next_turn: Instant,
    publish_at: Option<Instant>,
}

/// Serves leases until the daemon stops. It starts once the boot job has made the pools. Orders wait until then.
pub async fn run(service: Service) {
    let _ = service.view.subscribe().wait_for(|view| view.booted).await;
    let (orders, processes) = (Vec::new(), ProcessWatch::default());
    let mut worker =
        LeaseWorker { service, orders, postponed: Depth::Due, processes, next_turn: Instant::now(), publish_at: None };
    while !worker.service.view.borrow().stopping {
        worker.take_turn().await;
        worker.sleep().await;
    }
}

impl LeaseWorker {
    async fn take_turn(&mut self) {
        let (new, depth) = self.service.lease_inbox.take();
        let depth = depth.max(std::mem::replace(&mut self.postponed, Depth::Due));
        self.orders.extend(new);
        self.orders.retain(|order| !order.is_withdrawn());
        let mut orders = std::mem::take(&mut self.orders);
        let turn = move |engine: &Engine| (engine.serve_leases(&mut orders, depth), orders);
        let (outcome, orders) = self.service.changing(turn).await;
        self.orders = orders;
        let pause = match outcome {
            Ok(Some(outlook)) => self.follow(outlook),
            Ok(None) => {
                self.postponed = depth;
                LOCK_POLL
            }
            Err(fault) => {
                tracing::warn!("cannot attend to the leases: {fault}");
                self.orders.drain(..).for_each(|order| _ = order.answer(Err(fault.clone())));
                FAILURE_PAUSE
            }
        };
        self.next_turn = Instant::now() + pause;
    }

    /// Watches the processes that `outlook` lists, and returns the time until the next turn.
    fn follow(&mut self, outlook: Outlook) -> Duration {
        let service = &self.service;
        if outlook.has_changed {
            service.view.send_modify(|view| view.generation += 1);
            service.lease_inbox.changes.send_replace(());
            self.publish_at.get_or_insert(Instant::now() + PUBLISH_DELAY);
        }
        let mut pause = outlook.pause.unwrap_or(FOR_EVER).min(FOR_EVER);
        if !self.orders.is_empty() {
            pause = pause.min(QUEUE_POLL);
        }
        if self.processes.follow(&outlook.processes).is_err() {
            pause = pause.min(FAILURE_PAUSE);
        }
        pause
    }

    async fn sleep(&mut self) {
        let inbox = &self.service.lease_inbox;
        loop {
            tokio::select! {
                () = inbox.arrived() => return,
                () = sleep_until(self.next_turn) => return,
                () = self.processes.ended() => return,
                () = sleep_until(self.publish_at.unwrap_or(self.next_turn)), if self.publish_at.is_some() => {
                    self.publish_at = None;
                    self.service.wake(Wakeup::Outdated);
                }
            }
        }
    }
}
