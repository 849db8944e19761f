//! Stands between a proxy and the real API server, and spoils what passes when told to.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use super::Api;
use crate::net::Host;
use crate::support::wait::{RUNTIME, lock};

const EXPIRED: &str = concat!(
    r#"{"type":"ERROR","object":{"kind":"Status","apiVersion":"v1","metadata":{},"status":"Failure","#,
    r#""message":"too old resource version: 1 (2)","reason":"Expired","code":410}}"#,
    "\n"
);

#[derive(Clone, Copy, Default)]
pub struct ApiFaults {
    /// New watches are told that their version is too old. The server's cache takes minutes to forget.
    pub expired_watches: bool,
    /// Lists end, as if whole, two thirds of the way through.
    pub short_lists: bool,
    /// In watch events, the Service of this name has a list for a `spec`.
    pub garbled: Option<&'static str>,
}

/// Speaks plain HTTP, reads as an administrator and passes on no writes.
pub struct FaultProxy {
    task: JoinHandle<()>,
    faults: Arc<Mutex<ApiFaults>>,
    hang_up: watch::Sender<()>,
}

type Body = StreamBody<stream::BoxStream<'static, Result<Frame<Bytes>, kube::Error>>>;

impl FaultProxy {
    pub fn start(host: &Host, address: SocketAddr, api: &Api) -> Result<Self> {
        let _runtime = RUNTIME.enter();
        let listener = host.bind(|| std::net::TcpListener::bind(address))?;
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        let (faults, hang_up) = (Arc::<Mutex<ApiFaults>>::default(), watch::Sender::default());
        let (client, shared, mut hung_up) = (api.client(), faults.clone(), hang_up.subscribe());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let stream = tokio::select! {
                    Ok((stream, _)) = listener.accept() => TokioIo::new(stream),
                    _ = hung_up.changed() => {
                        connections = JoinSet::new();
                        continue;
                    }
                };
                let (client, faults) = (client.clone(), shared.clone());
                let service = hyper::service::service_fn(move |request| {
                    forward(client.clone(), faults.clone(), request)
                });
                let server = hyper::server::conn::http1::Builder::new();
                connections.spawn(server.serve_connection(stream, service));
            }
        });
        Ok(Self {
            task,
            faults,
            hang_up,
        })
    }

    pub fn set(&self, faults: ApiFaults) {
        *lock(&self.faults) = faults;
    }

    /// Ends the open watches.
    pub fn hang_up(&self) {
        self.hang_up.send_replace(());
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn forward(
    client: kube::Client,
    faults: Arc<Mutex<ApiFaults>>,
    request: Request<Incoming>,
) -> Result<Response<Body>> {
    let (now, uri) = (*lock(&faults), request.uri().to_string());
    let is_watch = uri.contains("watch=true");
    if is_watch && now.expired_watches {
        let event = stream::iter([Ok(Frame::data(EXPIRED.into()))]);
        return Ok(Response::new(StreamBody::new(event.boxed())));
    }
    let mut upstream = Request::get(uri);
    // Events are garbled as JSON.
    if let Some(accept) = request.headers().get("accept").filter(|_| !is_watch) {
        upstream = upstream.header("accept", accept);
    }
    let response = client.send(upstream.body(Vec::new().into())?).await?;
    let (mut head, body) = response.into_parts();
    head.headers.remove("content-length");
    let data = if is_watch {
        let spoil = move |event| garble(event, lock(&faults).garbled);
        body.into_data_stream().map_ok(spoil).boxed()
    } else {
        let mut whole = body.collect_bytes().await?;
        if now.short_lists && head.status.is_success() {
            whole.truncate(whole.len() * 2 / 3);
        }
        stream::iter([Ok(whole)]).boxed()
    };
    let frames = data.map_ok(Frame::data).boxed();
    Ok(Response::from_parts(head, StreamBody::new(frames)))
}

fn garble(events: Bytes, name: Option<&str>) -> Bytes {
    let text = String::from_utf8_lossy(&events);
    let spoil = |line: &str| match name {
        Some(name) if line.contains(&format!(r#""name":"{name}""#)) => {
            line.replace(r#""spec":{"#, r#""spec":[],"was":{"#)
        }
        _ => line.to_owned(),
    };
    String::from_iter(text.split_inclusive('\n').map(spoil)).into()
}
