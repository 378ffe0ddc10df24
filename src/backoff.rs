//! The pauses between tries at something that announces no change. Each is twice the one before, up to a limit.

use std::time::{Duration, Instant};

/// A series of pauses, which may end at a deadline.
#[derive(Debug, Clone, Copy)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    tries: u32,
    deadline: Option<Instant>,
}

impl Backoff {
    /// The pauses for polling a lock, a process or the driver: from 2 ms to 1 s, for `limit` in all.
    pub fn new(limit: Duration) -> Self {
        Self::between(Duration::from_millis(2), Duration::from_secs(1)).within(limit)
    }

    /// Pauses from `first` to `longest`, with no deadline.
    pub const fn between(first: Duration, longest: Duration) -> Self {
        Self { first, longest, tries: 0, deadline: None }
    }

    /// Ends the series once `limit` has passed from now.
    pub fn within(self, limit: Duration) -> Self {
        Self { deadline: Instant::now().checked_add(limit), ..self }
    }

    /// The pause that follows `tries` earlier pauses, for a caller that keeps the count itself.
    pub fn after(&self, tries: u32) -> Duration {
        self.first.saturating_mul(2_u32.saturating_pow(tries)).min(self.longest)
    }

    /// The next pause, or `None` once the deadline has passed.
    pub fn next_pause(&mut self) -> Option<Duration> {
        let left = self.deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let pause = self.after(self.tries).min(left);
        self.tries = self.tries.saturating_add(1);
        (!left.is_zero()).then_some(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BACKOFF: Backoff = Backoff::between(Duration::from_secs(10), Duration::from_secs(1280));

    #[test]
    fn the_pause_doubles_up_to_the_longest() {
        assert_eq!(
            [0, 1, 2, 7, 8, u32::MAX].map(|tries| BACKOFF.after(tries).as_secs()),
            [10, 20, 40, 1280, 1280, 1280]
        );
    }

    #[test]
    fn no_pause_passes_the_deadline() {
        assert_eq!(BACKOFF.within(Duration::ZERO).next_pause(), None);
        assert!(BACKOFF.within(Duration::from_secs(9)).next_pause() <= Some(Duration::from_secs(9)));
        assert_eq!(BACKOFF.within(Duration::MAX).next_pause(), Some(Duration::from_secs(10)));
    }
}
