//! Whether the proxy keeps up, by kube-proxy's rules.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant, SystemTime},
};

/// A handle on the proxy's health; clones share it.
#[derive(Clone, Debug)]
pub struct Health {
    timeout: Duration,
    state: Arc<Mutex<HealthState>>,
}

#[derive(Debug, Default)]
struct HealthState {
    oldest_queued: Option<Instant>,
    last_synced: Option<SystemTime>,
    ready: bool,
    node_ineligible: bool,
    failure: Option<String>,
}

/// The proxy's health at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HealthReport {
    /// No change has waited two sync periods. True before the first sync, so that a liveness
    /// probe does not kill a proxy that is still listing a large cluster.
    pub healthy: bool,
    /// The first full sync is done.
    pub ready: bool,
    /// Load balancers may send traffic to this node.
    pub node_eligible: bool,
    pub last_synced: Option<SystemTime>,
}

impl Health {
    pub fn new(sync_period: Duration) -> Self {
        Self {
            timeout: sync_period.saturating_mul(2),
            state: Arc::default(),
        }
    }

    /// A change is waiting to reach the kernel.
    pub fn queued(&self) {
        self.state().oldest_queued.get_or_insert_with(Instant::now);
    }

    /// Every queued change has reached the kernel.
    pub fn synced(&self) {
        let mut state = self.state();
        state.oldest_queued = None;
        state.last_synced = Some(SystemTime::now());
    }

    pub fn set_ready(&self, ready: bool) {
        self.state().ready = ready;
    }

    pub fn set_node_eligible(&self, eligible: bool) {
        self.state().node_ineligible = !eligible;
    }

    /// What the last sync could not do. Unlike [`HealthReport::healthy`], it tells at once.
    pub fn failure(&self) -> Option<String> {
        self.state().failure.clone()
    }

    pub fn set_failure(&self, failure: Option<String>) {
        self.state().failure = failure;
    }

    pub fn report(&self) -> HealthReport {
        self.report_at(Instant::now())
    }

    fn report_at(&self, now: Instant) -> HealthReport {
        let state = self.state();
        let overdue = |queued| now.saturating_duration_since(queued) >= self.timeout;
        HealthReport {
            healthy: state.last_synced.is_none() || !state.oldest_queued.is_some_and(overdue),
            ready: state.ready,
            node_eligible: !state.node_ineligible,
            last_synced: state.last_synced,
        }
    }

    fn state(&self) -> MutexGuard<'_, HealthState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_that_waits_two_periods_after_the_first_sync_is_unhealthy() {
        let health = Health::new(Duration::from_secs(300));
        let healthy_in = |seconds| {
            health
                .report_at(Instant::now() + Duration::from_secs(seconds))
                .healthy
        };
        health.queued();
        assert!(healthy_in(9999));
        health.synced();
        assert!(healthy_in(9999));
        health.queued();
        assert!(healthy_in(500));
        assert!(!healthy_in(600));
        health.synced();
        assert!(healthy_in(600));
    }
}
