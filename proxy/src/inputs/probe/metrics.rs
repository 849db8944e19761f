//! Probe metrics. Only failing backends get a series of their own, and only so many of them.

use std::{
    net::SocketAddr,
    sync::{Mutex, PoisonError},
};

use prometheus_client::{
    encoding::EncodeLabelSet,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use super::failure::Cause;
use crate::model::ProbeTarget;

const MAX_LISTED: usize = 500;

type Labels = [(&'static str, &'static str); 2];

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Failing {
    backend: String,
    kind: &'static str,
    reason: &'static str,
}

#[derive(Default)]
pub struct Metrics {
    probes: Family<Labels, Counter>,
    transitions: Family<Labels, Counter>,
    targets: Family<Labels, Gauge>,
    failing: Family<Failing, Gauge>,
    /// How many targets `failing` holds; also keeps a series from going while it is counted.
    listed: Mutex<usize>,
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        let help = "Probes run, by result: passing, or the reason for failure";
        registry.register("portway_probes", help, self.probes.clone());
        let help = "Changes of verdict, by the result that made them";
        registry.register("portway_probe_transitions", help, self.transitions.clone());
        let help = "Probed targets, by verdict";
        registry.register("portway_probe_targets", help, self.targets.clone());
        let help = format!("Probes that a backend fails, for at most {MAX_LISTED} targets");
        registry.register("portway_probe_failing", help, self.failing.clone());
    }

    pub fn meter(&self, target: &ProbeTarget) -> Meter<'_> {
        let meter = Meter {
            metrics: self,
            backend: target.address,
            kind: target.probe.kind.name(),
            verdict: "pending",
            listed: None,
        };
        meter.targets().inc();
        meter
    }
}

/// One target's part in the metrics, taken back when it is dropped. No cause means a pass.
pub struct Meter<'a> {
    metrics: &'a Metrics,
    backend: SocketAddr,
    kind: &'static str,
    verdict: &'static str,
    listed: Option<Failing>,
}

impl Meter<'_> {
    pub fn count(&self, cause: Option<Cause>) {
        self.metrics.probes.get_or_create(&self.result(cause)).inc();
    }

    pub fn turn(&mut self, cause: Option<Cause>) {
        self.metrics
            .transitions
            .get_or_create(&self.result(cause))
            .inc();
        self.targets().dec();
        self.verdict = cause.map_or("passing", |_| "failing");
        self.targets().inc();
        self.list(cause);
    }

    fn result(&self, cause: Option<Cause>) -> Labels {
        [
            ("kind", self.kind),
            ("result", cause.map_or("passing", Cause::label)),
        ]
    }

    fn targets(&self) -> Gauge {
        let labels = [("kind", self.kind), ("verdict", self.verdict)];
        self.metrics.targets.get_or_create(&labels).clone()
    }

    /// Gives the target's series this reason, or removes it.
    pub fn list(&mut self, cause: Option<Cause>) {
        let Metrics {
            failing, listed, ..
        } = self.metrics;
        let mut listed = listed.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(labels) = self.listed.take() {
            *listed -= 1;
            let before = failing.get_or_create(&labels).dec();
            if before == 1 {
                failing.remove(&labels);
            }
        }
        if let Some(cause) = cause.filter(|_| *listed < MAX_LISTED) {
            let labels = Failing {
                backend: self.backend.to_string(),
                kind: self.kind,
                reason: cause.label(),
            };
            *listed += 1;
            failing.get_or_create(&labels).inc();
            self.listed = Some(labels);
        }
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        self.targets().dec();
        self.list(None);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::model::{Exchange, Probe, ProbeKind};

    #[test]
    fn series_are_bounded_and_leave_with_their_targets() {
        let metrics = Metrics::default();
        let mut registry = Registry::default();
        metrics.register(&mut registry);
        let scrape = || {
            let mut text = String::new();
            prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
            text
        };
        let probe = Arc::new(Probe::new(ProbeKind::Tcp(Exchange::default())));
        let fail = |port| {
            let address = ([127, 0, 0, 1], port).into();
            let mut meter = metrics.meter(&ProbeTarget {
                address,
                probe: probe.clone(),
            });
            meter.turn(Some(Cause::Refused));
            meter
        };
        let meters: Vec<_> = (1..=600).map(fail).collect();
        assert_eq!(
            scrape().matches("portway_probe_failing{").count(),
            MAX_LISTED
        );
        assert!(scrape().contains(r#"portway_probe_targets{kind="tcp",verdict="failing"} 600"#));
        drop(meters);
        assert!(!scrape().contains("portway_probe_failing{"));
        assert!(scrape().contains(r#"portway_probe_targets{kind="tcp",verdict="failing"} 0"#));
        assert!(scrape().contains(r#"transitions_total{kind="tcp",result="refused"} 600"#));
    }
}
