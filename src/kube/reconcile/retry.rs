//! What the agent remembers of its attempts at one request.

use std::time::Duration;

use tokio::time::Instant;

use super::verdict::Verdict;
use crate::backoff::Backoff;

/// The longest delay after a failure, in retry intervals. It is about 21 minutes by default.
const LONGEST_DELAY_INTERVALS: u32 = 128;

/// A random time around `delay`, so that the nodes of a fleet do not all come back at once.
pub fn jittered(delay: Duration) -> Duration {
    delay.mul_f64(0.5 + fastrand::f64())
}

/// What lets a failed request be tried again, apart from a new request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RetryAfter {
    Delay,
    /// A GPU was in use. If the plan names who uses it, the agent waits for that user in place of the delay.
    GpuIsFree,
    /// Only a reboot helps, so there is no retry while the daemon waits for one.
    Reboot,
}

#[derive(Debug)]
struct Failure {
    verdict: Verdict,
    retry_after: RetryAfter,
    retry_at: Instant,
}

/// The attempts at one target.
#[derive(Debug, Default)]
pub struct Attempts {
    digest: String,
    failures: u32,
    last_failure: Option<Failure>,
    /// Whether a job for this request has succeeded.
    pub succeeded: bool,
    /// Whether a job succeeded in the previous pass.
    pub just_succeeded: bool,
    /// Whether the attempt under way is for the saved layout, because the request cannot be met yet.
    pub restoring: bool,
    /// Whether the change has turned out to need a reboot, for which the node has to be drained.
    pub reboot_ahead: bool,
    /// How often the agent has found no free slot.
    pub slot_misses: u32,
}

impl Attempts {
    /// Forgets the earlier attempts if the request or the layout files have changed.
    pub fn reset_unless_for(&mut self, digest: &str) {
        if self.digest != digest {
            *self = Self { digest: digest.to_owned(), ..Self::default() };
        }
    }

    /// Notes a failure, and adds the time of the next attempt to its verdict.
    pub fn fail(&mut self, mut verdict: Verdict, retry_after: RetryAfter, interval: Duration) -> Verdict {
        self.failures = self.failures.saturating_add(1);
        (self.succeeded, self.reboot_ahead) = (false, false);
        let delay = Backoff::between(interval, interval * LONGEST_DELAY_INTERVALS).after(self.failures);
        if retry_after != RetryAfter::Reboot {
            verdict.message += &format!("; next attempt in {}", humantime::format_duration(delay));
            verdict.retry = Some(delay);
        }
        self.last_failure = Some(Failure { verdict: verdict.clone(), retry_after, retry_at: Instant::now() + delay });
        verdict
    }

    pub fn forget_failures(&mut self) {
        self.failures = 0;
        self.reboot_ahead = false;
        self.last_failure = None;
    }

    pub fn awaits_free_gpu(&self) -> bool {
        self.last_failure.as_ref().is_some_and(|failure| failure.retry_after == RetryAfter::GpuIsFree)
    }

    /// The verdict of the last failure, for as long as no new attempt is allowed.
    pub fn standing_failure(&self, reboot_pending: bool) -> Option<Verdict> {
        let failure = self.last_failure.as_ref()?;
        if failure.retry_after == RetryAfter::Reboot && reboot_pending {
            return Some(failure.verdict.clone());
        }
        let left = failure.retry_at.checked_duration_since(Instant::now())?;
        Some(failure.verdict.clone().retry_in(left))
    }
}
