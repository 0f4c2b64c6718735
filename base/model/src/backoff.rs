//! Delays that double after each failed try, up to a limit.

use std::ops::Add;
use std::time::Duration;

/// Exponential backoff. It reads no clock, so it works with the emulator's time as well as with the real one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    current: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Backoff {
        Backoff { first, longest, current: Duration::ZERO }
    }

    /// Returns `first`, and on each later call twice as much as before, up to `longest`.
    pub fn next_delay(&mut self) -> Duration {
        self.current = self.current.saturating_mul(2).clamp(self.first, self.longest);
        self.current
    }

    /// Advances to the next delay, and returns the time at which that delay ends.
    pub fn schedule<T: Add<Duration, Output = T>>(&mut self, now: T) -> T {
        now + self.next_delay()
    }

    /// The delay that was last returned, or zero if there has been none since the last reset.
    pub fn current(&self) -> Duration {
        self.current
    }

    /// Starts again from `first`.
    pub fn reset(&mut self) {
        self.current = Duration::ZERO;
    }

    /// Skips to `longest`, until the next reset.
    pub fn saturate(&mut self) {
        self.current = self.longest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::Time;

    #[test]
    fn delays_double_up_to_the_limit_and_start_again_after_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        assert_eq!([(); 5].map(|()| backoff.next_delay().as_secs()), [1, 2, 4, 5, 5]);

        backoff.reset();
        assert_eq!(backoff.current(), Duration::ZERO);
        assert_eq!(backoff.schedule(Time::from_micros(7)), Time::from_micros(1_000_007));

        backoff.saturate();
        assert_eq!(backoff.next_delay(), Duration::from_secs(5));
    }
}
