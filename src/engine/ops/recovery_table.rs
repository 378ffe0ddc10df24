//! Decides how an interrupted job ends. Pure: the stored job and what is observed go in, and the next step comes out.

use crate::engine::kind::{Interrupted, rules};
use crate::store::{Choice, JobRecord, JobState};

/// What can be seen of the host, apart from the job's own record.
#[derive(Debug, Clone, Copy)]
pub struct Observed<'a> {
    pub boot_id: &'a str,
    pub saved: Option<&'a Choice>,
    /// The host is going down, or has only just been asked to.
    pub is_going_down: bool,
}

/// What to do about the job's GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Nothing, since its reboot is on its way.
    AwaitReboot,
    /// Its reboot has come: go on to the target, and save it once verified.
    ResumeAfterReboot,
    /// It has been parked, so only its clients are left to start.
    StayParked,
    /// No GPU has changed, and none may: a `before` unit might have vetoed it.
    Abandon,
    RollBack,
    RollForward,
}

/// What to do about an interrupted job, and which job does it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NextStep {
    pub action: Action,
    /// The boot job does it, along with its own work. Otherwise it takes a recovery job.
    pub in_boot_job: bool,
}

pub fn next_step(job: &JobRecord, observed: Observed<'_>) -> NextStep {
    let is_same_boot = job.boot_id == observed.boot_id;
    let interrupted = rules(job.kind).interrupted;
    let has_committed =
        job.choice.as_ref().is_some_and(|own| own.is_same(observed.saved.unwrap_or(&Choice::default())));
    let action = match job.state {
        JobState::Preparing => Action::Abandon,
        JobState::Changing => match interrupted {
            Interrupted::RollBack if has_committed => Action::RollForward,
            Interrupted::RollBack | Interrupted::BootAgain => Action::RollBack,
            Interrupted::Finish => Action::RollForward,
        },
        JobState::StartingServices if has_committed => Action::RollForward,
        JobState::StartingServices => Action::RollBack,
        JobState::Verified => Action::RollForward,
        JobState::RollingBack => Action::RollBack,
        JobState::Rebooting if !is_same_boot => Action::ResumeAfterReboot,
        JobState::Rebooting if observed.is_going_down => Action::AwaitReboot,
        JobState::Rebooting => Action::RollBack,
        JobState::Parked => Action::StayParked,
    };
    NextStep { action, in_boot_job: !is_same_boot || interrupted == Interrupted::BootAgain }
}

#[cfg(test)]
mod tests {
    use super::Action::*;
    use super::*;
    use crate::model::JobKind::{self, Apply, Boot, Repair};
    use crate::store::JobState::*;

    fn job(kind: JobKind, state: JobState) -> JobRecord {
        JobRecord {
            id: 1,
            kind,
            state,
            layout: "new".into(),
            requested_by: String::new(),
            started_usec: 0,
            boot_id: "this".into(),
            old: Default::default(),
            target: Default::default(),
            choice: Some(Choice { layout: "new".into(), ..Choice::default() }),
            replaces: None,
            still_parked: None,
            permissions: Default::default(),
            stopped: Vec::new(),
            after: Vec::new(),
            services: Default::default(),
        }
    }

    #[test]
    fn each_state_has_its_next_step() {
        for (kind, state, saved, boot_id, is_going_down, action, in_boot_job) in [
            (Apply, Preparing, "new", "this", false, Abandon, false),
            (Apply, Changing, "old", "this", false, RollBack, false),
            (Apply, Changing, "new", "this", false, RollForward, false),
            (Apply, Changing, "old", "next", false, RollBack, true),
            (Apply, StartingServices, "old", "this", false, RollBack, false),
            (Apply, StartingServices, "new", "this", false, RollForward, false),
            (Apply, Verified, "old", "this", false, RollForward, false),
            (Apply, RollingBack, "new", "this", false, RollBack, false),
            (Apply, Rebooting, "old", "this", true, AwaitReboot, false),
            (Apply, Rebooting, "old", "this", false, RollBack, false),
            (Apply, Rebooting, "old", "next", false, ResumeAfterReboot, true),
            (Apply, Parked, "old", "this", false, StayParked, false),
            (Repair, Preparing, "old", "this", false, Abandon, false),
            (Repair, Changing, "old", "this", false, RollForward, false),
            (Boot, Changing, "new", "this", false, RollBack, true),
        ] {
            let saved = Choice { layout: saved.into(), ..Choice::default() };
            let step = next_step(&job(kind, state), Observed { boot_id, saved: Some(&saved), is_going_down });
            assert_eq!(step, NextStep { action, in_boot_job }, "{kind} {state:?} {} {boot_id}", saved.layout);
        }
    }
}
