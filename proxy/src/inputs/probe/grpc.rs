//! gRPC probes.

use std::net::SocketAddr;

use bytes::{BufMut, Bytes};
use http::{HeaderMap, Request, Response, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use prost::Message;
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus,
};

use super::{
    check::{MAX_REPLY, Stream, USER_AGENT},
    failure::{Cause, ProbeResult},
    http2,
};
use crate::model::Tls;

/// Calls `Check` of the standard health service.
pub async fn check(
    stream: impl Stream,
    address: SocketAddr,
    service: &str,
    tls: Option<&Tls>,
) -> ProbeResult {
    let message = HealthCheckRequest {
        service: service.into(),
    }
    .encode_to_vec();
    let mut frame = vec![0];
    frame.put_u32(message.len() as u32);
    frame.extend(message);

    let scheme = if tls.is_some() { "https" } else { "http" };
    let authority = match tls.and_then(|tls| tls.server_name.as_ref()) {
        Some(name) if !name.contains(':') => format!("{name}:{}", address.port()),
        _ => address.to_string(),
    };
    let request = Request::post(format!(
        "{scheme}://{authority}/grpc.health.v1.Health/Check"
    ))
    .header(header::CONTENT_TYPE, "application/grpc")
    .header(header::TE, "trailers")
    .header(header::USER_AGENT, USER_AGENT)
    .body(Bytes::from(frame))?;
    http2::call(stream, request, serving).await
}

async fn serving(response: Response<Incoming>) -> ProbeResult {
    let not_grpc = || Cause::Protocol.because("the reply is not a gRPC health status");
    let (head, body) = response.into_parts();
    let body = Limited::new(body, MAX_REPLY).collect().await;
    let body = body.map_err(|_| not_grpc())?;
    let code = |headers: &HeaderMap| {
        headers
            .get("grpc-status")?
            .to_str()
            .ok()?
            .parse::<u8>()
            .ok()
    };
    match code(body.trailers().unwrap_or(&head.headers)).ok_or_else(not_grpc)? {
        0 => {}
        5 => return Err(Cause::Reply.because("the gRPC server does not know the service")),
        12 => return Err(Cause::Reply.because("the gRPC server has no health service")),
        code => return Err(Cause::Reply.because(format!("gRPC status {code}"))),
    }
    let frame = body.to_bytes();
    let Some(([0, ..], message)) = frame.split_first_chunk::<5>() else {
        return Err(not_grpc());
    };
    match HealthCheckResponse::decode(message)
        .map_err(|_| not_grpc())?
        .status()
    {
        ServingStatus::Serving => Ok(()),
        other => Err(Cause::Reply.because(format!("gRPC health {}", other.as_str_name()))),
    }
}
