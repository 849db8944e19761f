//! The Services that every proxy is given.
//!
//! Each has one TCP port and one slice, and endpoints that no other Service has. One Service in a
//! hundred has a NodePort, and one endpoint in a hundred is on the node under test.

use std::fmt::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::str::FromStr;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};
use kube::core::Request;
use serde::{Deserialize, Serialize};

use super::backend;
use crate::cluster::Api;
use crate::net::{Node, SERVICE_CIDR};
use crate::support::wait::answer;

pub const NAMESPACES: u32 = 20;
pub const PORT: u16 = 80;
const MOST_SERVICES: u32 = 60_000;
/// Loaded endpoints take the addresses below this offset, and changes those above.
const FIRST_FRESH: u32 = 1 << 21;

/// The size of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shape {
    pub services: u32,
    /// Of each Service.
    pub endpoints: u32,
}

impl Shape {
    pub const DENSE: Self = Self {
        services: 5000,
        endpoints: 50,
    };

    pub const fn of(services: u32) -> Self {
        Self {
            services,
            endpoints: 5,
        }
    }

    /// Up to `count` Services, evenly spread from the first to the last.
    pub fn spread(self, count: u32) -> impl Iterator<Item = u32> {
        let count = count.min(self.services);
        let (last, steps) = (u64::from(self.services - 1), u64::from(count.max(2) - 1));
        (0..u64::from(count)).map(move |n| (n * last / steps) as u32)
    }

    /// The endpoints that a Service is loaded with.
    pub fn endpoints_of(self, service: u32) -> Range<u32> {
        let first = 256 + service * self.endpoints;
        first..first + self.endpoints
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (services, endpoints) = text.split_once('x').unwrap_or((text, "5"));
        match (services.parse(), endpoints.parse()) {
            (Ok(services @ 1..=MOST_SERVICES), Ok(endpoints @ 1..=1000))
                if services * endpoints <= 2_000_000 =>
            {
                Ok(Self {
                    services,
                    endpoints,
                })
            }
            _ => Err(format!(
                "expected a size like 1000 or 5000x50: up to {MOST_SERVICES} Services, 1000 endpoints each and two million in all"
            )),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} Services × {}", self.services, self.endpoints)
    }
}

pub fn cluster_ip(service: u32) -> SocketAddr {
    SocketAddr::new(SERVICE_CIDR.nth(256 + service).v4, PORT)
}

pub fn node_port(service: u32) -> Option<u16> {
    service
        .is_multiple_of(100)
        .then(|| 30_000 + (service / 100) as u16)
}

/// The address of an endpoint, by its number.
pub fn endpoint_ip(endpoint: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(backend::ADDRESSES.network().to_bits() + endpoint)
}

/// A Service's place in the API.
pub struct Name {
    pub namespace: String,
    pub name: String,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        }
    }

    /// Lists give Services in the order of their numbers, within each namespace.
    pub fn of(service: u32) -> Self {
        Self {
            namespace: format!("bench-{:02}", service % NAMESPACES),
            name: format!("service-{service:05}"),
        }
    }

    fn services(&self) -> Request {
        Request::new(format!("/api/v1/namespaces/{}/services", self.namespace))
    }

    fn slices(&self) -> Request {
        Request::new(format!(
            "/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices",
            self.namespace
        ))
    }
}

/// One slice of a Service.
pub struct Slice<'a> {
    pub service: &'a Name,
    pub number: u32,
    /// The name and protocol of the Service's port.
    pub port: (&'a str, &'a str),
    endpoints: String,
}

impl<'a> Slice<'a> {
    pub fn new(service: &'a Name) -> Self {
        Self {
            service,
            number: 0,
            port: ("http", "TCP"),
            endpoints: String::new(),
        }
    }

    /// Adds endpoints with the fields that the slice controller writes, on node A if `is_local`.
    pub fn with(mut self, endpoints: Range<u32>, is_local: impl Fn(u32) -> bool) -> Self {
        let Name { namespace, name } = self.service;
        for n in endpoints {
            let node = match is_local(n) {
                true => Node::A.name().to_owned(),
                false => format!("worker-{}", n % 99),
            };
            let _ = write!(
                self.endpoints,
                r#"{{"addresses":["{}"],"conditions":{{"ready":true,"serving":true,"terminating":false}},"nodeName":"{node}","zone":"zone-{}","targetRef":{{"kind":"Pod","namespace":"{namespace}","name":"{name}-{n:x}","uid":"00000000-0000-4000-8000-{n:012x}"}}}},"#,
                endpoint_ip(n),
                n % 3,
            );
        }
        self
    }

    fn name(&self) -> String {
        format!("{}-{}", self.service.name, self.number)
    }

