//! A scripted API server on loopback, for faults that a real one cannot be made to show on cue.

use std::{
    convert::Infallible,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use bytes::Bytes;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::{mpsc, oneshot};

use super::Api;

type Chunk = Result<Frame<Bytes>, Infallible>;

pub struct MockServer {
    pub api: Api,
    pub address: SocketAddr,
    /// Holds the kubeconfig and the files that it names.
    pub folder: TempDir,
    calls: mpsc::UnboundedReceiver<Call>,
}

/// A request that waits for the test to answer it.
pub struct Call {
    pub uri: String,
    pub headers: http::HeaderMap,
    pub body: Value,
    head: oneshot::Sender<http::response::Builder>,
    chunks: UnboundedSender<Chunk>,
}

/// A response that stays open until it is dropped.
pub struct WatchStream(UnboundedSender<Chunk>);

pub async fn within<T>(future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(Duration::from_secs(30), future).await;
    result.expect("nothing happened in 30 s")
}

pub async fn until(condition: impl Fn() -> bool) {
    within(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

pub fn write_kubeconfig(folder: &Path, cluster: Value, user: Value) -> PathBuf {
    let kubeconfig = json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
    });
    let path = folder.join("kubeconfig");
    std::fs::write(&path, kubeconfig.to_string()).unwrap();
    path
}

impl MockServer {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, folder) = (listener.local_addr().unwrap(), TempDir::new().unwrap());
        let cluster = json!({"server": format!("http://{address}")});
        let file = write_kubeconfig(folder.path(), cluster, json!({}));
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
        let api = Api::configure(Some(&file), None).await.unwrap();
        Self {
            api,
            address,
            folder,
            calls,
        }
    }

    /// Rewrites the kubeconfig with this user, and returns its path.
    pub fn set_user(&self, user: Value) -> PathBuf {
        let cluster = json!({"server": format!("http://{}", self.address)});
        write_kubeconfig(self.folder.path(), cluster, user)
    }

    /// Starts afresh, as this user.
    pub async fn log_in(&mut self, user: Value) {
        self.api = Api::configure(Some(&self.set_user(user)), None)
            .await
            .unwrap();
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
    let (uri, headers) = (request.uri().to_string(), request.headers().clone());
    let body = request.into_body().collect().await?.to_bytes();
    let (head, answered) = oneshot::channel();
    let (chunks, stream) = unbounded();
    let body = serde_json::from_slice(&body).unwrap_or_default();
    let _ = calls.send(Call {
        uri,
        headers,
        body,
        head,
        chunks,
    });
    Ok(answered.await?.body(StreamBody::new(stream))?)
}

impl Call {
    pub fn open(self, status: u16) -> WatchStream {
        let _ = self.head.send(http::Response::builder().status(status));
        WatchStream(self.chunks)
    }

    pub fn fail(self, code: u16) {
        self.open(code).send(status(code));
    }

    pub fn ask_to_wait(self, code: u16, seconds: u64) {
        let head = http::Response::builder().status(code);
        let _ = self.head.send(head.header("retry-after", seconds));
        WatchStream(self.chunks).send(status(code));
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

/// What this thread logs, which in a test is all that its tasks log.
pub struct CapturedLog {
    file: tempfile::NamedTempFile,
    _guard: tracing::subscriber::DefaultGuard,
}

impl CapturedLog {
    pub fn start() -> Self {
        // While there is only one subscriber, a thread without it can switch a line off for all.
        static SECOND: OnceLock<tracing::Dispatch> = OnceLock::new();
        SECOND.get_or_init(|| tracing::Dispatch::new(tracing_subscriber::registry()));
        let file = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_ansi(false);
        let subscriber = subscriber.with_writer(file.reopen().unwrap()).finish();
        let _guard = tracing::subscriber::set_default(subscriber);
        Self { file, _guard }
    }

    /// How many of portway's own lines have these words.
    pub fn count(&self, words: &str) -> usize {
        let text = std::fs::read_to_string(&self.file).unwrap();
        let ours = text.lines().filter(|line| line.contains(" portway::"));
        ours.filter(|line| line.contains(words)).count()
    }
}

pub fn status(code: u16) -> Value {
    json!({"kind": "Status", "status": "Failure", "code": code, "message": "scripted"})
}
