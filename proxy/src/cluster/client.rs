//! The connection to the API server. `inputs::source::api` adds the watches to it.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use kube::Client;
use tokio::net::lookup_host;

use super::{
    Contacts, Holds, Rejection, connection::ApiConnection, credentials::CredentialSource,
    transport::host_and_port,
};
use crate::support::timer;

const OPTIONAL_LOOKUP: Duration = Duration::from_secs(2);
const UNPINGED_WATCH_SECONDS: u32 = 20;

#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    /// The server is asked to end each watch after this many seconds, or up to half as many again.
    pub watch_seconds: u32,
    /// For the server to accept a watch, or to answer a question about one object.
    pub answer: Duration,
    /// For more of a list.
    pub page: Duration,
    /// Between looks for a custom resource that is not served.
    /// The first few are this far apart, and later ones further.
    pub poll: Duration,
    /// How long a server that is starting may refuse what it will then allow.
    pub starting: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            watch_seconds: timer("WATCH_TIMEOUT", Duration::from_secs(360)).as_secs() as u32,
            answer: Duration::from_secs(10),
            page: Duration::from_secs(60),
            poll: timer("API_POLL", Duration::from_secs(4)),
            starting: timer("API_STARTING", Duration::from_secs(30)),
        }
    }
}

impl Timeouts {
    /// How long to ask a watch to last. Where the connection cannot be `pinged`, only a watch that
    /// fails to end shows that it is dead.
    pub fn next_watch_seconds(&self, pinged: bool) -> u32 {
        let least = match pinged {
            true => self.watch_seconds,
            false => self.watch_seconds.min(UNPINGED_WATCH_SECONDS),
        };
        fastrand::u32(least..=least.saturating_add(least / 2))
    }
}

#[derive(Clone)]
pub struct Api {
    pub(crate) client: Client,
    pub(crate) server: (String, u16),
    pub(crate) contacts: Arc<Contacts>,
    pub(crate) holds: Arc<Holds>,
    pub(crate) timeouts: Timeouts,
    connection: Arc<ApiConnection>,
}

impl Api {
    /// Reads the credentials, the pod's own if there is no kubeconfig. `master` overrides the
    /// server's address. No request is made: the server may be behind a VIP that is yet to be ours.
    pub async fn configure(
        kubeconfig: Option<&Path>,
        master: Option<&str>,
    ) -> anyhow::Result<Self> {
        let source = CredentialSource::choose(kubeconfig.map(Path::to_owned), master)?;
        let holds = Arc::<Holds>::default();
        let connection = Arc::new(ApiConnection::open(source, holds.clone()).await?);
        let settings = &connection.current().settings;
        // kubeadm copies HTTPS_PROXY into the service proxy's pod, where it is meant for other hosts.
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        if settings.proxy.is_none() && ["HTTPS_PROXY", "https_proxy"].into_iter().any(is_set) {
            tracing::info!(
                "ignoring HTTPS_PROXY; to reach the API server through a proxy, set proxy-url in a kubeconfig"
            );
        }
        Ok(Self {
            server: host_and_port(&settings.server).context("the API server has no address")?,
            client: connection.client(),
            contacts: Arc::default(),
            holds,
            timeouts: Timeouts::default(),
            connection,
        })
    }

    /// Counts this client's requests.
    pub fn measured(mut self, metrics: &crate::monitoring::telemetry::Metrics) -> Self {
        let host = format!("{}:{}", self.server.0, self.server.1);
        self.client = metrics.measure(self.client, host);
        self
    }

    /// It takes up renewed credentials by itself, and so does every clone of it.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The server's host, without brackets, and its port.
    pub fn server(&self) -> (String, u16) {
        self.server.clone()
    }

    /// The server's addresses, and those of the kubeconfig's `proxy-url`, sorted.
    pub async fn addresses(&self) -> std::io::Result<Vec<SocketAddr>> {
        let found: Vec<_> = match self.connection.current().settings.proxy_address() {
            None => lookup_host(&self.server).await?.collect(),
            Some(proxy) => {
                // The server's name may be known only to the proxy.
                let server = tokio::time::timeout(OPTIONAL_LOOKUP, lookup_host(&self.server)).await;
                let server = server.into_iter().flatten().flatten();
                lookup_host(proxy).await?.chain(server).collect()
            }
        };
        let canonical = found
            .iter()
            .map(|address| SocketAddr::new(address.ip().to_canonical(), address.port()));
        Ok(BTreeSet::from_iter(canonical).into_iter().collect())
    }

    /// When the stalest watch last heard from the server; `None` until each has. A quiet watch's
    /// connection is pinged, or else the watch is renewed, so this gets at most 30 s old.
    pub fn last_contact(&self) -> Option<Instant> {
        self.contacts.oldest()
    }

    /// Why the server's latest answer was a 401 or a failure of TLS, if it was.
    pub(crate) fn rejection(&self) -> Option<Rejection> {
        self.connection.rejection()
    }
}
