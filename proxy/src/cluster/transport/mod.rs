//! The pool of connections to the API server. kube's own takes no X.509 v1 client certificate.

mod proxy_url;
mod tls;

use std::time::Duration;

use anyhow::{Context, Result};
use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::client::Body;
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};

pub(super) use self::{
    proxy_url::ProxyUrl,
    tls::{ClientIdentity, Pem},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const WRITE_TIMEOUT: Duration = Duration::from_secs(295);

pub(super) type ConnectionPool = BoxCloneSyncService<Request<Body>, Response<Incoming>, BoxError>;

/// Opens a stream to a server. It has TLS of its own only if it goes through an HTTPS proxy.
type Dialer = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

/// All that a connection depends on.
#[derive(Clone, PartialEq)]
pub(super) struct TransportSettings {
    pub server: Uri,
    pub proxy: Option<ProxyUrl>,
    /// Without it, the system's authorities are trusted.
    pub authority: Option<Pem>,
    pub insecure: bool,
    pub server_name: Option<String>,
    pub identity: Option<ClientIdentity>,
}

impl TransportSettings {
    pub fn pool(&self) -> Result<ConnectionPool> {
        let tls = tls::client_config(self)?;
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        let dialer = match &self.proxy {
            Some(proxy) => proxy.dialer(tcp, tls.clone()),
            None => Dialer::new(
                tcp.map_response(MaybeHttpsStream::Http)
                    .map_err(BoxError::from),
            ),
        };
        let mut https = (HttpsConnectorBuilder::new().with_tls_config(tls)).https_or_http();
        if let Some(name) = &self.server_name {
            let name = name.clone().try_into().ok().with_context(|| {
                format!("tls-server-name is {name:?}; expected a host name or an address")
            })?;
            https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        let mut connector = TimeoutConnector::new(https.enable_http1().wrap_connector(dialer));
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        connector.set_write_timeout(Some(WRITE_TIMEOUT));
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build(connector);
        Ok(ConnectionPool::new(client.map_err(BoxError::from)))
    }

    pub fn proxy_address(&self) -> Option<(String, u16)> {
        host_and_port(&self.proxy.as_ref()?.url)
    }
}

/// The host without brackets, and the port. `None` if either is unusable.
pub(super) fn host_and_port(url: &Uri) -> Option<(String, u16)> {
    let host = url.host().filter(|host| !host.is_empty())?;
    // `Uri` takes a port that is no number for a missing one.
    let (_, port) = url.authority()?.as_str().rsplit_once(host)?;
    let port = match (url.port_u16(), port, url.scheme_str()?) {
        (Some(port), ..) => port,
        (None, "" | ":", "http") => 80,
        (None, "" | ":", "https") => 443,
        (None, "" | ":", _) => 1080,
        _ => return None,
    };
    Some((host.trim_matches(['[', ']']).to_owned(), port))
}
