//! Lets metrics that are costly to read be read only when they are scraped.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::sync::{mpsc, oneshot};

use super::Metrics;

/// Half of Prometheus' default timeout. Past it, the scrape gets the previous reading.
const TIMEOUT: Duration = Duration::from_secs(5);

/// A scrape that waits until this is dropped.
pub(crate) type Scrape = oneshot::Sender<()>;

#[derive(Clone, Debug, Default)]
pub(super) struct Scrapes(Arc<OnceLock<mpsc::Sender<Scrape>>>);

impl Metrics {
    /// Announces each scrape before it is answered. Call once.
    pub(crate) fn scrapes(&self) -> mpsc::Receiver<Scrape> {
        let (sender, receiver) = mpsc::channel(1);
        self.1.0.get_or_init(|| sender);
        receiver
    }

    /// Brings such metrics up to date.
    pub async fn refresh(&self) {
        let Some(reader) = self.1.0.get() else { return };
        let (scrape, done) = oneshot::channel();
        let wait = async { (reader.send(scrape).await.is_ok(), done.await) };
        let _ = tokio::time::timeout(TIMEOUT, wait).await;
    }
}
