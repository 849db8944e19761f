//! HTTP/2, for gRPC and for an HTTPS server that speaks nothing else.

use std::net::SocketAddr;

use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::Full;
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::{
    check::{MAX_REPLY, Stream, drive},
    failure::ProbeResult,
    http1,
};
use crate::model::HttpProbe;

/// Unlike HTTP/1's, these headers are held in memory.
const MAX_HEADERS: u32 = 256 << 10;

pub async fn check(stream: impl Stream, address: SocketAddr, probe: &HttpProbe) -> ProbeResult {
    let (mut head, body) = http1::request(address, probe)?.into_parts();
    let host = head.headers.remove(header::HOST);
    let uri = http::Uri::builder().scheme("https");
    let uri = uri.authority(host.as_ref().map_or(&[][..], |host| host.as_bytes()));
    head.uri = uri.path_and_query(head.uri.to_string()).build()?;
    let request = Request::from_parts(head, body);
    let judge =
        |response: Response<_>| async move { http1::judge(response.status().into(), probe) };
    call(stream, request, judge).await
}

/// Sends one request, and keeps the connection going while `judge` reads the response.
pub async fn call<F: Future<Output = ProbeResult>>(
    stream: impl Stream,
    request: Request<Bytes>,
    judge: impl FnOnce(Response<Incoming>) -> F,
) -> ProbeResult {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .initial_stream_window_size(MAX_REPLY as u32)
        .max_header_list_size(MAX_HEADERS);
    let (mut sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
    let call = async { judge(sender.send_request(request.map(Full::new)).await?).await };
    drive(connection, call).await
}
