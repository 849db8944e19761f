//! Services and their slices, in the few words that scenarios need.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use serde_json::{Value, json};

use super::{Case, items};
use crate::net::{Node, Pair, Range};
use crate::traffic::{Backend, Frontend, Protocol, Target};

/// A Service yet to be applied: dual-stack, with no selector.
#[derive(Clone)]
#[must_use]
pub struct ServiceSpec<'a> {
    case: &'a Case<'a>,
    pub manifest: Value,
    ingress: Option<Value>,
}

/// A Service that the API server holds.
pub struct Service<'a> {
    spec: ServiceSpec<'a>,
    /// As stored, with allocated addresses and ports.
    pub object: Value,
}

impl Case<'_> {
    pub fn service(&self, name: &str) -> ServiceSpec<'_> {
        let manifest = json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": { "name": name, "namespace": self.namespace },
            "spec": { "ipFamilyPolicy": "RequireDualStack", "ports": [] },
        });
        ServiceSpec {
            case: self,
            manifest,
            ingress: None,
        }
    }
}

impl<'a> ServiceSpec<'a> {
    /// Adds this port in every protocol, named like `tcp-80`.
    pub fn port(self, port: u16) -> Self {
        Protocol::available().iter().fold(self, |spec, &protocol| {
            spec.named_port(
                &format!("{}-{port}", protocol.name().to_lowercase()),
                protocol,
                port,
            )
        })
    }

    pub fn named_port(mut self, name: &str, protocol: Protocol, port: u16) -> Self {
        if let Some(ports) = self.manifest["spec"]["ports"].as_array_mut() {
            ports.push(json!({ "name": name, "protocol": protocol.name(), "port": port }));
        }
        self
    }

    pub fn without_port(mut self, port: u16) -> Self {
        if let Some(ports) = self.manifest["spec"]["ports"].as_array_mut() {
            ports.retain(|entry| entry["port"] != port);
        }
        self
    }

    /// Sets a field of `spec`; null removes it.
    pub fn set(mut self, field: &str, value: impl Into<Value>) -> Self {
        put(&mut self.manifest["spec"], field, value.into());
        self
    }

    /// Sets `portway.dev/KEY`.
    pub fn annotate(mut self, key: &str, value: impl ToString) -> Self {
        put(
            &mut self.manifest["metadata"]["annotations"],
            &format!("portway.dev/{key}"),
            value.to_string().into(),
        );
        self
    }

    pub fn without_annotation(mut self, key: &str) -> Self {
        put(
            &mut self.manifest["metadata"]["annotations"],
            &format!("portway.dev/{key}"),
            Value::Null,
        );
        self
    }

    /// Sets a label; null removes it.
    pub fn label(mut self, key: &str, value: impl Into<Value>) -> Self {
        put(&mut self.manifest["metadata"]["labels"], key, value.into());
        self
    }

    /// `IPv4` or `IPv6`.
    pub fn single_stack(self, family: &str) -> Self {
        self.set("ipFamilyPolicy", "SingleStack")
            .set("ipFamilies", json!([family]))
    }

    pub fn cluster_ips(self, ips: Pair) -> Self {
        self.set("clusterIP", json!(ips.v4))
            .set("clusterIPs", json!(ips.both()))
    }

    pub fn headless(self) -> Self {
        self.set("clusterIP", "None")
    }

    pub fn node_port(self) -> Self {
        self.set("type", "NodePort")
    }

    pub fn external_ips(self, ips: Pair) -> Self {
        self.set("externalIPs", json!(ips.both()))
    }

    pub fn load_balancer(self, ips: Pair) -> Self {
        self.ingress(json!(ips.both().map(|ip| json!({ "ip": ip }))))
    }

    /// Every kind of external frontend: NodePorts, and new external and load balancer IPs that
    /// outside hosts send to node A.
    pub fn exposed(self) -> Self {
        let [external, balancer] = [(); 2].map(|()| self.case.routed_ips(Node::A));
        self.external_ips(external).load_balancer(balancer)
    }

