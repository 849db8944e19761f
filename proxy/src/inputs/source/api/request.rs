//! What lists and watches share: asking in the cheapest format, and the ways of failing.

use std::{fmt, time::Duration};

use http::{HeaderValue, Request, Response, header, response::Parts};
use kube::{
    Client,
    client::Body,
    core::{Status, response::StatusDetails},
};
use tokio::time::timeout;
use tower::BoxError;

use crate::inputs::source::wire::{
    Wire,
    protobuf::{Fields, Payload, schema::Schema},
};

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
/// The server writes protobuf several times as fast as JSON, and in half the bytes.
const EITHER: &str = "application/vnd.kubernetes.protobuf, application/json";

/// An object in protobuf is these four bytes, and then an envelope that holds it.
pub const MAGIC: &[u8] = b"k8s\0";
pub const ENVELOPE_CONTENT: u64 = 2;
const STATUS_MESSAGE: u64 = 3;
const STATUS_DETAILS: u64 = 5;
const STATUS_CODE: u64 = 6;
const DETAILS_RETRY_AFTER: u64 = 5;

#[derive(Debug)]
pub enum ApiFailure {
    /// The server's own word.
    Status(Box<Status>),
    /// An event could not be read, so the watch cannot be resumed.
    Lost(BoxError),
    Broken(BoxError),
}

impl ApiFailure {
    pub fn broken(cause: impl Into<BoxError>) -> Self {
        Self::Broken(cause.into())
    }

    pub fn status(&self) -> Option<&Status> {
        match self {
            Self::Status(status) => Some(status),
            _ => None,
        }
    }

    pub fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }

    /// The version that was asked for is too old, or too new because etcd was restored.
    pub fn is_about_version(&self) -> bool {
        self.status().is_some_and(|status| {
            status.code == 410 || status.message.contains("Too large resource version")
        })
    }
}

impl fmt::Display for ApiFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "{} ({})", status.message, status.code),
            Self::Lost(cause) | Self::Broken(cause) => f.write_str(&describe(&**cause)),
        }
    }
}

/// The innermost cause; kube's outer ones repeat it or hide it.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.last().unwrap_or(error).to_string()
}

/// Returns only a response that is a success.
pub async fn send<W: Wire>(
    client: &Client,
    mut request: Request<Vec<u8>>,
    limit: Duration,
) -> Result<(Parts, Body), ApiFailure> {
    if W::PROTOBUF.is_some() {
        (request.headers_mut()).insert(header::ACCEPT, HeaderValue::from_static(EITHER));
    }
    let exchange = async {
        let response = client.send(request.map(Body::from)).await;
        let (head, body) = response
            .map(Response::into_parts)
            .map_err(ApiFailure::broken)?;
        if head.status.is_success() {
            return Ok((head, body));
        }
        let body = body.collect_bytes().await.unwrap_or_default();
        let mut status = match unwrap_envelope(&body) {
            Some(message) => protobuf_status(message),
            // A balancer answers in its own words.
            None => serde_json::from_slice(&body).unwrap_or_else(|_| Status {
                message: format!("{:.200}", String::from_utf8_lossy(&body).trim()),
                ..Status::default()
            }),
        };
        status.code = head.status.as_u16();
        Err(ApiFailure::Status(status.into()))
    };
    let unanswered = |_| ApiFailure::broken(format!("no answer within {limit:?}"));
    timeout(limit, exchange).await.map_err(unanswered)?
}

/// `None` for a response in JSON.
pub fn schema_of<W: Wire>(head: &Parts) -> Option<Schema> {
    let format = head.headers.get(header::CONTENT_TYPE)?;
    W::PROTOBUF.filter(|_| format.as_bytes().starts_with(PROTOBUF.as_bytes()))
}

pub fn unwrap_envelope(object: &[u8]) -> Option<&[u8]> {
    Some(Fields(object.strip_prefix(MAGIC)?).bytes(ENVELOPE_CONTENT))
}

pub fn protobuf_status(message: &[u8]) -> Status {
    let number = |message, field| match Fields(message).find(field) {
        Some(Payload::Number(number)) => number,
        _ => 0,
    };
    let retry_after = number(Fields(message).bytes(STATUS_DETAILS), DETAILS_RETRY_AFTER);
    let details = serde_json::json!({ "retryAfterSeconds": retry_after });
    Status {
        code: number(message, STATUS_CODE).try_into().unwrap_or_default(),
        message: text(message, STATUS_MESSAGE),
        details: serde_json::from_value::<StatusDetails>(details).ok(),
        ..Status::default()
    }
}

pub fn text(message: &[u8], field: u64) -> String {
    String::from_utf8_lossy(Fields(message).bytes(field)).into_owned()
}
