//! When each watch last heard from the server.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use kube::Client;

use crate::model::Kind;

#[derive(Default)]
pub struct Contacts(Mutex<BTreeMap<Kind, Option<Instant>>>);

impl Contacts {
    /// Optional kinds do not count, since a cluster may have no answer for them.
    pub fn set(&self, kind: Kind, heard: Option<Instant>) {
        if !matches!(kind, Kind::ServiceImport | Kind::ServiceCidr) {
            let mut contacts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            contacts.insert(kind, heard);
        }
    }

    pub fn oldest(&self) -> Option<Instant> {
        let contacts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        contacts.values().min().copied().flatten()
    }

    /// A client that notes each watch that the server accepts, and gives up on one that it does
    /// not answer. kube's watcher reports neither: it renews quiet and dead watches in silence.
    pub fn observe(self: &Arc<Self>, client: &Client, kind: Kind, timeout: Duration) -> Client {
        self.set(kind, None);
        let (contacts, client) = (self.clone(), client.clone());
        let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let (contacts, client) = (contacts.clone(), client.clone());
            async move {
                let query = request.uri().query().unwrap_or_default();
                if !query.split('&').any(|pair| pair == "watch=true") {
                    return Ok(client.send(request).await?);
                }
                let response = tokio::time::timeout(timeout, client.send(request))
                    .await
                    .map_err(|_| format!("no answer within {timeout:?}"))??;
                if response.status().is_success() {
                    contacts.set(kind, Some(Instant::now()));
                }
                Ok::<_, tower::BoxError>(response)
            }
        });
        Client::new(service, "default")
    }
}
