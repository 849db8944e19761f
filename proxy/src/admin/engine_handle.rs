//! Lets other tasks read the engine's state, one short turn at a time.

use anyhow::Context;
use tokio::sync::{mpsc, oneshot};

use crate::{
    desired::catalog::Catalog,
    node::{kernel::Linux, reconciler::Reconciler},
    support::supervisor::contain,
};

pub(crate) type Query<K = Linux> = Box<dyn FnOnce(&Catalog, &Reconciler<K>) + Send>;

/// The engine's end. It calls each query between two syncs.
pub type Queries = mpsc::Receiver<Query>;

#[derive(Clone)]
pub struct EngineHandle(mpsc::Sender<Query>);

impl EngineHandle {
    pub fn channel() -> (Self, Queries) {
        let (sender, receiver) = mpsc::channel(1);
        (Self(sender), receiver)
    }

    /// No change reaches the kernel while `read` runs, so long work must be cut into several.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Catalog, &Reconciler<Linux>) -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        let (sender, receiver) = oneshot::channel();
        let query: Query = Box::new(move |catalog, reconciler| {
            if !sender.is_closed() {
                let _ = sender.send(contain(|| read(catalog, reconciler)));
            }
        });
        // If it cannot be sent it is dropped, which the receiver reports.
        let _ = self.0.send(query).await;
        let answer = receiver.await.context("the proxy is stopping")?;
        answer.context("the query panicked")
    }
}
