//! The commands' side of the socket.

use std::io::{self, ErrorKind};

use nix::unistd::geteuid;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    net::UnixStream,
    time::timeout,
};

use super::{ADDRESS, AdminRequest, Explained, TIMEOUT, stranger};
use crate::admin::inspect::{OnNode, ProxyView, Selector, ServiceView, explain::Question};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no portway is running in this network namespace; run this on the node itself, or in the proxy's pod with `kubectl exec`"
    )]
    NotRunning,
    #[error("the proxy answers only to root; use sudo")]
    NotRoot,
    #[error(
        "the socket @portway is held by user {0}, not by root, so it is not trusted; `ss -xlp` shows the process"
    )]
    Impostor(u32),
    #[error("the proxy did not answer within {TIMEOUT:?}; it is busy or stuck, so see its log")]
    Silent,
    #[error(
        "cannot talk to the proxy, which is version {0}, with this program, which is {ours}; use the one in the proxy's pod",
        ours = env!("CARGO_PKG_VERSION")
    )]
    Version(String),
    #[error("the proxy's answer broke off: {0}")]
    Broken(#[from] io::Error),
}

pub async fn proxy() -> Result<ProxyView, Error> {
    Ok(ask::<Value>(&AdminRequest::Proxy).await?.0)
}

pub async fn status(selector: Option<Selector>) -> Result<(ProxyView, Vec<ServiceView>), Error> {
    ask(&AdminRequest::Status(selector)).await
}

pub(crate) async fn status_on_node(
    selector: Option<Selector>,
) -> Result<(ProxyView, Vec<OnNode<ServiceView>>), Error> {
    ask(&AdminRequest::Status(selector)).await
}

pub async fn explain(question: Question) -> Result<(ProxyView, Explained), Error> {
    let (proxy, mut items) = ask(&AdminRequest::Explain(question)).await?;
    Ok((proxy, items.pop().unwrap_or_default()))
}

async fn ask<T: DeserializeOwned>(request: &AdminRequest) -> Result<(ProxyView, Vec<T>), Error> {
    let mut stream = match UnixStream::connect(ADDRESS).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            return Err(Error::NotRunning);
        }
        stream => stream?,
    };
    if let Some(user) = stranger(&stream)? {
        return Err(Error::Impostor(user));
    }
    let is_stranger = stream.peer_cred()?.uid() != geteuid().as_raw();
    let request = serde_json::to_string(request).map_err(io::Error::from)? + "\n";
    // If the proxy has hung up, the read says so.
    let _ = stream.write_all(request.as_bytes()).await;

    let mut lines = BufReader::new(stream).lines();
    let greeting: Value = match next(&mut lines).await {
        Err(Error::Broken(_)) if is_stranger => return Err(Error::NotRoot),
        greeting => greeting?,
    };
    let version = greeting["version"].as_str().unwrap_or("unknown").to_owned();
    let rest = async {
        let proxy = serde_json::from_value(greeting).map_err(io::Error::from)?;
        let mut items = Vec::new();
        while let Some(item) = next(&mut lines).await? {
            items.push(item);
        }
        Ok((proxy, items))
    };
    match rest.await {
        Err(Error::Broken(_)) if version != env!("CARGO_PKG_VERSION") => {
            Err(Error::Version(version))
        }
        answer => answer,
    }
}

async fn next<T: DeserializeOwned>(lines: &mut Lines<BufReader<UnixStream>>) -> Result<T, Error> {
    let line = timeout(TIMEOUT, lines.next_line()).await;
    let line = line.or(Err(Error::Silent))??;
    let line = line.ok_or(io::Error::from(ErrorKind::UnexpectedEof))?;
    Ok(serde_json::from_str(&line).map_err(io::Error::from)?)
}
