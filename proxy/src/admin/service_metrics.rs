//! Per-Service traffic metrics, read from the kernel when Prometheus asks.
//!
//! A Service gets its series with its first connection on this node and keeps them until it is
//! deleted, so most nodes export few, and reaching the limit never makes series come and go.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
};

use crate::{
    admin::{
        EngineHandle,
        inspect::traffic::{Counts, Meter},
    },
    model::{DataPath, Name, ServiceKey, Socket},
    monitoring::telemetry::Metrics,
    support::supervisor::Essential,
};

/// How many look-ups the engine does in one turn.
const BATCH: usize = 1024;
/// Scrapes get the last reading for this many times as long as it took, so they cannot make it a hog.
const REST_FACTOR: u32 = 10;
const SHORTEST_REST: Duration = Duration::from_secs(1);

pub fn start(metrics: &Metrics, engine: EngineHandle, path: DataPath, limit: usize) {
    let exported = Exported::default();
    metrics.register(|registry| registry.register_collector(Box::new(exported.clone())));
    let mut scrapes = metrics.scrapes();
    let task = async move {
        let (mut totals, mut next_reading) = (BTreeMap::new(), Instant::now());
        // Dropping a scrape lets it go on.
        while let Some(_scrape) = scrapes.recv().await {
            let start = Instant::now();
            if start < next_reading {
                continue;
            }
            match update(&mut totals, &engine, path, limit).await {
                Ok(omitted) => exported.set(&totals, omitted),
                Err(error) => tracing::warn!("cannot read per-Service metrics: {error:#}"),
            }
            next_reading = Instant::now() + SHORTEST_REST.max(start.elapsed() * REST_FACTOR);
        }
    };
    Essential::spawn("the reader of per-Service metrics", task).detach();
}

/// One Service's figures. Its totals only grow, though its frontends come, go and are made anew.
#[derive(Debug, Default)]
struct ServiceTotals {
    open: u64,
    total: Option<Counts>,
    last: HashMap<Socket, Counts>,
}

impl ServiceTotals {
    fn record(&mut self, readings: HashMap<Socket, Counts>) {
        for (frontend, now) in &readings {
            let before = self.last.get(frontend).copied().unwrap_or_default();
            let restarted = now.combine(before, u64::min) != before;
            let growth = now.combine(before, |now, before| {
                now - if restarted { 0 } else { before }
            });
            let total = self.total.unwrap_or_default();
            self.total = Some(total.combine(growth, u64::saturating_add));
        }
        self.last = readings;
    }
}

/// Returns how many Services have had traffic and find no place.
async fn update(
    totals: &mut BTreeMap<ServiceKey, ServiceTotals>,
    engine: &EngineHandle,
    path: DataPath,
    limit: usize,
) -> anyhow::Result<usize> {
    let mut meter = Meter::open(path).await?;
    let mut newcomers = BTreeSet::new();
    for batch in meter.used().await?.chunks(BATCH).map(<[_]>::to_vec) {
        let owners = engine.read(move |_, reconciler| -> Vec<_> {
            let owners = batch
                .iter()
                .filter_map(|frontend| reconciler.owner(*frontend));
            owners.cloned().collect()
        });
        newcomers.extend(
            owners
                .await?
                .into_iter()
                .filter(|key| !totals.contains_key(key)),
        );
    }
    let room = limit.saturating_sub(totals.len());
    let omitted = newcomers.len().saturating_sub(room);
    totals.extend((newcomers.into_iter().take(room)).map(|key| (key, ServiceTotals::default())));

    let keys: Vec<_> = totals.keys().cloned().collect();
    for batch in keys.chunks(BATCH).map(<[_]>::to_vec) {
        let services = engine.read(move |_, reconciler| -> Vec<_> {
            let with_frontends = |key| (reconciler.fronts_of(&key).to_vec(), key);
            batch.into_iter().map(with_frontends).collect()
        });
        for (frontends, key) in services.await? {
            let Some(service) = totals.get_mut(&key).filter(|_| !frontends.is_empty()) else {
                totals.remove(&key);
                continue;
            };
            let (mut open, mut readings) = (0, HashMap::new());
            for frontend in frontends {
                let (traffic, _) = meter.read(frontend).await?;
                open += traffic.open;
                readings.extend(traffic.total.map(|total| (frontend, total)));
            }
            service.open = open;
            service.record(readings);
        }
    }
    Ok(omitted)
}

