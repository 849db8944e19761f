//! `portway::http` as released.

use std::convert::Infallible;
use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use http::StatusCode;
use http_body_util::Full;
use hyper::body::Incoming;
use portway::config::Config;
use portway::http::server::{Request, Response, Server, bind, json, respond, text};
use portway::http::{HealthCheckPorts, serve};
use portway::model::{HealthCheck, ServiceKey};
use portway::telemetry::{Health, Metrics};
use serde_json::Value;
use tokio::net::TcpListener;

aliases! {
    Request = http::Request<Incoming>;
    Response = http::Response<Full<Bytes>>;
}

implements! {
    Server: Clone, Debug, Default, Send, Sync;
    HealthCheckPorts: Debug, Send, Sync;
}

functions! {
    fn bind(address: SocketAddr) -> std::io::Result<TcpListener>;
    async fn Server::run[F: Future<Output = Response> + Send + 'static](this: &Server,
        listener: TcpListener, answer: impl Fn(Request) -> F + Clone + Send + 'static)
        -> Infallible;
    fn text(status: StatusCode, body: impl Into<Bytes>) -> Response;
    fn json(status: StatusCode, body: &Value) -> Response;
    fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response;
    fn HealthCheckPorts::new(health: Health) -> HealthCheckPorts;
    fn HealthCheckPorts::set(this: &mut HealthCheckPorts, key: &ServiceKey,
        check: Option<HealthCheck>);
    fn HealthCheckPorts::set_addresses(this: &mut HealthCheckPorts, addresses: Option<Vec<IpAddr>>);
    fn serve(config: &Config, mode: &'static str, health: Health, metrics: Metrics)
        -> impl Future<Output = anyhow::Error> + Send + use<>;
}
