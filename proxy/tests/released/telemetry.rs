//! `portway::telemetry` as released.

use std::fmt::Debug;
use std::time::{Duration, SystemTime};

use kube::Client;
use portway::control::Engine;
use portway::model::Family;
use portway::reconciler::DataPath;
use portway::telemetry::services::start;
use portway::telemetry::{Health, HealthEndpoint, Metrics, Report, SyncKind, Traffic};
use prometheus_client::registry::Registry;

structs! {
    Report { healthy: bool, ready: bool, node_eligible: bool, last_synced: Option<SystemTime> }
}

enums! {
    HealthEndpoint { Healthz, Livez }
    SyncKind { Full, Partial }
    Traffic { Internal, External }
}

implements! {
    Health: Clone, Debug, Send, Sync;
    Report: Copy, Debug, Eq, Send, Sync;
    HealthEndpoint: Copy, Debug, Eq, Send, Sync;
    Metrics: Clone, Debug, Default, Send, Sync;
    SyncKind: Copy, Debug, Eq, Send, Sync;
    Traffic: Copy, Debug, Eq, Send, Sync;
}

functions! {
    fn start(metrics: &Metrics, engine: Engine, path: DataPath, limit: usize);
    fn Health::new(sync_period: Duration) -> Health;
    fn Health::queued(this: &Health);
    fn Health::synced(this: &Health);
    fn Health::set_ready(this: &Health, ready: bool);
    fn Health::set_node_eligible(this: &Health, eligible: bool);
    fn Health::failure(this: &Health) -> Option<String>;
    fn Health::set_failure(this: &Health, failure: Option<String>);
    fn Health::report(this: &Health) -> Report;
    fn Metrics::new() -> Metrics;
    fn Metrics::register[T](this: &Metrics, add: impl FnOnce(&mut Registry) -> T) -> T;
    fn Metrics::encode(this: &Metrics) -> Result<String, std::fmt::Error>;
    fn Metrics::service_changed(this: &Metrics);
    fn Metrics::endpoints_changed(this: &Metrics);
    fn Metrics::sync_queued(this: &Metrics);
    fn Metrics::synced(this: &Metrics, kind: SyncKind, took: Duration);
    fn Metrics::programmed(this: &Metrics, triggered: SystemTime);
    fn Metrics::set_no_local_endpoints(this: &Metrics, traffic: Traffic, family: Family,
        ports: usize);
    fn Metrics::nftables_sync_failed(this: &Metrics);
    fn Metrics::conntrack_cleaned(this: &Metrics, family: Family, took: Duration, deleted: u64);
    fn Metrics::health_answered(this: &Metrics, endpoint: HealthEndpoint, code: u16);
    fn Metrics::measure(this: &Metrics, client: Client, host: String) -> Client;
    async fn Metrics::refresh(this: &Metrics);
}
