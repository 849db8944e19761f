//! The API server as a source.

mod check;
mod contact;
mod item;
mod list;
#[cfg(test)]
pub(crate) mod mock;
mod optional;
mod retry;
#[cfg(test)]
mod tests;
mod watch;

use std::{collections::BTreeSet, net::SocketAddr, path::Path, sync::Arc, time::Instant};

use anyhow::Context;
use futures::FutureExt;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use tokio::sync::mpsc::Sender;

use self::{
    contact::Contacts,
    item::{NODES, SERVICES, SLICES},
    optional::{IMPORTS, SERVICE_CIDRS},
    watch::{Timeouts, Watch},
};
pub(crate) use self::{optional::IMPORT_CRD, retry::Retry, watch::describe};
use super::wire;
use crate::model::{Kind, Update};

#[derive(Clone)]
pub struct Api {
    client: Client,
    server: (String, u16),
    contacts: Arc<Contacts>,
    timeouts: Timeouts,
}

impl Api {
    /// Reads the credentials, the pod's own if there is no kubeconfig. `master` overrides the
    /// server's address. No request is made: the server may be behind a VIP that is yet to be ours.
    pub async fn configure(
        kubeconfig: Option<&Path>,
        master: Option<&str>,
    ) -> anyhow::Result<Self> {
        let master = master.map(server_url).transpose()?;
        let mut config = match (kubeconfig, &master) {
            (Some(path), _) => from_file(path)
                .await
                .with_context(|| format!("cannot use the kubeconfig {}", path.display()))?,
            (None, Some(url)) => Config::incluster().unwrap_or_else(|error| {
                tracing::warn!(
                    "no --kubeconfig and not in a pod ({error}); connecting without credentials"
                );
                Config::new(url.clone())
            }),
            (None, None) => Config::incluster().context(
                "not running in a pod; pass --kubeconfig, or --manifests to run without a cluster",
            )?,
        };
        if let Some(url) = master {
            config.cluster_url = url;
        }
        // kubeadm copies HTTPS_PROXY into the service proxy's pod, where it is meant for other hosts.
        if config.proxy_url.take().is_some() {
            tracing::info!(
                "ignoring the configured HTTP proxy; the API server is reached directly"
            );
        }
        // Retries are paced here; the client's own would multiply them.
        config.default_retry = false;

        let url = &config.cluster_url;
        let host = url
            .host()
            .with_context(|| format!("the API server's address {url} has no host"))?;
        let default_port = if url.scheme_str() == Some("http") {
            80
        } else {
            443
        };
        Ok(Self {
            server: (
                host.trim_matches(['[', ']']).to_owned(),
                url.port_u16().unwrap_or(default_port),
            ),
            client: Client::try_from(config).context("cannot set up the API client")?,
            contacts: Arc::default(),
            timeouts: Timeouts::default(),
        })
    }

    /// Counts this client's requests.
    pub fn measured(mut self, metrics: &crate::telemetry::Metrics) -> Self {
        let host = format!("{}:{}", self.server.0, self.server.1);
        self.client = metrics.measure(self.client, host);
        self
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The server's host, without brackets, and its port.
    pub fn server(&self) -> (String, u16) {
        self.server.clone()
    }

    /// The server's addresses, sorted.
    pub async fn addresses(&self) -> std::io::Result<Vec<SocketAddr>> {
        let found = tokio::net::lookup_host(&self.server).await?;
        let canonical = found.map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
        Ok(BTreeSet::from_iter(canonical).into_iter().collect())
    }

    /// When the stalest watch last heard from the server; `None` until each has. Watches are
    /// renewed every 30 s, so that is how old this gets in a quiet cluster.
    pub fn last_contact(&self) -> Option<Instant> {
        self.contacts.oldest()
    }

    /// Sends every object of these kinds, then every change, for as long as anyone listens.
    pub async fn watch(&self, kinds: &[Kind], updates: Sender<Update>) {
        let watches = kinds.iter().map(|&kind| {
            let watch = Watch::new(self, kind, updates.clone());
            match kind {
                Kind::Service => watch.run::<wire::Service>(SERVICES).boxed(),
                Kind::EndpointSlice => watch.run::<wire::Slice>(SLICES).boxed(),
                Kind::Node => watch.run::<wire::Node>(NODES).boxed(),
                Kind::ServiceImport => optional::run::<wire::Import>(watch, IMPORTS).boxed(),
                Kind::ServiceCidr => {
                    optional::run::<wire::ServiceCidr>(watch, SERVICE_CIDRS).boxed()
                }
            }
        });
        // Tasks of their own, so that kinds decode side by side; dropping the set ends them.
        let mut tasks = tokio::task::JoinSet::new();
        watches.for_each(|watch| drop(tasks.spawn(watch)));
        tokio::select! {
            () = updates.closed() => {}
            // A watch ends only by panicking, and a proxy that has gone deaf must not live on.
            _ = tasks.join_all() => {}
        }
    }
}

async fn from_file(path: &Path) -> anyhow::Result<Config> {
    let file = Kubeconfig::read_from(path)?;
    Ok(Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?)
}

fn server_url(master: &str) -> anyhow::Result<http::Uri> {
    let scheme = if master.contains("://") {
        ""
    } else {
        "https://"
    };
    format!("{scheme}{}", master.trim())
        .parse()
        .with_context(|| {
            format!("--master is {master:?}; expected a URL such as https://192.0.2.1:6443")
        })
}
