//! What wakes the supervisor. Each reason is a flag, so none is lost however long the supervisor is busy.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::Notify;

use crate::model::Status;

/// A reason for the supervisor to act.
#[derive(Debug)]
pub enum Wakeup {
    /// The kernel loaded the NVIDIA module at this time.
    DriverLoaded(Instant),
    /// The kernel removed the NVIDIA module.
    DriverRemoved,
    /// A read found this version of the driver, or no driver.
    DriverSeen(Option<String>),
    /// A read found a status that the files of `[publish]` do not show yet.
    Publish(Arc<Status>),
    /// The files of `[publish]` need a new read, because a lease has begun or ended or another process has run a job.
    Outdated,
    /// A job has ended.
    JobEnded,
    /// The drift check is due now.
    Check,
}

/// The wakeups that the supervisor has not taken yet. Several of one kind count as the last of them.
#[derive(Default)]
pub struct Wakeups {
    flags: Mutex<Flags>,
    raised: Notify,
}

#[derive(Default)]
struct Flags {
    driver_loaded: Option<Instant>,
    driver_removed: bool,
    /// It is apart from `driver_version`, because a driver that went and came back has lost its instances.
    driver_absent: bool,
    driver_version: Option<String>,
    publish: Option<Arc<Status>>,
    outdated: bool,
    job_ended: bool,
    check: bool,
}

impl Wakeups {
    pub fn raise(&self, wakeup: Wakeup) {
        let mut flags = self.flags();
        match wakeup {
            Wakeup::DriverLoaded(time) => flags.driver_loaded = Some(time),
            Wakeup::DriverRemoved => flags.driver_removed = true,
            Wakeup::DriverSeen(version) => {
                flags.driver_absent |= version.is_none();
                flags.driver_version = version;
            }
            Wakeup::Publish(status) => flags.publish = Some(status),
            Wakeup::Outdated => flags.outdated = true,
            Wakeup::JobEnded => flags.job_ended = true,
            Wakeup::Check => flags.check = true,
        }
        self.raised.notify_one();
    }

    /// Waits for a wakeup, and takes it. Safe to drop and call again.
    pub async fn next(&self) -> Wakeup {
        loop {
            if let Some(wakeup) = self.take() {
                return wakeup;
            }
            self.raised.notified().await;
        }
    }

    /// Drops what earlier reads have said of the driver, once a job has read it anew.
    pub fn forget_driver_seen(&self) {
        let mut flags = self.flags();
        (flags.driver_absent, flags.driver_version) = (false, None);
    }

    /// Takes the most urgent wakeup. Those that readers can raise again and again come last.
    fn take(&self) -> Option<Wakeup> {
        use std::mem::take;
        let flags = &mut *self.flags();
        (take(&mut flags.job_ended).then_some(Wakeup::JobEnded))
            .or_else(|| take(&mut flags.driver_removed).then_some(Wakeup::DriverRemoved))
            .or_else(|| flags.driver_loaded.take().map(Wakeup::DriverLoaded))
            .or_else(|| take(&mut flags.driver_absent).then_some(Wakeup::DriverSeen(None)))
            .or_else(|| flags.driver_version.take().map(|version| Wakeup::DriverSeen(Some(version))))
            .or_else(|| take(&mut flags.check).then_some(Wakeup::Check))
            .or_else(|| flags.publish.take().map(Wakeup::Publish))
            .or_else(|| take(&mut flags.outdated).then_some(Wakeup::Outdated))
    }

    fn flags(&self) -> MutexGuard<'_, Flags> {
        self.flags.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_number_of_other_wakeups_loses_a_module_load_or_the_drivers_absence() {
        let wakeups = Wakeups::default();
        wakeups.raise(Wakeup::DriverSeen(None));
        (0..1000).for_each(|_| wakeups.raise(Wakeup::Check));
        wakeups.raise(Wakeup::DriverSeen(Some("580".to_owned())));
        wakeups.raise(Wakeup::DriverLoaded(Instant::now()));
        let taken: Vec<Wakeup> = std::iter::from_fn(|| wakeups.take()).collect();
        use Wakeup::*;
        assert!(matches!(taken[..], [DriverLoaded(_), DriverSeen(None), DriverSeen(Some(_)), Check]), "{taken:?}");
    }
}
