//! kube-proxy's metrics, with its names, labels and buckets.

use std::{
    borrow::Cow,
    fmt,
    sync::{Arc, PoisonError, RwLock, atomic::AtomicU64},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use prometheus_client::{
    encoding::prometheus_text,
    metrics::{
        counter::Counter,
        family::Family as Labelled,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use super::{process::Process, scrape::Scrapes};
use crate::model::Family;

type Labels<const N: usize> = [(&'static str, &'static str); N];
type PerFamily<M> = Labelled<Labels<1>, M>;
type Timestamp = Gauge<f64, AtomicU64>;
type ByCode = Labelled<[(&'static str, u16); 1], Counter>;

/// A handle on the process's metrics; clones share them.
#[derive(Clone, Debug)]
pub struct Metrics(Arc<Inner>, pub(super) Scrapes);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncKind {
    Full,
    Partial,
}

/// Which of a Service's two traffic policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrafficOrigin {
    Internal,
    External,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HealthEndpoint {
    Healthz,
    Livez,
}

#[derive(Debug)]
struct Inner {
    started: SystemTime,
    sync: PerFamily<Histogram>,
    full_sync: PerFamily<Histogram>,
    partial_sync: PerFamily<Histogram>,
    programming: PerFamily<Histogram>,
    last_synced: PerFamily<Timestamp>,
    last_queued: PerFamily<Timestamp>,
    service_changes: Counter,
    services_pending: Gauge,
    endpoint_changes: Counter,
    endpoints_pending: Gauge,
    no_local_endpoints: Labelled<Labels<2>, Gauge>,
    nftables_failures: PerFamily<Counter>,
    conntrack_sync: PerFamily<Histogram>,
    conntrack_deleted: PerFamily<Counter>,
    healthz: ByCode,
    livez: ByCode,
    registry: RwLock<Registry>,
}

impl Metrics {
    pub fn new() -> Self {
        let started = SystemTime::now();
        let mut registry = Registry::default();
        registry.register_collector(Box::new(Process { started }));
        let build =
            add::<Labelled<Labels<1>, Gauge>>(&mut registry, "portway_build_info", "Always 1");
        build
            .get_or_create(&[("version", env!("CARGO_PKG_VERSION"))])
            .set(1);

        let r = registry.sub_registry_with_prefix("kubeproxy");
        let inner = Inner {
            started,
            sync: histogram(
                r,
                "sync_proxy_rules_duration_seconds",
                "Time that a sync took",
                sync_buckets,
            ),
            full_sync: histogram(
                r,
                "sync_full_proxy_rules_duration_seconds",
                "Time that a full sync took",
                sync_buckets,
            ),
            partial_sync: histogram(
                r,
                "sync_partial_proxy_rules_duration_seconds",
                "Time that a sync of changes took",
                sync_buckets,
            ),
            programming: histogram(
                r,
                "network_programming_duration_seconds",
                "Time from a pod's or Service's change to the kernel's",
                programming_buckets,
            ),
            last_synced: add(
                r,
                "sync_proxy_rules_last_timestamp_seconds",
                "When a sync last succeeded",
            ),
            last_queued: add(
                r,
                "sync_proxy_rules_last_queued_timestamp_seconds",
                "When a sync was last asked for",
            ),
            service_changes: add(
                r,
                "sync_proxy_rules_service_changes",
                "Service changes seen",
            ),
            services_pending: add(
                r,
                "sync_proxy_rules_service_changes_pending",
                "Service changes not yet synced",
            ),
            endpoint_changes: add(
                r,
                "sync_proxy_rules_endpoint_changes",
                "EndpointSlice changes seen",
            ),
            endpoints_pending: add(
                r,
                "sync_proxy_rules_endpoint_changes_pending",
                "EndpointSlice changes not yet synced",
            ),
            no_local_endpoints: add(
                r,
                "sync_proxy_rules_no_local_endpoints_total",
                "Service ports with policy Local and no local endpoint",
            ),
            nftables_failures: add(
                r,
                "sync_proxy_rules_nftables_sync_failures",
                "Failed nftables transactions",
            ),
            conntrack_sync: histogram(
                r,
                "conntrack_reconciler_sync_duration_seconds",
                "Time that removing stale flows took",
                sync_buckets,
            ),
            conntrack_deleted: add(
                r,
                "conntrack_reconciler_deleted_entries",
                "Stale flows removed",
            ),
            healthz: add(r, "proxy_healthz", "Answers to /healthz"),
            livez: add(r, "proxy_livez", "Answers to /livez"),
            registry: RwLock::new(registry),
        };
        let metrics = Self(Arc::new(inner), Scrapes::default());
        // A series that first appears at 1 hides that increase from `rate`.
        for family in Family::ALL {
            metrics
                .0
                .nftables_failures
                .get_or_create(&label(family))
                .inc_by(0);
            metrics
                .0
                .conntrack_deleted
                .get_or_create(&label(family))
                .inc_by(0);
            metrics.set_no_local_endpoints(TrafficOrigin::Internal, family, 0);
            metrics.set_no_local_endpoints(TrafficOrigin::External, family, 0);
        }
        metrics
    }

    /// Lets another module add its own metrics or collectors.
    pub fn register<T>(&self, add: impl FnOnce(&mut Registry) -> T) -> T {
        add(&mut self
            .0
            .registry
            .write()
            .unwrap_or_else(PoisonError::into_inner))
    }

    /// Everything, in Prometheus' classic text format.
    pub fn encode(&self) -> Result<String, fmt::Error> {
        let mut text = String::new();
        let registry = self
            .0
            .registry
            .read()
            .unwrap_or_else(PoisonError::into_inner);
        prometheus_text::encode(&mut text, &registry)?;
        Ok(text.split_inclusive('\n').map(respell_bound).collect())
    }

    pub fn service_changed(&self) {
        self.0.service_changes.inc();
        self.0.services_pending.inc();
    }

    pub fn endpoints_changed(&self) {
        self.0.endpoint_changes.inc();
        self.0.endpoints_pending.inc();
    }

    pub fn sync_queued(&self) {
        stamp(&self.0.last_queued);
    }

    /// A sync succeeded, so nothing is pending.
    pub fn synced(&self, kind: SyncKind, took: Duration) {
        let of_kind = match kind {
            SyncKind::Full => &self.0.full_sync,
            SyncKind::Partial => &self.0.partial_sync,
        };
        observe(of_kind, took);
        observe(&self.0.sync, took);
        stamp(&self.0.last_synced);
        self.0.services_pending.set(0);
        self.0.endpoints_pending.set(0);
    }

    /// A slice's change has reached the kernel. One from before this process says nothing of it.
    pub fn programmed(&self, triggered: SystemTime) {
        if triggered >= self.0.started {
            observe(&self.0.programming, triggered.elapsed().unwrap_or_default());
        }
    }

    pub fn set_no_local_endpoints(&self, traffic: TrafficOrigin, family: Family, ports: usize) {
        let policy = match traffic {
            TrafficOrigin::Internal => "internal",
            TrafficOrigin::External => "external",
        };
        let [family] = label(family);
        let gauge = self
            .0
            .no_local_endpoints
            .get_or_create(&[family, ("traffic_policy", policy)]);
        gauge.set(ports.try_into().unwrap_or(i64::MAX));
    }

    pub fn nftables_sync_failed(&self) {
        for family in Family::ALL {
            self.0.nftables_failures.get_or_create(&label(family)).inc();
        }
    }

    pub fn conntrack_cleaned(&self, family: Family, took: Duration, deleted: u64) {
        self.0
            .conntrack_sync
            .get_or_create(&label(family))
            .observe(took.as_secs_f64());
        self.0
            .conntrack_deleted
            .get_or_create(&label(family))
            .inc_by(deleted);
    }

    pub fn health_answered(&self, endpoint: HealthEndpoint, code: u16) {
        let answers = match endpoint {
            HealthEndpoint::Healthz => &self.0.healthz,
            HealthEndpoint::Livez => &self.0.livez,
        };
        answers.get_or_create(&[("code", code)]).inc();
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new()
    }
}

/// Go writes `le="1"`, not `le="1.0"`. Before version 3, Prometheus takes those for two buckets,
/// which would break quantiles over a cluster that runs both proxies.
fn respell_bound(line: &str) -> Cow<'_, str> {
    let whole = line.rsplit_once(".0\"} ").filter(|(head, _)| {
        head.rsplit_once('"')
            .is_some_and(|(label, _)| label.ends_with(",le="))
    });
    whole.map_or(line.into(), |(head, count)| {
        format!("{head}\"}} {count}").into()
    })
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

fn histogram(
    registry: &mut Registry,
    name: &str,
    help: &str,
    buckets: fn() -> Histogram,
) -> PerFamily<Histogram> {
    let metric = Labelled::new_with_constructor(buckets);
    for family in Family::ALL {
        metric.get_or_create_owned(&label(family));
    }
    registry.register(name, help, metric.clone());
    metric
}

fn sync_buckets() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 15))
}

fn programming_buckets() -> Histogram {
    let seconds = (1..60)
        .chain((60..120).step_by(5))
        .chain((120..=300).step_by(30));
    Histogram::new([0.0, 0.25, 0.5].into_iter().chain(seconds.map(f64::from)))
}

fn label(family: Family) -> Labels<1> {
    match family {
        Family::V4 => [("ip_family", "IPv4")],
        Family::V6 => [("ip_family", "IPv6")],
    }
}

/// One sync serves both families, so it counts under both labels.
fn observe(histogram: &PerFamily<Histogram>, time: Duration) {
    for family in Family::ALL {
        histogram
            .get_or_create(&label(family))
            .observe(time.as_secs_f64());
    }
}

fn stamp(gauge: &PerFamily<Timestamp>) {
    for family in Family::ALL {
        gauge
            .get_or_create(&label(family))
            .set(unix_seconds(SystemTime::now()));
    }
}

pub(super) fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs_f64()
}

#[cfg(test)]
mod tests;
