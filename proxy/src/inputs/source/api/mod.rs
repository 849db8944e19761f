//! The API server as a source.

mod check;
mod item;
mod list;
mod optional;
#[cfg(test)]
mod tests;
mod watch;

use futures::FutureExt;
use tokio::sync::mpsc::Sender;
use tracing::{Instrument, debug_span};

use self::{
    item::{NODES, SERVICES, SLICES},
    optional::{IMPORTS, SERVICE_CIDRS},
    watch::Watch,
};
pub(crate) use self::{optional::IMPORT_CRD, watch::describe};
use super::wire;
use crate::{
    cluster::Api,
    model::{Kind, Update},
};

impl Api {
    /// Sends every object of these kinds, then every change, for as long as anyone listens.
    pub async fn watch(&self, kinds: &[Kind], updates: Sender<Update>) {
        let watches = kinds.iter().map(|&kind| {
            let watch = Watch::new(self, kind, updates.clone());
            let task = match kind {
                Kind::Service => watch.run::<wire::Service>(SERVICES).boxed(),
                Kind::EndpointSlice => watch.run::<wire::Slice>(SLICES).boxed(),
                Kind::Node => watch.run::<wire::Node>(NODES).boxed(),
                Kind::ServiceImport => optional::run::<wire::Import>(watch, IMPORTS).boxed(),
                Kind::ServiceCidr => {
                    optional::run::<wire::ServiceCidr>(watch, SERVICE_CIDRS).boxed()
                }
            };
            task.instrument(debug_span!(parent: None, "watch", "{kind}"))
        });
        // Tasks of their own, so that kinds decode side by side; dropping the set ends them.
        let mut tasks = tokio::task::JoinSet::new();
        watches.for_each(|watch| drop(tasks.spawn(watch)));
        tokio::select! {
            () = updates.closed() => {}
            // A watch ends only by panicking, and a proxy that has gone deaf must not live on.
            _ = tasks.join_next() => {}
        }
    }
}
