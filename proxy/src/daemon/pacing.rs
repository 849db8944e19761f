//! Paces resyncs and retries. Changes are never paced: those that arrive during a sync share the next.

use std::{num::NonZeroU32, time::Duration};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter, clock::Clock};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::support::{Backoff, jittered};

/// Enough for one fault to be repaired at once, and too few for a fight to cost much.
const RESYNCS_PER_SECOND: NonZeroU32 = NonZeroU32::new(4).unwrap();
const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(10);

pub(super) struct Pacing {
    limiter: DefaultDirectRateLimiter,
    backoff: Backoff,
    /// When the kernel should next be read again.
    due: Option<Instant>,
}

impl Pacing {
    pub fn new() -> Self {
        Self {
            limiter: RateLimiter::direct(Quota::per_second(RESYNCS_PER_SECOND)),
            backoff: Backoff::new(FIRST_RETRY, SLOWEST_RETRY),
            due: None,
        }
    }

    pub fn request(&mut self, delay: Duration) {
        let due = Instant::now() + delay;
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    pub fn failed(&mut self) {
        let delay = jittered(self.backoff.advance());
        self.request(delay);
    }

    pub fn succeeded(&mut self) {
        self.backoff.reset();
    }

    /// Resolves when a resync is due and allowed. Safe to cancel.
    pub async fn next(&mut self) {
        loop {
            match self.due {
                None => std::future::pending().await,
                Some(due) if due > Instant::now() => tokio::time::sleep_until(due).await,
                Some(_) => {}
            }
            let wait = self
                .limiter
                .check()
                .err()
                .map(|not_until| not_until.wait_time_from(self.limiter.clock().now()));
            self.due = wait.map(|wait| Instant::now() + wait);
            if self.due.is_none() {
                return;
            }
        }
    }
}

pub(super) fn ticker(period: Duration) -> Interval {
    let mut ticker = tokio::time::interval_at(Instant::now() + period, period);
    ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticker
}
