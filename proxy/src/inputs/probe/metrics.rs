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

const MAX_EXPORTED: usize = 500;

type ProbeLabels = [(&'static str, &'static str); 2];

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Failing {
    backend: String,
    kind: &'static str,
    reason: &'static str,
}

#[derive(Default)]
pub struct ProbeMetrics {
    probes: Family<ProbeLabels, Counter>,
    transitions: Family<ProbeLabels, Counter>,
    targets: Family<ProbeLabels, Gauge>,
    failing: Family<Failing, Gauge>,
    /// How many targets `failing` holds; also keeps a series from going while it is counted.
    exported: Mutex<usize>,
}

impl ProbeMetrics {
    pub fn register(&self, registry: &mut Registry) {
        let help = "Probes run, by result: passing, or the reason for failure";
        registry.register("portway_probes", help, self.probes.clone());
        let help = "Changes of verdict, by the result that made them";
        registry.register("portway_probe_transitions", help, self.transitions.clone());
        let help = "Probed targets, by verdict";
        registry.register("portway_probe_targets", help, self.targets.clone());
        let help = format!("Probes that a backend fails, for at most {MAX_EXPORTED} targets");
        registry.register("portway_probe_failing", help, self.failing.clone());
    }

    pub fn meter(&self, target: &ProbeTarget) -> TargetMetrics<'_> {
        let meter = TargetMetrics {
            metrics: self,
            backend: target.address,
            kind: target.probe.kind.name(),
            verdict: "pending",
            exported: None,
        };
        meter.targets().inc();
        meter
    }
}

/// One target's part in the metrics, taken back when it is dropped. No cause means a pass.
pub struct TargetMetrics<'a> {
    metrics: &'a ProbeMetrics,
    backend: SocketAddr,
    kind: &'static str,
    verdict: &'static str,
    exported: Option<Failing>,
}

impl TargetMetrics<'_> {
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

    fn result(&self, cause: Option<Cause>) -> ProbeLabels {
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
        let ProbeMetrics {
            failing, exported, ..
        } = self.metrics;
        let mut exported = exported.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(labels) = self.exported.take() {
            *exported -= 1;
            let before = failing.get_or_create(&labels).dec();
            if before == 1 {
                failing.remove(&labels);
            }
        }
        if let Some(cause) = cause.filter(|_| *exported < MAX_EXPORTED) {
            let labels = Failing {
                backend: self.backend.to_string(),
                kind: self.kind,
                reason: cause.label(),
            };
            *exported += 1;
            failing.get_or_create(&labels).inc();
            self.exported = Some(labels);
        }
    }
}

impl Drop for TargetMetrics<'_> {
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
        let metrics = ProbeMetrics::default();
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
            MAX_EXPORTED
        );
        assert!(scrape().contains(r#"portway_probe_targets{kind="tcp",verdict="failing"} 600"#));
        drop(meters);
        assert!(!scrape().contains("portway_probe_failing{"));
        assert!(scrape().contains(r#"portway_probe_targets{kind="tcp",verdict="failing"} 0"#));
        assert!(scrape().contains(r#"transitions_total{kind="tcp",result="refused"} 600"#));
    }
}
