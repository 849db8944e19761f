//! When each watch last heard from the server.

use std::{
    collections::BTreeMap,
    pin::Pin,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use futures::FutureExt;
use http_body_util::StreamBody;
use hyper::body::Body as _;
use kube::Client;

use super::pace::{SHORTEST_WATCH, is_watch};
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

    pub fn last(&self, kind: Kind) -> Option<Instant> {
        let contacts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *contacts.get(&kind)?
    }

    pub fn oldest(&self) -> Option<Instant> {
        let contacts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        contacts.values().min().copied().flatten()
    }

    /// A client that notes each watch that the server keeps open, and gives up on one that it
    /// does not answer. kube's watcher reports neither: it renews quiet and dead watches in silence.
    pub fn observe(self: &Arc<Self>, client: &Client, kind: Kind, timeout: Duration) -> Client {
        self.set(kind, None);
        let (contacts, client) = (self.clone(), client.clone());
        let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let (contacts, client) = (contacts.clone(), client.clone());
            async move {
                let is_watch = is_watch(request.uri());
                let response = match is_watch {
                    true => tokio::time::timeout(timeout, client.send(request))
                        .await
                        .map_err(|_| format!("no answer within {timeout:?}"))??,
                    false => client.send(request).await?,
                };
                let is_open = is_watch && response.status().is_success();
                let mut lasted = Box::pin(tokio::time::sleep(SHORTEST_WATCH).fuse());
                Ok::<_, tower::BoxError>(response.map(|mut body| {
                    StreamBody::new(futures::stream::poll_fn(move |context| {
                        let frame = Pin::new(&mut body).poll_frame(context);
                        if is_open && frame.is_pending() && lasted.poll_unpin(context).is_ready() {
                            contacts.set(kind, Some(Instant::now()));
                        }
                        frame
                    }))
                }))
            }
        });
        Client::new(service, "default")
    }
}
