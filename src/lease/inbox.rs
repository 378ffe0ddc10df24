//! The events that the queue has yet to take, and the calls that wait for their answers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{Notify, oneshot, watch};

use super::queue::{Event, Wanted};
use super::tasks::OpenSession;
use crate::model::{Account, Fault, Lease};

/// The answer to a call: the lease, or `None` after a release.
pub type Answer = Result<Option<Lease>, Fault>;

/// Where any thread leaves events for the keeper. Leaving one never waits for a step.
#[derive(Default)]
pub struct Inbox {
    pending: Mutex<Pending>,
    pub arrival: Notify,
}

#[derive(Default)]
struct Pending {
    events: Vec<Event>,
    /// The sessions that finished tasks have handed back.
    sessions: Vec<OpenSession>,
    running_tasks: usize,
    last_call: u64,
    calls: BTreeMap<u64, (oneshot::Sender<Answer>, watch::Sender<u32>)>,
}

/// The caller's end of a call. Dropping it withdraws the call, and ends a lease that it has not confirmed.
pub struct Receipt {
    pub answer: oneshot::Receiver<Answer>,
    /// Its place in the queue, from 1. It is 0 until the call has to wait.
    pub position: watch::Receiver<u32>,
    call: u64,
    inbox: Option<Arc<Inbox>>,
}

impl Receipt {
    /// Says that the caller has the answer.
    pub fn confirm(&mut self) {
        self.inbox = None;
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if let Some(inbox) = &self.inbox {
            inbox.pending().calls.remove(&self.call);
            inbox.post(Event::Left(self.call));
        }
    }
}

impl Inbox {
    pub fn ask(self: &Arc<Self>, by: Account, wanted: Wanted) -> Receipt {
        let ((reply, answer), (shown, position)) = (oneshot::channel(), watch::channel(0));
        let call = {
            let mut pending = self.pending();
            pending.last_call += 1;
            let call = pending.last_call;
            pending.calls.insert(call, (reply, shown));
            call
        };
        self.post(Event::Asked(call, by, wanted));
        Receipt { answer, position, call, inbox: Some(self.clone()) }
    }

    /// Adds an event. A reader's sighting replaces the one before it, so they do not pile up while no step is taken.
    pub fn post(&self, event: Event) {
        let is_replaced = |event: &Event| matches!(event, Event::Seen(it) if !it.is_certain && it.changed.is_empty());
        let mut pending = self.pending();
        if matches!(event, Event::Seen(_)) {
            pending.events.retain(|earlier| !is_replaced(earlier));
        }
        pending.events.push(event);
        self.arrival.notify_one();
    }

    pub fn note_started(&self) {
        self.pending().running_tasks += 1;
    }

    /// Adds a task's result, and hands back its session for the next task.
    pub fn finish(&self, event: Event, session: Option<OpenSession>) {
        let mut pending = self.pending();
        pending.events.push(event);
        pending.sessions.extend(session);
        pending.running_tasks = pending.running_tasks.saturating_sub(1);
        self.arrival.notify_one();
    }

    pub fn take(&self) -> (Vec<Event>, Vec<OpenSession>) {
        let mut pending = self.pending();
        (std::mem::take(&mut pending.events), std::mem::take(&mut pending.sessions))
    }

    pub fn has_running_tasks(&self) -> bool {
        self.pending().running_tasks > 0
    }

    /// Whether no task runs, and the result of each has been taken.
    pub fn is_quiet(&self) -> bool {
        let pending = self.pending();
        pending.running_tasks == 0 && !pending.events.iter().any(|event| matches!(event, Event::Done(_)))
    }

    pub fn has_calls(&self) -> bool {
        !self.pending().calls.is_empty()
    }

    pub fn answer(&self, call: u64, answer: Answer) {
        // A caller that has gone says so with its receipt.
        self.pending().calls.remove(&call).into_iter().for_each(|(reply, _)| _ = reply.send(answer.clone()));
    }

    /// Gives every call that waits the same refusal.
    pub fn refuse_all(&self, fault: &Fault) {
        std::mem::take(&mut self.pending().calls)
            .into_values()
            .for_each(|(reply, _)| _ = reply.send(Err(fault.clone())));
    }

    pub fn show_position(&self, call: u64, position: u32) {
        self.pending().calls.get(&call).into_iter().for_each(|(_, shown)| _ = shown.send_replace(position));
    }

    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
