//! Exponential backoff.

use std::time::Duration;

/// A delay that doubles each time it is taken, up to a limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            next: first,
        }
    }

    /// The delay that [`Self::advance`] will give next.
    pub fn peek(&self) -> Duration {
        self.next
    }

    /// Gives the current delay, and doubles the next.
    pub fn advance(&mut self) -> Duration {
        let delay = self.next;
        self.next = delay.saturating_mul(2).min(self.longest);
        delay
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

/// From half of `delay` to all of it, so that a cluster's nodes do not act in step.
pub(crate) fn jittered(delay: Duration) -> Duration {
    delay.mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit_until_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        assert_eq!(
            [(); 5].map(|()| backoff.advance().as_secs()),
            [1, 2, 4, 5, 5]
        );
        backoff.reset();
        assert_eq!(backoff.peek().as_secs(), 1);
    }
}
