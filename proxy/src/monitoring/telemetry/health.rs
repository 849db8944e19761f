//! Whether the proxy is alive, keeps up, and has programmed each Service.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use crate::{model::ServiceKey, support::timer};

/// Longer than the engine ever waits for `nft`.
const LEAST_STALL: Duration = Duration::from_secs(120);

/// A handle on the proxy's health; clones share it.
#[derive(Clone, Debug)]
pub struct Health {
    timeout: Duration,
    stall: Duration,
    state: Arc<Mutex<HealthState>>,
}

#[derive(Debug, Default)]
struct HealthState {
    oldest_queued: Option<Instant>,
    last_synced: Option<SystemTime>,
    ready: bool,
    node_ineligible: bool,
    failure: Option<String>,
    /// When the engine began the step that it is in.
    busy_since: Option<Instant>,
    start_failed: bool,
    failing: HashSet<ServiceKey>,
}

/// The proxy's health at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HealthReport {
    /// No change has waited two sync periods. As in kube-proxy, true before the first sync; but not
    /// once that has failed.
    pub healthy: bool,
    /// The first full sync is done.
    pub ready: bool,
    /// Load balancers may send traffic to this node.
    pub node_eligible: bool,
    pub last_synced: Option<SystemTime>,
}

impl Health {
    pub fn new(sync_period: Duration) -> Self {
        let timeout = sync_period.saturating_mul(2);
        Self {
            timeout,
            stall: timer("STALL", timeout.max(LEAST_STALL)),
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

    pub(crate) fn set_start_failed(&self, failed: bool) {
        self.state().start_failed = failed;
    }

    pub(crate) fn has_start_failed(&self) -> bool {
        self.state().start_failed
    }

    /// The engine begins a step, or waits for work.
    pub(crate) fn set_busy(&self, busy: bool) {
        self.state().busy_since = busy.then(Instant::now);
    }

    /// False if the engine is stuck, which is all that a restart can cure.
    pub(crate) fn is_live(&self) -> bool {
        (self.state().busy_since).is_none_or(|since| since.elapsed() < self.stall)
    }

    /// The Services with a frontend that cannot be programmed.
    pub(crate) fn set_failing(&self, services: HashSet<ServiceKey>) {
        self.state().failing = services;
    }

    pub(crate) fn serves(&self, key: &ServiceKey) -> bool {
        self.is_live() && !self.state().failing.contains(key)
    }

    pub fn set_node_eligible(&self, eligible: bool) {
        self.state().node_ineligible = !eligible;
    }

    /// What cannot be written or read at present. Unlike [`HealthReport::healthy`], it tells at once.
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
        let is_live = self.is_live();
        let state = self.state();
        let overdue = |queued| now.saturating_duration_since(queued) >= self.timeout;
        HealthReport {
            healthy: is_live
                && !state.start_failed
                && (state.last_synced.is_none() || !state.oldest_queued.is_some_and(overdue)),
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