    /// A LoadBalancer with this `status.loadBalancer.ingress`.
    pub fn ingress(mut self, ingress: Value) -> Self {
        self.ingress = Some(ingress);
        self.set("type", "LoadBalancer")
    }

    pub fn source_ranges(self, ranges: &[Range]) -> Self {
        let ranges: Vec<_> = ranges
            .iter()
            .flat_map(|range| range.both())
            .map(|net| net.to_string())
            .collect();
        self.set("loadBalancerSourceRanges", ranges)
    }

    pub fn external_local(self) -> Self {
        self.set("externalTrafficPolicy", "Local")
    }

    pub fn internal_local(self) -> Self {
        self.set("internalTrafficPolicy", "Local")
    }

    pub fn affinity(self, seconds: u32) -> Self {
        self.set("sessionAffinity", "ClientIP").set(
            "sessionAffinityConfig",
            json!({ "clientIP": { "timeoutSeconds": seconds } }),
        )
    }

    pub fn apply(self) -> Result<Service<'a>> {
        let mut object = self.case.apply(self.manifest.clone())?;
        if let Some(ingress) = self
            .ingress
            .as_ref()
            .filter(|_| object["spec"]["type"] == "LoadBalancer")
        {
            object = self
                .case
                .api
                .set_status(&object, json!({ "loadBalancer": { "ingress": ingress } }))?;
        }
        Ok(Service { spec: self, object })
    }

    /// Applies the Service and slices that list `backends`.
    pub fn backed_by(self, backends: &[&Backend]) -> Result<Service<'a>> {
        let service = self.apply()?;
        service.endpoints(backends)?;
        Ok(service)
    }
}

