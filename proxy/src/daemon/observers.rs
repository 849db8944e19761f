//! Starts the tasks that only look at the engine. They are idle until someone asks.

use std::sync::{Arc, OnceLock};

use crate::{
    admin::{EngineHandle, Queries, inspect::ProxyView, service_metrics, socket},
    cluster::Api,
    config::Config,
    model::{DataPath, Role},
    monitoring::telemetry::{Health, Metrics},
    support::supervisor::Essential,
};

/// Set once the sources have started, to the API server if it is one of them.
type Started = Arc<OnceLock<Option<Api>>>;

pub(super) fn start(
    config: &Config,
    data_path: DataPath,
    health: Health,
    metrics: &Metrics,
) -> (Queries, Started) {
    let (engine, queries) = EngineHandle::channel();
    if let Some(limit) = config.service_metrics {
        service_metrics::start(metrics, engine.clone(), data_path, limit);
    }
    let (node, role) = (config.policy.node_name.clone(), config.policy.role);
    let started = Started::default();
    let sources = started.clone();
    let serve = socket::serve(engine, move || {
        let report = health.report();
        let api = sources.get().and_then(Option::as_ref);
        let contact = api.and_then(Api::last_contact);
        ProxyView {
            version: env!("CARGO_PKG_VERSION").into(),
            node: node.clone(),
            companion: role == Role::Companion,
            data_path,
            started: sources.get().is_some(),
            ready: report.ready,
            healthy: report.healthy,
            failure: (api.and_then(Api::rejection))
                .map(|rejection| format!("{}: {rejection}", ProxyView::REJECTED))
                .or_else(|| health.failure()),
            uses_api: api.is_some(),
            api_data_age_seconds: contact.map(|heard| heard.elapsed().as_secs()),
            arguments: (std::env::args_os().map(|argument| argument.to_string_lossy().into()))
                .collect(),
        }
    });
    Essential::spawn("the admin socket", serve).detach();
    (queries, started)
}
