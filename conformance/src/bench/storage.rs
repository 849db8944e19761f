//! Writes the data set straight into etcd, as the API server would have stored it. Through the API,
//! 50,000 Services take a quarter of an hour on two cores.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use k8s_openapi::ByteString;
use serde_json::json;

use super::dataset::{Name, Shape, Slice, cluster_ip, loaded_slice, node_port, spec};
use crate::cluster::{Api, control_plane::etcd_prefix};
use crate::support::wait::{answer, block_on, eventually};

/// etcd takes 128 operations in a transaction.
const PUTS_PER_WRITE: usize = 100;
/// The API server deletes an address that has no Service yet, if it is over a minute old.
const CREATED: &str = "2099-01-01T00:00:00Z";
const SERVICE_FIELDS: &str = r#"{"f:metadata":{"f:labels":{".":{},"f:app":{}}},"f:spec":{"f:clusterIP":{},"f:internalTrafficPolicy":{},"f:ports":{".":{},"k:{\"port\":80,\"protocol\":\"TCP\"}":{".":{},"f:name":{},"f:port":{},"f:protocol":{},"f:targetPort":{}}},"f:selector":{},"f:sessionAffinity":{},"f:type":{}}}"#;
const SLICE_FIELDS: &str = r#"{"f:addressType":{},"f:endpoints":{},"f:metadata":{"f:labels":{".":{},"f:kubernetes.io/service-name":{}}},"f:ports":{}}"#;

#[derive(Clone, Copy, PartialEq)]
enum Resource {
    Slice,
    /// The record of a ClusterIP.
    Address,
    Service,
}

pub struct Etcd(kube::Client);

impl Etcd {
    pub fn connect() -> Result<Self> {
        let config = kube::Config::new("http://127.0.0.1:2379".parse()?);
        Ok(Self(block_on(async { kube::Client::try_from(config) })?))
    }

    /// Replaces a Service's endpoints with remote ones.
    pub fn change(&self, service: u32, endpoints: Range<u32>) -> Result<()> {
        let name = Name::of(service);
        let slice = Slice::new(&name).with(endpoints, |_| false);
        self.put(vec![stored_slice(service, &slice)])
    }

    fn put(&self, objects: Vec<(String, String)>) -> Result<()> {
        let puts = objects.into_iter().map(|(key, value)| {
            let [key, value] =
                [format!("{}/{key}", etcd_prefix(0)), value].map(|text| ByteString(text.into()));
            json!({ "requestPut": { "key": key, "value": value } })
        });
        let body = serde_json::to_vec(&json!({ "success": Vec::from_iter(puts) }))?;
        let request = http::Request::post("/v3/kv/txn").body(body)?;
        answer(self.0.request_text(request)).context("writing to etcd")?;
        Ok(())
    }
}

/// Stores these Services' slices, and the Services themselves from `first_new` on. Returns once the
/// API server's cache has them all.
pub fn store(api: &Api, services: Range<u32>, first_new: u32, shape: Shape) -> Result<()> {
    let etcd = Etcd::connect()?;
    let new = first_new..services.end;
    // Addresses first, or the API server would set about repairing the Services.
    for (kind, services) in [
        (Resource::Address, new.clone()),
        (Resource::Service, new),
        (Resource::Slice, services),
    ] {
        let mut last = None;
        for batch in Vec::from_iter(services).chunks(PUTS_PER_WRITE) {
            let objects = Vec::from_iter(batch.iter().map(|&service| object(kind, service, shape)));
            last = objects.last().map(|(key, _)| key.clone());
            etcd.put(objects)?;
        }
        let Some(last) = last else { continue };
        let Name { namespace, name } = Name::of(shape.services - 1);
        let path = match kind {
            Resource::Slice => {
                format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices/{name}-0")
            }
            Resource::Address => format!("/apis/networking.k8s.io/v1/{last}"),
            Resource::Service => format!("/api/v1/namespaces/{namespace}/services/{name}"),
        };
        eventually(|| {
            let request =
                http::Request::get(format!("{path}?resourceVersion=0")).body(Vec::new())?;
            let text = answer(api.client().request_text(request))?;
            let endpoints = text.matches("targetRef").count();
            ensure!(
                kind != Resource::Slice || endpoints == shape.endpoints as usize,
                "the cache has {text}"
            );
            Ok(())
        })?;
    }
    Ok(())
}

/// The key and value of one of a Service's objects.
fn object(kind: Resource, service: u32, shape: Shape) -> (String, String) {
    let (id, ip) = (Name::of(service), cluster_ip(service).ip());
    let Name { namespace, name } = &id;
    match kind {
        Resource::Slice => stored_slice(service, &loaded_slice(&id, service, shape)),
        Resource::Address => (
            format!("ipaddresses/{ip}"),
            format!(
                r#"{{"apiVersion":"networking.k8s.io/v1","kind":"IPAddress","metadata":{{"name":"{ip}",{},"labels":{{"ipaddress.kubernetes.io/ip-family":"IPv4","ipaddress.kubernetes.io/managed-by":"ipallocator.k8s.io"}}}},"spec":{{"parentRef":{{"group":"","resource":"services","namespace":"{namespace}","name":"{name}"}}}}}}"#,
                stamp(kind, service)
            ),
        ),
        Resource::Service => (
            format!("services/specs/{namespace}/{name}"),
            format!(
                r#"{{"apiVersion":"v1","kind":"Service",{}"name":"{name}","labels":{{"app":"{name}"}}}},"spec":{{"clusterIP":"{ip}","clusterIPs":["{ip}"],"ipFamilies":["IPv4"],"ipFamilyPolicy":"SingleStack","selector":{{"app":"{name}"}},{}}}}}"#,
                metadata(kind, service, "v1", SERVICE_FIELDS),
                spec(node_port(service))
            ),
        ),
    }
}

fn stored_slice(service: u32, slice: &Slice) -> (String, String) {
    let Name { namespace, name } = slice.service;
    let stored = metadata(
        Resource::Slice,
        service,
        "discovery.k8s.io/v1",
        SLICE_FIELDS,
    );
    let text = slice.text().replacen(r#""metadata":{"#, &stored, 1);
    (format!("endpointslices/{namespace}/{name}-0"), text)
}

/// The start of `metadata`, with what the API server would have added.
fn metadata(kind: Resource, service: u32, version: &str, fields: &str) -> String {
    format!(
        r#""metadata":{{"namespace":"{}",{},"managedFields":[{{"manager":"bench","operation":"Update","apiVersion":"{version}","time":"{CREATED}","fieldsType":"FieldsV1","fieldsV1":{fields}}}],"#,
        Name::of(service).namespace,
        stamp(kind, service)
    )
}

fn stamp(kind: Resource, service: u32) -> String {
    let kind = kind as u8;
    format!(
        r#""uid":"00000000-0000-4000-800{kind}-{service:012x}","creationTimestamp":"{CREATED}""#
    )
}
