//! Probes backends from this node and reports each change of verdict.

mod check;
mod exchange;
mod failure;
mod grpc;
mod http1;
mod limits;
mod metrics;
#[cfg(test)]
mod tests;
mod tls;
mod watch;

use std::{collections::HashMap, sync::Arc};

use prometheus_client::registry::Registry;
use tokio::{sync::mpsc::UnboundedSender, task::AbortHandle};
use tracing::{Instrument, debug_span};

use crate::model::{ProbeTarget, Verdict};

/// Runs one task per target, so that a backend that hangs delays only itself.
pub struct Prober {
    shared: Arc<Shared>,
    tasks: HashMap<ProbeTarget, AbortHandle>,
}

struct Shared {
    results: UnboundedSender<(ProbeTarget, Verdict)>,
    limits: limits::Limits,
    metrics: metrics::ProbeMetrics,
}

impl Prober {
    /// Also raises the process's descriptor limit as far as it may.
    pub fn new(results: UnboundedSender<(ProbeTarget, Verdict)>) -> Self {
        let shared = Shared {
            results,
            limits: limits::Limits::for_process(),
            metrics: metrics::ProbeMetrics::default(),
        };
        Self {
            shared: Arc::new(shared),
            tasks: HashMap::new(),
        }
    }

    /// Adds the `portway_probe*` metrics to a registry that has no prefix of its own.
    pub fn register(&self, registry: &mut Registry) {
        self.shared.metrics.register(registry);
    }

    /// Probes at once, and that one result is the first verdict. Needs a Tokio runtime.
    pub fn start(&mut self, target: ProbeTarget) {
        self.tasks.entry(target).or_insert_with_key(|target| {
            let (backend, kind) = (target.address, target.probe.kind.name());
            let span = debug_span!(parent: None, "probe", "{kind} {backend}");
            let task = watch::run(target.clone(), self.shared.clone());
            tokio::spawn(task.instrument(span)).abort_handle()
        });
    }

    /// A verdict that is already on its way may still arrive.
    pub fn stop(&mut self, target: &ProbeTarget) {
        if let Some(task) = self.tasks.remove(target) {
            task.abort();
        }
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.tasks.values().for_each(AbortHandle::abort);
    }
}
