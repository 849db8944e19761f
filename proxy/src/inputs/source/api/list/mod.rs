//! Reads lists as they arrive. The API server's cache sends a whole list at once, whatever limit is
//! asked for, and kube's watcher would hold all of it in memory, and only as JSON.

mod json;
mod protobuf;
#[cfg(test)]
mod tests;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use http::{HeaderValue, Request, Response, header};
use http_body_util::BodyExt;
use kube::{Client, client::Body};
use serde::{Deserialize, Serialize};
use tower::BoxError;

use crate::{
    inputs::source::wire::{Decoded, Raw, Wire},
    model::{Object, ObjectKey, Origin},
};

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
/// The server writes protobuf several times as fast as JSON.
const EITHER: &str = "application/vnd.kubernetes.protobuf, application/json";

/// A list in the making. Nothing of it is used until it is whole.
#[derive(Debug, Default, PartialEq)]
pub struct Listing {
    pub objects: Vec<Object>,
    pub unreadable: Vec<(Option<ObjectKey>, String)>,
}

impl Listing {
    fn push<W: Wire>(&mut self, item: Raw<W>) {
        match item.decode(Origin::Api).0 {
            Decoded::Object(object) => self.objects.push(object),
            Decoded::Skipped(_) => {}
            Decoded::Unreadable { key, cause } => self.unreadable.push((key, cause)),
        }
    }
}

/// Where a page stands in its list.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Position {
    resource_version: String,
    r#continue: String,
}

/// One format of a page.
trait Reader: Send {
    /// Decodes the items that this data completes.
    fn push(&mut self, data: &[u8], listing: &mut Listing) -> Result<(), BoxError>;

    /// Fails for a page that broke off.
    fn finish(&mut self, listing: &mut Listing) -> Result<Position, BoxError>;
}

/// Takes the items out of every list that passes. kube's watcher gets pages with none.
#[derive(Clone, Default)]
pub struct Collector(Arc<Mutex<Listing>>);

impl Collector {
    /// `timeout` bounds each wait for more of a list.
    pub fn client<W: Wire>(&self, client: Client, timeout: Duration) -> Client {
        let collector = self.clone();
        let service = tower::service_fn(move |request: Request<Body>| {
            let (collector, client) = (collector.clone(), client.clone());
            async move { collector.send::<W>(&client, request, timeout).await }
        });
        Client::new(service, "default")
    }

    /// The list whose last page has just passed.
    pub fn take(&self) -> Listing {
        std::mem::take(&mut self.listing())
    }

    fn listing(&self) -> MutexGuard<'_, Listing> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn send<W: Wire>(
        &self,
        client: &Client,
        mut request: Request<Body>,
        timeout: Duration,
    ) -> Result<Response<Body>, BoxError> {
        let query = request.uri().query().unwrap_or_default();
        let has = |name| query.split('&').any(|pair: &str| pair.starts_with(name));
        if has("watch=") {
            return Ok(client.send(request).await?);
        }
        if !has("continue=") {
            self.take();
        }
        if W::PROTOBUF.is_some() {
            let headers = request.headers_mut();
            headers.insert(header::ACCEPT, HeaderValue::from_static(EITHER));
        }
        let stalled = |_| format!("the list stalled for {timeout:?}");
        let response = tokio::time::timeout(timeout, client.send(request));
        let (head, mut body) = response.await.map_err(stalled)??.into_parts();
        let format = head.headers.get(header::CONTENT_TYPE);
        let schema = W::PROTOBUF.filter(|_| format.is_some_and(|format| format == PROTOBUF));
        let mut reader: Box<dyn Reader> = match schema {
            Some(_) if !head.status.is_success() => {
                let status = tokio::time::timeout(timeout, body.collect_bytes());
                let status = protobuf::status(head.status, &status.await.map_err(stalled)??);
                return Ok(Response::from_parts(head, status.into()));
            }
            None if !head.status.is_success() => return Ok(Response::from_parts(head, body)),
            Some(schema) => Box::new(protobuf::ProtobufPage::<W>::new(schema)),
            None => Box::new(json::JsonPage::<W>::default()),
        };
        while let Some(frame) =
            (tokio::time::timeout(timeout, body.frame()).await).map_err(stalled)?
        {
            if let Some(data) = frame?.data_ref() {
                reader.push(data, &mut self.listing())?;
            }
        }
        let position = reader.finish(&mut self.listing())?;
        let page = serde_json::json!({ "metadata": position, "items": [] });
        Ok(Response::new(page.to_string().into_bytes().into()))
    }
}
