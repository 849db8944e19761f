//! The metrics that the engine itself feeds.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    time::{Duration, Instant},
};

use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder},
    metrics::{
        MetricType,
        counter::Counter,
        family::Family as Labelled,
        gauge::{ConstGauge, Gauge},
    },
};

use crate::{
    cluster::Api,
    desired::plan::ServicePlan,
    model::{ClaimKind, Family, ServiceKey, TrafficPolicy},
    monitoring::telemetry::{Metrics, SyncKind, TrafficOrigin},
    node::reconciler::{Summary, SyncReport},
};

/// A port under policy Local with no backend here: whether the policy is the external one, and its family.
type NoLocalEndpoints = (bool, Family);

pub(super) struct Gauges {
    pub metrics: Metrics,
    repairs: Labelled<[(&'static str, &'static str); 1], Counter>,
    failures: Counter,
    frontends: Labelled<[(&'static str, &'static str); 1], Gauge>,
    /// The first sync since the node was last in step.
    unfinished: Option<(SyncKind, Duration)>,
    without_local: HashMap<ServiceKey, Vec<NoLocalEndpoints>>,
    totals: BTreeMap<NoLocalEndpoints, usize>,
}

/// Read at each scrape, since the engine may be stuck.
struct DataAge {
    api: Option<Api>,
    started: Instant,
}

impl EncodeMetric for DataAge {
    fn encode(&self, encoder: MetricEncoder) -> fmt::Result {
        let age = |api: &Api| api.last_contact().unwrap_or(self.started).elapsed();
        let age = self.api.as_ref().map(age).unwrap_or_default();
        ConstGauge::new(age.as_secs_f64()).encode(encoder)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Gauge
    }
}

impl fmt::Debug for DataAge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataAge").finish_non_exhaustive()
    }
}

impl Gauges {
    pub fn new(metrics: Metrics, api: Option<Api>) -> Self {
        let totals = [false, true]
            .into_iter()
            .flat_map(|external| Family::ALL.map(|family| ((external, family), 0)));
        let gauges = Self {
            metrics,
            repairs: Labelled::default(),
            failures: Counter::default(),
            frontends: Labelled::default(),
            unfinished: None,
            without_local: HashMap::new(),
            totals: totals.collect(),
        };
        gauges.metrics.register(|registry| {
            registry.register(
                "portway_repairs",
                "Kernel entries found changed by another program",
                gauges.repairs.clone(),
            );
            registry.register(
                "portway_kernel_failures",
                "Reads and writes of kernel state that failed",
                gauges.failures.clone(),
            );
            registry.register(
                "portway_frontends",
                "Frontends by whether the kernel has them as it should",
                gauges.frontends.clone(),
            );
            registry.register(
                "portway_api_data_age_seconds",
                "Time since the stalest watch heard from the API server",
                DataAge {
                    api,
                    started: Instant::now(),
                },
            );
        });
        gauges.record(&SyncReport::default());
        gauges.count_frontends(&Summary::default());
        gauges
    }

    pub fn record(&self, report: &SyncReport) {
        let repairs = report.repairs;
        for (kind, count) in [
            ("nftables", repairs.nftables),
            ("routes", repairs.routes),
            ("ipvs", repairs.ipvs),
        ] {
            self.repairs
                .get_or_create(&[("kind", kind)])
                .inc_by(count as u64);
        }
        self.failures.inc_by(report.failures as u64);
        if report.has_table_failure() {
            self.metrics.nftables_sync_failed();
        }
    }

    pub fn count_frontends(&self, summary: &Summary) {
        for (state, count) in [
            ("programmed", summary.programmed),
            ("pending", summary.pending),
            ("failed", summary.failed),
        ] {
            let gauge = self.frontends.get_or_create(&[("state", state)]);
            gauge.set(count.try_into().unwrap_or(i64::MAX));
        }
    }

    /// A sync counts only once the node is in step.
    pub fn count_sync(&mut self, sync: Option<(SyncKind, Duration)>, is_in_step: bool) {
        self.unfinished = self.unfinished.or(sync);
        if let Some((kind, took)) = self.unfinished.take_if(|_| is_in_step) {
            self.metrics.synced(kind, took);
        }
    }

    pub fn count_no_local_endpoints(&mut self, key: &ServiceKey, plan: &ServicePlan) {
        let mut without_local = Vec::new();
        for port in &plan.ports {
            if port.has_backends(TrafficPolicy::Local) || !port.has_backends(TrafficPolicy::Cluster)
            {
                continue;
            }
            for external in [false, true] {
                let applies = |kind: ClaimKind, policy| {
                    kind.is_external() == external && policy == TrafficPolicy::Local
                };
                without_local.extend(
                    port.fronts
                        .iter()
                        .any(|frontend| applies(frontend.kind, frontend.policy))
                        .then_some((external, port.family)),
                );
            }
        }
        for kind in self.without_local.remove(key).unwrap_or_default() {
            self.totals.entry(kind).and_modify(|total| *total -= 1);
        }
        for kind in &without_local {
            *self.totals.entry(*kind).or_default() += 1;
        }
        if !without_local.is_empty() {
            self.without_local.insert(key.clone(), without_local);
        }
    }

    pub fn publish_no_local_endpoints(&self) {
        for ((external, family), total) in &self.totals {
            let traffic = if *external {
                TrafficOrigin::External
            } else {
                TrafficOrigin::Internal
            };
            self.metrics
                .set_no_local_endpoints(traffic, *family, *total);
        }
    }
}
