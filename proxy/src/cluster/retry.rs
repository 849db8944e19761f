//! The pace of retries against the API server.

use std::{
    num::NonZeroU32,
    time::{Duration, Instant},
};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

use crate::support::{Backoff, jittered, timer};

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(15);
/// Only time without a failure resets the delay. A success does not: a server that lists and then
/// refuses every watch would otherwise be listed in a tight loop.
const FORGIVEN_AFTER: Duration = Duration::from_secs(10);

pub(super) fn backoff() -> Backoff {
    Backoff::new(FIRST, timer("API_LONGEST_RETRY", LONGEST))
}

/// Exponential backoff with jitter, so that a cluster's nodes do not come back in step.
pub struct Retry {
    backoff: Backoff,
    resumed: Instant,
    /// Bounds the rate of attempts whatever the pattern of failures.
    limiter: DefaultDirectRateLimiter,
}

impl Default for Retry {
    fn default() -> Self {
        let burst = NonZeroU32::MIN.saturating_add(4);
        Self {
            backoff: backoff(),
            resumed: Instant::now(),
            limiter: RateLimiter::direct(Quota::per_second(NonZeroU32::MIN).allow_burst(burst)),
        }
    }
}

impl Retry {
    /// Waits after a failure.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay(self.resumed.elapsed())).await;
        self.limiter.until_ready().await;
        self.resumed = Instant::now();
    }

    fn next_delay(&mut self, calm: Duration) -> Duration {
        if calm > FORGIVEN_AFTER + self.backoff.peek() {
            self.backoff.reset();
        }
        jittered(self.backoff.advance())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_with_jitter_up_to_a_cap_and_reset_after_calm() {
        let mut retry = Retry::default();
        let delays: Vec<_> = (0..12).map(|_| retry.next_delay(Duration::ZERO)).collect();
        for (attempt, delay) in delays.iter().enumerate() {
            let most = (FIRST * (1 << attempt)).min(LONGEST);
            assert!(
                (most / 2..=most).contains(delay),
                "attempt {attempt}: {delay:?}"
            );
        }
        assert_ne!(delays[10], delays[11]);
        assert!(retry.next_delay(Duration::from_secs(60)) <= FIRST);
    }
}
