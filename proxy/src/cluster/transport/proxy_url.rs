//! A kubeconfig's `proxy-url`: an HTTP, HTTPS or SOCKS 5 proxy on the way to the API server.

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderValue, Uri};
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::{
    HttpConnector,
    proxy::{SocksV5, Tunnel},
};
use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use tower::{BoxError, ServiceExt};

use super::{Dialer, host_and_port};
use crate::cluster::Rejection;

#[derive(Clone, PartialEq)]
pub(in crate::cluster) struct ProxyUrl {
    /// It has a port, and no password.
    pub url: Uri,
    login: Option<(String, String)>,
}

impl ProxyUrl {
    pub fn parse(text: &str) -> Result<Self> {
        Self::from_text(text.trim()).with_context(|| {
            let shown = match text.rsplit_once('@') {
                Some((_, rest)) => format!("...@{rest}"),
                None => text.to_owned(),
            };
            format!(
                "proxy-url is {shown:?}; expected a URL such as http://192.0.2.1:3128, with the \
                 scheme http, https or socks5"
            )
        })
    }

    fn from_text(text: &str) -> Option<Self> {
        let url: Uri = text.parse().ok()?;
        let scheme = url.scheme_str()?;
        if !["http", "https", "socks5", "socks5h"].contains(&scheme) {
            return None;
        }
        let (_, port) = host_and_port(&url)?;
        let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let login = url.authority()?.as_str().rsplit_once('@');
        let login = login.map(|(login, _)| login.split_once(':').unwrap_or((login, "")));
        Some(Self {
            url: format!("{scheme}://{}:{port}", url.host()?).parse().ok()?,
            login: login.map(|(user, password)| (decode(user), decode(password))),
        })
    }

    /// As in client-go, an HTTPS proxy is judged by the API server's authorities.
    pub(super) fn dialer(&self, tcp: HttpConnector, tls: ClientConfig) -> Dialer {
        let url = self.url.clone();
        if matches!(url.scheme_str(), Some("http" | "https")) {
            let mut tunnel = Tunnel::new(url, HttpsConnector::from((tcp, tls)));
            if let Some(header) = self.basic_login() {
                tunnel = tunnel.with_auth(header);
            }
            return Dialer::new(tunnel.map_err(self.blame()));
        }
        let mut socks = SocksV5::new(url, tcp);
        if let Some((user, password)) = self.login.clone() {
            socks = socks.with_auth(user, password);
        }
        let socks = socks.map_response(MaybeHttpsStream::Http);
        Dialer::new(socks.map_err(self.blame()))
    }

    fn basic_login(&self) -> Option<HeaderValue> {
        let (user, password) = self.login.as_ref()?;
        let encoded = STANDARD.encode(format!("{user}:{password}"));
        format!("Basic {encoded}").try_into().ok()
    }

    /// Without this, the proxy's failures would read as the API server's.
    fn blame<E>(&self) -> impl Fn(E) -> BoxError + Clone + use<E>
    where
        E: std::error::Error + Send + Sync + 'static,
    {
        let proxy = format!("the proxy-url {}", self.url);
        move |error| {
            if let Some(rejection) = Rejection::of_tls(&error, &proxy) {
                return rejection.into();
            }
            let error = anyhow::Error::from(error);
            format!("cannot get through {proxy}: {error:#}").into()
        }
    }
}