    // Text, since building JSON values unoptimised would take longer than the API server does.
    pub fn text(&self) -> String {
        format!(
            r#"{{"apiVersion":"discovery.k8s.io/v1","kind":"EndpointSlice","metadata":{{"name":"{}","labels":{{"kubernetes.io/service-name":"{}"}}}},"addressType":"IPv4","ports":[{{"name":"{}","protocol":"{}","port":{}}}],"endpoints":[{}]}}"#,
            self.name(),
            self.service.name,
            self.port.0,
            self.port.1,
            backend::PORT,
            self.endpoints.trim_end_matches(','),
        )
    }
}

/// Writes the objects. Each call is one request.
pub struct Dataset {
    client: kube::Client,
    fresh: AtomicU32,
}

impl Dataset {
    pub fn new(api: &Api) -> Self {
        Self {
            client: api.client(),
            fresh: AtomicU32::new(FIRST_FRESH),
        }
    }

    /// Endpoints that nothing has had yet, above all earlier ones.
    pub fn fresh(&self, count: u32) -> Result<Range<u32>> {
        let first = self.fresh.fetch_add(count, Ordering::Relaxed);
        let is_served = backend::ADDRESSES.contains(&endpoint_ip(first + count));
        is_served
            .then_some(first..first + count)
            .context("the changes have used up the backend's addresses")
    }

    /// `spec` is further fields of the Service's spec, in JSON.
    pub fn create_service(&self, name: &Name, ip: IpAddr, spec: &str) -> Result<()> {
        let body = format!(
            r#"{{"apiVersion":"v1","kind":"Service","metadata":{{"name":"{0}","labels":{{"app":"{0}"}}}},"spec":{{"clusterIP":"{ip}","selector":{{"app":"{0}"}},{spec}}}}}"#,
            name.name
        );
        let request = name.services().create(&Default::default(), body.into())?;
        answer(self.client.request_text(request))?;
        Ok(())
    }

    pub fn patch_service(&self, name: &Name, patch: serde_json::Value) -> Result<()> {
        let patch = kube::api::Patch::Merge(patch);
        let request = (name.services()).patch(&name.name, &Default::default(), &patch)?;
        answer(self.client.request_text(request))?;
        Ok(())
    }

    pub fn delete_service(&self, name: &Name) -> Result<()> {
        let request = name.services().delete(&name.name, &Default::default())?;
        answer(self.client.request_text(request))?;
        Ok(())
    }

    pub fn create_slice(&self, slice: &Slice) -> Result<()> {
        let request = (slice.service.slices()).create(&Default::default(), slice.text().into())?;
        answer(self.client.request_text(request))?;
        Ok(())
    }

    pub fn replace_slice(&self, slice: &Slice) -> Result<()> {
        let slices = slice.service.slices();
        let request = slices.replace(&slice.name(), &Default::default(), slice.text().into())?;
        answer(self.client.request_text(request))?;
        Ok(())
    }

    pub fn delete_slice(&self, slice: &Slice) -> Result<()> {
        let request = (slice.service.slices()).delete(&slice.name(), &Default::default())?;
        answer(self.client.request_text(request))?;
        Ok(())
    }

    /// Gives a Service the endpoints that it is loaded with.
    pub fn reset(&self, service: u32, shape: Shape) -> Result<()> {
        self.replace_slice(&loaded_slice(&Name::of(service), service, shape))
    }

    /// Moves all of a Service's endpoints in one write, so that any connection shows whether the
    /// change has arrived. Returns the first new address.
    pub fn change(&self, service: u32, shape: Shape) -> Result<Ipv4Addr> {
        let endpoints = self.fresh(shape.endpoints)?;
        let first = endpoint_ip(endpoints.start);
        self.replace_slice(&Slice::new(&Name::of(service)).with(endpoints, |_| false))?;
        Ok(first)
    }
}

pub fn loaded_slice(name: &Name, service: u32, shape: Shape) -> Slice<'_> {
    Slice::new(name).with(shape.endpoints_of(service), |n| n.is_multiple_of(100))
}

/// The type and port of a Service.
pub fn spec(node_port: Option<u16>) -> String {
    let port = format!(
        r#""name":"http","port":{PORT},"targetPort":{}"#,
        backend::PORT
    );
    match node_port {
        Some(number) => format!(r#""type":"NodePort","ports":[{{{port},"nodePort":{number}}}]"#),
        None => format!(r#""ports":[{{{port}}}]"#),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spread_runs_from_the_first_service_to_the_last() {
        let spread = |services, count| Shape::of(services).spread(count).collect::<Vec<_>>();
        assert_eq!(spread(50_000, 3), [0, 24_999, 49_999]);
        assert_eq!(spread(3, 20), [0, 1, 2]);
        assert_eq!(spread(1, 20), [0]);
    }

    #[test]
    fn sizes_beyond_the_address_ranges_are_refused() {
        assert_eq!("5000x50".parse(), Ok(Shape::DENSE));
        for text in ["0", "70000", "10x0", "60000x1000", "ten"] {
            assert!(text.parse::<Shape>().is_err(), "{text}");
        }
    }
}
