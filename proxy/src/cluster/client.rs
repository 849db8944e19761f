//! The connection to the API server. `inputs::source::api` adds the watches to it.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use super::Contacts;
use crate::support::timer;

#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    /// The server ends each watch after this many seconds. One that outlives that by 5 s is dead.
    pub watch_seconds: u32,
    /// For the server to accept a watch, or to answer a question about one object.
    pub answer: Duration,
    /// For more of a list.
    pub page: Duration,
    /// Between looks for a custom resource that is not served.
    pub poll: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            watch_seconds: timer("WATCH_TIMEOUT", Duration::from_secs(30)).as_secs() as u32,
            answer: Duration::from_secs(10),
            page: Duration::from_secs(60),
            poll: timer("API_POLL", Duration::from_secs(4)),
        }
    }
}

#[derive(Clone)]
pub struct Api {
    pub(crate) client: Client,
    pub(crate) server: (String, u16),
    pub(crate) contacts: Arc<Contacts>,
    pub(crate) timeouts: Timeouts,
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
    pub fn measured(mut self, metrics: &crate::monitoring::telemetry::Metrics) -> Self {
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
        let canonical =
            found.map(|address| SocketAddr::new(address.ip().to_canonical(), address.port()));
        Ok(BTreeSet::from_iter(canonical).into_iter().collect())
    }

    /// When the stalest watch last heard from the server; `None` until each has. Watches are
    /// renewed every 30 s, so that is how old this gets in a quiet cluster.
    pub fn last_contact(&self) -> Option<Instant> {
        self.contacts.oldest()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn configuring_names_the_server_or_the_fault() {
        let api = Api::configure(None, Some("http://[::1]:8080"))
            .await
            .unwrap();
        assert_eq!(api.server(), ("::1".to_owned(), 8080));
        assert_eq!(
            server_url("api.example:6443").unwrap(),
            "https://api.example:6443/"
        );
        let missing = Api::configure(Some(Path::new("/no/such/kubeconfig")), None).await;
        assert!(
            missing
                .err()
                .unwrap()
                .to_string()
                .contains("/no/such/kubeconfig")
        );
    }
}
