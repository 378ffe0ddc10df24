//! Everything that the engine does to the outside, in order, with a way to step in before any of it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;

use migd::model::Access;

#[derive(Default)]
pub struct Trace {
    effects: Mutex<Vec<String>>,
    triggers: Mutex<Vec<Trigger>>,
    access: Mutex<Access>,
}

struct Trigger {
    prefix: String,
    skip: usize,
    action: Box<dyn FnOnce() + Send>,
}

struct Killed;

impl Trace {
    pub fn record(&self, effect: String) {
        let is_due = |trigger: &mut Trigger| {
            effect.starts_with(&trigger.prefix) && trigger.skip.checked_sub(1).map(|left| trigger.skip = left).is_none()
        };
        let due: Vec<Trigger> = self.triggers.lock().unwrap().extract_if(.., is_due).collect();
        due.into_iter().for_each(|trigger| (trigger.action)());
        self.effects.lock().unwrap().push(effect);
    }

    /// Stands in for the device filter.
    pub fn enforce(&self, access: &Access) {
        let before = self.access();
        let has_devices = |it: &&migd::model::Opening| !it.cap_minors.is_empty() || !it.gpu_minors.is_empty();
        for opening in access.openings.iter().filter(has_devices).filter(|it| !before.openings.contains(it)) {
            self.record(format!("give lease {} to {}", opening.lease, opening.uid));
        }
        self.access.lock().unwrap().clone_from(access);
    }

    pub fn access(&self) -> Access {
        self.access.lock().unwrap().clone()
    }

    /// Runs `action` ahead of an effect that starts with `prefix`, once `skip` such effects have passed.
    pub fn before(&self, prefix: &str, skip: usize, action: impl FnOnce() + Send + 'static) {
        self.triggers.lock().unwrap().push(Trigger { prefix: prefix.to_owned(), skip, action: Box::new(action) });
    }

    /// Unwinding does what a kill does: it closes the session and frees the lock, and no drop of the engine's writes.
    pub fn kill_before(&self, prefix: &str, skip: usize) {
        self.before(prefix, skip, || resume_unwind(Box::new(Killed)));
    }

    /// `None` if the work was killed. No trigger outlives it.
    pub fn unless_killed<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(work));
        self.triggers.lock().unwrap().clear();
        outcome.map_or_else(|panic| if panic.is::<Killed>() { None } else { resume_unwind(panic) }, Some)
    }

    pub fn clear(&self) {
        self.effects.lock().unwrap().clear();
    }

    /// The effects that start with any of `prefixes`.
    pub fn only(&self, prefixes: &[&str]) -> Vec<String> {
        let effects = self.effects.lock().unwrap();
        effects.iter().filter(|effect| prefixes.iter().any(|prefix| effect.starts_with(prefix))).cloned().collect()
    }

    pub fn count(&self, prefix: &str) -> usize {
        self.effects.lock().unwrap().iter().filter(|effect| effect.starts_with(prefix)).count()
    }
}
