//! A scripted API server on loopback, for faults that a real one cannot be made to show on cue.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::Api;

type Chunk = Result<Frame<Bytes>, Infallible>;

pub struct MockServer {
    pub api: Api,
    calls: mpsc::UnboundedReceiver<Call>,
}

/// A request that waits for the test to answer it.
pub struct Call {
    pub uri: String,
    pub body: Value,
    status: oneshot::Sender<u16>,
    chunks: UnboundedSender<Chunk>,
}

/// A response that stays open until it is dropped.
pub struct WatchStream(UnboundedSender<Chunk>);

pub async fn within<T>(future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(Duration::from_secs(30), future).await;
    result.expect("nothing happened in 30 s")
}

impl MockServer {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let server = format!("http://{}", listener.local_addr().unwrap());
        let kubeconfig = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server}}],
            "users": [{"name": "test", "user": {}}],
        });
        std::fs::write(&file, kubeconfig.to_string()).unwrap();
        let (sender, calls) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let sender = sender.clone();
                let service =
                    hyper::service::service_fn(move |request| forward(request, sender.clone()));
                let socket = hyper_util::rt::TokioIo::new(socket);
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new().serve_connection(socket, service),
                );
            }
        });
        let api = Api::configure(Some(file.path()), None).await.unwrap();
        Self { api, calls }
    }

    /// The next request, whose URI must contain `part`.
    pub async fn expect(&mut self, part: &str) -> Call {
        let call = within(self.calls.recv()).await.unwrap();
        assert!(call.uri.contains(part), "expected {part} in {}", call.uri);
        call
    }
}

async fn forward(
    request: http::Request<Incoming>,
    calls: mpsc::UnboundedSender<Call>,
) -> anyhow::Result<http::Response<StreamBody<impl futures::Stream<Item = Chunk>>>> {
    let uri = request.uri().to_string();
    let body = request.into_body().collect().await?.to_bytes();
    let (status, answered) = oneshot::channel();
    let (chunks, stream) = unbounded();
    let body = serde_json::from_slice(&body).unwrap_or_default();
    let _ = calls.send(Call {
        uri,
        body,
        status,
        chunks,
    });
    Ok(http::Response::builder()
        .status(answered.await?)
        .body(StreamBody::new(stream))?)
}

impl Call {
    pub fn open(self, status: u16) -> WatchStream {
        let _ = self.status.send(status);
        WatchStream(self.chunks)
    }

    pub fn fail(self, code: u16) {
        self.open(code).send(status(code));
    }

    /// A page of a list at version 7; `next` is its continue token.
    pub fn list(self, items: &[Value], next: &str) {
        self.open(200)
            .send(json!({"metadata": {"resourceVersion": "7", "continue": next}, "items": items}));
    }
}

impl WatchStream {
    pub fn send(&self, line: Value) {
        let _ = self
            .0
            .unbounded_send(Ok(Frame::data(format!("{line}\n").into())));
    }

    pub fn event(&self, kind: &str, object: Value) {
        self.send(json!({"type": kind, "object": object}));
    }
}

pub fn status(code: u16) -> Value {
    json!({"kind": "Status", "status": "Failure", "code": code, "message": "scripted"})
}
