//! One kind's list and watch, turned into updates.

use std::{sync::Arc, time::Instant};

use futures::StreamExt;
use kube::{
    Client,
    core::Status,
    runtime::watcher::{self, Error, Event},
};
use tokio::sync::mpsc::Sender;

use super::{
    item::{Item, Location},
    list::{Collector, Listing},
};
use crate::{
    cluster::{Api, Contacts, Holds, Retry, Timeouts},
    inputs::source::wire::{Decoded, Wire},
    model::{Collection, Kind, ObjectKey, Update},
};

pub struct Watch {
    pub client: Client,
    pub timeouts: Timeouts,
    retry: Retry,
    kind: Kind,
    /// A list has been whole.
    synced: bool,
    contacts: Arc<Contacts>,
    holds: Arc<Holds>,
    updates: Sender<Update>,
}

/// The server's word that a kind is not there for us, as opposed to an outage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NotServed,
    Forbidden,
}

impl Refusal {
    pub fn of(code: Option<u16>) -> Option<Self> {
        match code? {
            403 => Some(Self::Forbidden),
            404 => Some(Self::NotServed),
            _ => None,
        }
    }
}

impl Watch {
    pub fn new(api: &Api, kind: Kind, updates: Sender<Update>) -> Self {
        Self {
            client: api.contacts.observe(&api.client, kind, api.timeouts.answer),
            timeouts: api.timeouts,
            retry: Retry::default(),
            kind,
            synced: false,
            contacts: api.contacts.clone(),
            holds: api.holds.clone(),
            updates,
        }
    }

    /// For the kinds that every cluster has, where a refusal is an outage like any other.
    pub async fn run<W: Wire>(mut self, location: Location) {
        self.follow::<W>(location, false).await;
    }

    /// Lists and watches through outages. It returns only when an `optional` kind is refused.
    pub async fn follow<W: Wire>(&mut self, location: Location, optional: bool) {
        let plural = location.plural;
        let lists = Collector::default();
        let client = lists.client::<W>(self.client.clone(), self.timeouts.page);
        let api = kube::Api::<Item<W>>::all_with(client, &location);
        let config = watcher::Config::default().timeout(self.timeouts.watch_seconds);
        let start = || watcher::watcher(api.clone(), config.clone()).boxed();
        // The first list comes from the server's cache, as kube-proxy's does, which spares etcd when
        // many nodes start. A later one must not be older than what we know.
        // With a page size, kube would not ask for the cache.
        let mut cached = config.clone().any_semantic();
        cached.page_size = None;
        let mut events = match self.synced {
            true => start(),
            false => watcher::watcher(api.clone(), cached).boxed(),
        };
        let mut failing = false;
        // A server that is starting refuses everything until it has loaded its RBAC rules. So after
        // an outage or a working watch, a refusal has to last before it is blamed on them.
        let mut believed_from = Some(Instant::now());
        loop {
            let asked = Instant::now();
            let error = match events.next().await {
                Some(Ok(event)) => {
                    if !matches!(event, Event::Init) && std::mem::take(&mut failing) {
                        tracing::info!("receiving {plural} again");
                    }
                    if matches!(event, Event::Apply(_) | Event::Delete(_)) {
                        believed_from = None;
                    }
                    self.synced |= matches!(event, Event::InitDone);
                    self.handle(event, &lists).await;
                    continue;
                }
                Some(Err(error)) => error,
                // The watcher never ends; if it did, a new list would be the remedy.
                None => Error::NoResourceVersion,
            };
            let code = status_code(&error);
            let refusal = Refusal::of(code);
            if refusal.is_none() || self.contacts.last(self.kind) > Some(asked) {
                believed_from = None;
            }
            let mut list_again = needs_new_list(&error);
            match refusal {
                Some(_) if optional => return,
                Some(refusal) => {
                    let now = Instant::now();
                    if *believed_from.get_or_insert(now + self.timeouts.starting) <= now {
                        tracing::error!("{}", explain(refusal, location));
                        // Lists may be allowed where watches are not.
                        list_again = self.synced;
                    } else {
                        tracing::info!("no {plural} for now; the API server may be starting");
                    }
                }
                None if code == Some(410) => {
                    tracing::info!("the watch of {plural} has expired; listing them again");
                }
                None => tracing::warn!(
                    "cannot watch {plural}; keeping the last known state: {}",
                    describe(&error)
                ),
            }
            failing |= code != Some(410);
            if list_again {
                events = start();
            }
            // An error inside a watch has no header to say this in.
            if let Some(details) = status(&error).and_then(|status| status.details.as_ref()) {
                self.holds.hold(plural, details.retry_after_seconds.into());
            }
            self.pause(location).await;
        }
    }