impl<'a> Service<'a> {
    pub fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    /// The Service as last applied, to change and apply again.
    pub fn edit(&self) -> ServiceSpec<'a> {
        self.spec.clone()
    }

    /// Deletes the Service and leaves its slices.
    pub fn delete(&self) -> Result<()> {
        self.spec.case.api.delete(&self.object)
    }

    pub fn cluster_ips(&self) -> Vec<IpAddr> {
        items(&self.object["spec"]["clusterIPs"])
            .filter_map(address)
            .collect()
    }

    /// The ClusterIPs, in the protocols that `port` is declared for.
    pub fn cluster_ip(&self, port: u16) -> Frontend {
        self.frontend(&self.cluster_ips(), port, "port")
    }

    /// `port` on an externalIP, a load balancer IP or a VIP.
    pub fn at(&self, ips: Pair, port: u16) -> Frontend {
        self.frontend(&ips.both(), port, "port")
    }

    pub fn external_ip(&self, port: u16) -> Frontend {
        let ips = items(&self.object["spec"]["externalIPs"]).filter_map(address);
        self.frontend(&ips.collect::<Vec<_>>(), port, "port")
    }

    pub fn load_balancer_ip(&self, port: u16) -> Frontend {
        let ingress = items(&self.object["status"]["loadBalancer"]["ingress"]);
        let ips = ingress.filter_map(|entry| address(&entry["ip"]));
        self.frontend(&ips.collect::<Vec<_>>(), port, "port")
    }

    /// The external IPs, the load balancer IPs and node A's NodePort.
    pub fn external_frontends(&self, port: u16) -> Frontend {
        let node_port = self.node_port(Node::A, port);
        node_port
            .and(&self.external_ip(port))
            .and(&self.load_balancer_ip(port))
    }

    pub fn every_frontend(&self, port: u16) -> Frontend {
        self.cluster_ip(port).and(&self.external_frontends(port))
    }

    /// The NodePort of `port` on the node's main addresses.
    pub fn node_port(&self, node: Node, port: u16) -> Frontend {
        self.node_port_at(node.ips(), port)
    }

    pub fn node_port_at(&self, ips: Pair, port: u16) -> Frontend {
        self.frontend(&ips.both(), port, "nodePort")
    }

    fn frontend(&self, ips: &[IpAddr], port: u16, field: &str) -> Frontend {
        let target = |ip, entry: &Value| {
            let protocol = *Protocol::available()
                .iter()
                .find(|protocol| entry["protocol"] == protocol.name())?;
            Some(Target {
                protocol,
                address: SocketAddr::new(ip, entry[field].as_u64()?.try_into().ok()?),
            })
        };
        let entries = items(&self.object["spec"]["ports"]).filter(|entry| entry["port"] == port);
        Frontend(
            entries
                .flat_map(|entry| ips.iter().filter_map(|&ip| target(ip, entry)))
                .collect(),
        )
    }

    /// Makes `backends` the endpoints of every port, in one slice per family and backend port.
    pub fn endpoints(&self, backends: &[&Backend]) -> Result<()> {
        self.set_slices("all", None, backends)
    }

    /// As [`Self::endpoints`], for one port of the Service.
    pub fn endpoints_of(&self, port: u16, backends: &[&Backend]) -> Result<()> {
        self.set_slices(&format!("port{port}"), Some(port), backends)
    }

    fn set_slices(&self, group: &str, port: Option<u16>, backends: &[&Backend]) -> Result<()> {
        let case = self.spec.case;
        let prefix = format!("{}.{group}.", self.name());
        let mut stale = case.applied("EndpointSlice", &prefix);
        for number in backends
            .iter()
            .map(|backend| backend.port)
            .collect::<BTreeSet<_>>()
        {
            let listed: Vec<_> = backends
                .iter()
                .copied()
                .filter(|backend| backend.port == number)
                .collect();
            for slice in self.slices(&format!("{prefix}{number}"), port, &listed) {
                stale.retain(|old| old["metadata"]["name"] != slice["metadata"]["name"]);
                case.apply(slice)?;
            }
        }
        stale.iter().try_for_each(|slice| case.api.delete(slice))
    }

    /// Manifests of the slices `NAME-ipv4` and `NAME-ipv6`, to adjust and apply. They map `port`,
    /// or every port, to the port of the first backend.
    pub fn slices(&self, name: &str, port: Option<u16>, backends: &[&Backend]) -> [Value; 2] {
        let number = backends.first().map(|backend| backend.port);
        let ports: Vec<_> = items(&self.object["spec"]["ports"])
            .filter(|entry| port.is_none_or(|port| entry["port"] == port))
            .map(|entry| json!({ "name": entry["name"].as_str().unwrap_or_default(), "protocol": entry["protocol"], "port": number }))
            .collect();
        [("IPv4", 0), ("IPv6", 1)].map(|(family, index)| {
            let endpoint = |backend: &&Backend| {
                let mut endpoint = json!({ "addresses": [backend.host.ips.both()[index]] });
                for (field, value) in backend.listing.as_object().into_iter().flatten() {
                    put(&mut endpoint, field, value.clone());
                }
                endpoint
            };
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
                "metadata": {
                    "name": format!("{name}-{}", family.to_lowercase()),
                    "labels": { "kubernetes.io/service-name": self.name() },
                },
                "addressType": family, "ports": ports,
                "endpoints": backends.iter().map(endpoint).collect::<Vec<_>>(),
            })
        })
    }

    /// Waits for a Warning Event on this Service whose message has all of `words`.
    pub fn is_warned(&self, words: &[&str]) -> Result<Value> {
        self.spec.case.is_warned(&self.object, words)
    }
}

fn address(text: &Value) -> Option<IpAddr> {
    text.as_str()?.parse().ok()
}

fn put(object: &mut Value, key: &str, value: Value) {
    if !value.is_null() {
        object[key] = value;
    } else if let Some(fields) = object.as_object_mut() {
        fields.remove(key);
    }
}
