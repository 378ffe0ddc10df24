//! The queue of leases as a pure state machine. [`Queue::step`] takes events and the situation, and returns actions.
//!
//! A step first records its events. It then compares the whole state with what should be, so an event may come twice,
//! late or together with others.

mod charges;
mod claims;
mod ending;
mod event;
mod fair_share;
mod gpus;
mod making;
mod pools;
mod refusal;
mod requests;
mod spares;
mod state;
mod step;
mod waiting;

pub use claims::Claims;
pub use event::{Action, Done, Event, GpuTask, Outcome, Probe, Request, Scope, Sighting, Situation, Task, Wanted};
pub use pools::free_devices;
pub use state::Queue;