    /// Waits after a failure. The client would keep to a `Retry-After` by itself, but the next
    /// request would meanwhile count as unanswered.
    pub async fn pause(&mut self, location: Location) {
        self.retry.wait().await;
        self.holds.wait(location.plural).await;
    }

    async fn handle<W>(&self, event: Event<Item<W>>, lists: &Collector) {
        let update = match event {
            Event::Init | Event::InitApply(_) => return,
            Event::InitDone => {
                self.contacts.set(self.kind, Some(Instant::now()));
                return self.replace(lists.take()).await;
            }
            Event::Apply(item) => match item.decoded {
                Decoded::Object(object) => Update::Apply(object),
                Decoded::Skipped(key) => Update::Delete(key),
                Decoded::Unreadable { key, cause } => {
                    return self.log_unreadable(key.as_ref(), &cause);
                }
            },
            Event::Delete(item) => match item.decoded {
                Decoded::Object(object) => Update::Delete(object.key().clone()),
                Decoded::Skipped(key) | Decoded::Unreadable { key: Some(key), .. } => {
                    Update::Delete(key)
                }
                Decoded::Unreadable { key: None, cause } => {
                    return self.log_unreadable(None, &cause);
                }
            },
        };
        self.contacts.set(self.kind, Some(Instant::now()));
        self.send(update).await;
    }

    pub async fn replace(&self, listing: Listing) {
        tracing::debug!(
            "listed {} objects of kind {}",
            listing.objects.len(),
            self.kind
        );
        let unreadable = listing.unreadable.into_iter().filter_map(|(key, cause)| {
            self.log_unreadable(key.as_ref(), &cause);
            key
        });
        self.send(Update::Replace {
            collection: Collection::Api(self.kind),
            objects: listing.objects,
            unreadable: unreadable.collect(),
            complete: true,
        })
        .await;
    }

    async fn send(&self, update: Update) {
        // `Api::watch` ends this task once nobody listens.
        let _ = self.updates.send(update).await;
    }

    fn log_unreadable(&self, key: Option<&ObjectKey>, cause: &str) {
        match key {
            Some(key) => tracing::warn!(
                "cannot read {} {key}; keeping its last good state: {cause}",
                self.kind
            ),
            None => tracing::warn!("skipping an unreadable {}: {cause}", self.kind),
        }
    }
}

pub fn status_code(error: &Error) -> Option<u16> {
    status(error).map(|status| status.code)
}

fn status(error: &Error) -> Option<&Status> {
    match error {
        Error::InitialListFailed(kube::Error::Api(status))
        | Error::WatchStartFailed(kube::Error::Api(status))
        | Error::WatchError(status) => Some(status),
        _ => None,
    }
}

/// The cases where kube's watcher would resume from a version that cannot be right.
fn needs_new_list(error: &Error) -> bool {
    match error {
        Error::NoResourceVersion => true,
        // An event that did not parse is lost.
        Error::WatchFailed(kube::Error::Api(_) | kube::Error::SerdeError(_)) => true,
        // Our version is too old, or too new because etcd was restored.
        Error::WatchStartFailed(kube::Error::Api(status)) | Error::WatchError(status) => {
            status.code == 410 || status.message.contains("Too large resource version")
        }
        _ => false,
    }
}

/// The innermost cause; kube's outer ones repeat it or hide it.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.last().unwrap_or(error).to_string()
}

pub fn explain(refusal: Refusal, location: Location) -> String {
    let Location {
        group,
        version,
        plural,
    } = location;
    match refusal {
        Refusal::Forbidden => format!(
            "the API server forbids reading {plural}; allow `list` and `watch` on them, as the \
             ClusterRole in deploy/portway.yaml does"
        ),
        Refusal::NotServed if group.is_empty() => format!(
            "the server has no {plural}, so it is no Kubernetes API server; check --kubeconfig and --master"
        ),
        Refusal::NotServed => format!(
            "the API server does not serve {group}/{version}, so no Service has backends; upgrade \
             the cluster to Kubernetes 1.21 or later, or enable that API in its --runtime-config"
        ),
    }
}