#[derive(Clone, Debug, Default)]
struct Exported(Arc<Mutex<Snapshot>>);

#[derive(Debug, Default)]
struct Snapshot {
    /// By namespace and name, so a Service and an import of one name count together.
    services: BTreeMap<(Name, Name), (u64, Option<Counts>)>,
    omitted: usize,
}

impl Exported {
    fn set(&self, totals: &BTreeMap<ServiceKey, ServiceTotals>, omitted: usize) {
        let mut services = BTreeMap::<_, (u64, Option<Counts>)>::new();
        for (key, service) in totals {
            let name = (key.namespace.clone(), key.name.clone());
            let (open, total) = services.entry(name).or_default();
            *open += service.open;
            let both = total.iter().chain(&service.total).copied();
            *total = both.reduce(|a, b| a.combine(b, u64::saturating_add));
        }
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Snapshot { services, omitted };
    }
}

type ReadCounter = fn(&Counts) -> u64;

const COUNTERS: [(&str, &str, ReadCounter); 5] = [
    (
        "connections",
        "Connections and UDP flows begun.",
        |counts| counts.connections,
    ),
    ("received_packets", "Packets from clients.", |counts| {
        counts.packets_in
    }),
    ("sent_packets", "Packets to clients.", |counts| {
        counts.packets_out
    }),
    ("received_bytes", "Bytes from clients.", |counts| {
        counts.bytes_in
    }),
    ("sent_bytes", "Bytes to clients.", |counts| counts.bytes_out),
];

impl Collector for Exported {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let snapshot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let services = || {
            (snapshot.services.iter()).map(|((namespace, name), (open, total))| {
                // Prometheus gives every series of a pod the pod's own `namespace` and `service`.
                let labels = [
                    ("service_namespace", label(namespace)),
                    ("service_name", label(name)),
                ];
                (labels, *open, total)
            })
        };
        let gauge = MetricType::Gauge;
        let help = "Services with traffic that --service-metrics-limit leaves without series.";
        let metric =
            encoder.encode_descriptor("portway_service_metrics_omitted", help, None, gauge);
        ConstGauge::new(snapshot.omitted as f64).encode(metric?)?;

        let (name, help) = (
            "portway_service_open_connections",
            "Open connections and UDP flows.",
        );
        let mut metric = encoder.encode_descriptor(name, help, None, gauge)?;
        for (labels, open, _) in services() {
            ConstGauge::new(open as f64).encode(metric.encode_family(&labels)?)?;
        }
        if services().all(|(.., total)| total.is_none()) {
            return Ok(());
        }
        for (name, help, read) in COUNTERS {
            let name = format!("portway_service_{name}");
            let mut metric = encoder.encode_descriptor(&name, help, None, MetricType::Counter)?;
            for (labels, _, total) in services() {
                let value = total.as_ref().map_or(0, read);
                ConstCounter::new(value).encode(metric.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}

/// Names from files are not validated as the API server's are.
fn label(name: &str) -> String {
    name.replace(|c: char| c.is_control() || c == '"' || c == '\\', "_")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Protocol;

    #[test]
    fn totals_survive_a_frontend_that_goes_or_starts_again() {
        let mut service = ServiceTotals::default();
        for (readings, expected) in [
            (&[(1, 10), (2, 5)][..], 15),
            (&[(1, 12)], 17),
            (&[(1, 3)], 20),
            (&[(1, 3), (2, 1)], 21),
        ] {
            let reading = |&(port, connections)| {
                let counts = Counts {
                    connections,
                    ..Counts::default()
                };
                (
                    Socket::new([10, 0, 0, 1].into(), port, Protocol::Tcp),
                    counts,
                )
            };
            service.record(readings.iter().map(reading).collect());
            assert_eq!(service.total.unwrap().connections, expected);
        }
    }
}
