//! What all probes together may cost the node.

use std::{num::NonZeroU32, time::Duration};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter, clock::Clock};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::failure::Failure;
use crate::support::descriptors::{Budget, Permit, Share};

const PER_SECOND: NonZeroU32 = NonZeroU32::new(2500).unwrap();
const BURST: NonZeroU32 = NonZeroU32::new(250).unwrap();
/// Waking the process costs more than a probe does, so probes that are due together start together.
const BATCH: Duration = Duration::from_millis(25);
/// At the usual intervals, a few hundredths of one make for fewer and larger batches.
const LONG_BATCH: Duration = Duration::from_millis(100);
const LONG_INTERVAL: Duration = Duration::from_secs(2);

pub struct Limits {
    /// Locked so that waiters queue in order, instead of all waking for each free place.
    rate: Mutex<DefaultDirectRateLimiter>,
    sockets: Budget,
    complaints: DefaultDirectRateLimiter,
    epoch: Instant,
}

impl Limits {
    pub fn for_process() -> Self {
        let sockets = Share::PROBES.size();
        Self::new(Quota::per_second(PER_SECOND).allow_burst(BURST), sockets)
    }

    fn new(quota: Quota, sockets: usize) -> Self {
        Self {
            rate: Mutex::new(RateLimiter::direct(quota)),
            sockets: Budget::with_places(Share::PROBES, sockets),
            complaints: RateLimiter::direct(Quota::per_minute(NonZeroU32::MIN)),
            epoch: Instant::now(),
        }
    }

    /// Waits until a probe may start. The place stands for its socket.
    pub async fn admit(&self) -> Permit {
        let place = self.sockets.take("others wait their turn").await;
        let rate = self.rate.lock().await;
        while let Err(refusal) = rate.check() {
            sleep(refusal.wait_time_from(rate.clock().now()).max(BATCH)).await;
        }
        place
    }

    /// The start of the batch that is nearest to `due`.
    pub fn batched(&self, due: Instant, interval: Duration) -> Instant {
        let batch = if interval < LONG_INTERVAL {
            BATCH
        } else {
            LONG_BATCH
        };
        let latest = due + batch / 2;
        let late = latest.duration_since(self.epoch).as_nanos() % batch.as_nanos();
        latest - Duration::from_nanos(late as u64)
    }

    /// A shortage on the node hits every target at once; one line a minute says enough.
    pub fn complain(&self, failure: &Failure) {
        if self.complaints.check().is_ok() {
            let error = &failure.detail;
            tracing::warn!(error, "this node cannot probe; verdicts stay as they are");
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_probe_waits_for_a_socket_and_for_the_rate() {
        let limits = Limits::new(Quota::per_hour(NonZeroU32::new(2).unwrap()), 1);
        let first = limits.admit().await;
        assert!(limits.admit().now_or_never().is_none(), "no socket is free");
        drop(first);
        assert!(limits.admit().now_or_never().is_some());
        assert!(limits.admit().now_or_never().is_none(), "the rate is spent");
    }
}
