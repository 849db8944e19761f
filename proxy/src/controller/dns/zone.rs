//! What each import's name stands for.

use std::net::IpAddr;

use crate::model::{EndpointSlice, Producer, Service, SlicePort};

pub trait Zone {
    fn has_namespace(&self, namespace: &str) -> bool;
    fn entry(&self, namespace: &str, name: &str) -> Option<ZoneEntry>;
}

#[derive(Clone, Debug, Default)]
pub struct ZoneEntry {
    pub headless: bool,
    /// Where `ports` are served; none if headless.
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<SlicePort>,
    /// A headless import's ready endpoints.
    pub hosts: Vec<ZoneHost>,
}

#[derive(Clone, Debug)]
pub struct ZoneHost {
    pub name: String,
    pub cluster: String,
    pub address: IpAddr,
    pub ports: Box<[SlicePort]>,
}

impl ZoneEntry {
    /// `frontends` are the addresses on which proxies serve the import.
    pub fn new(
        import: &Service,
        frontends: Vec<IpAddr>,
        slices: &[&EndpointSlice],
        local_cluster: Option<&str>,
    ) -> Self {
        if import.import.as_ref().is_some_and(|import| import.headless) {
            let hosts = slices.iter().flat_map(|slice| hosts(slice));
            return Self {
                headless: true,
                hosts: hosts.collect(),
                ..Self::default()
            };
        }
        let ports = import.ports.iter().map(|port| SlicePort {
            name: port.name.clone(),
            protocol: port.protocol,
            port: port.port,
        });
        let ports: Vec<_> = ports.collect();
        let addresses = if frontends.is_empty() {
            exporters(&ports, slices, local_cluster)
        } else {
            frontends
        };
        Self {
            addresses,
            ports,
            ..Self::default()
        }
    }
}

fn cluster_of(slice: &EndpointSlice) -> Option<&str> {
    slice.imported.as_ref()?.cluster.as_deref()
}

fn hosts(slice: &EndpointSlice) -> impl Iterator<Item = ZoneHost> {
    let ready = slice.endpoints.iter().filter(|endpoint| endpoint.ready);
    ready.map(move |endpoint| {
        let hostname = endpoint
            .extra
            .as_ref()
            .and_then(|extra| extra.hostname.as_deref());
        ZoneHost {
            name: hostname.map_or_else(|| dashed(endpoint.address), label),
            cluster: label(cluster_of(slice).unwrap_or("unknown")),
            address: endpoint.address,
            ports: slice.ports.clone(),
        }
    })
}

fn label(text: &str) -> String {
    text.to_ascii_lowercase().replace('.', "-")
}

fn dashed(address: IpAddr) -> String {
    match address {
        IpAddr::V4(_) => label(&address.to_string()),
        // In full, since a label may not start or end with a dash.
        IpAddr::V6(v6) => v6
            .segments()
            .map(|segment| format!("{segment:04x}"))
            .join("-"),
    }
}

/// Without a clusterset IP, Submariner's endpoints are the exporters' ClusterIPs, which a client
/// can use as they are. As in Submariner's own DNS, this cluster is preferred while it is ready.
fn exporters(
    ports: &[SlicePort],
    slices: &[&EndpointSlice],
    local_cluster: Option<&str>,
) -> Vec<IpAddr> {
    let (mut local, mut remote) = (Vec::new(), Vec::new());
    for slice in slices {
        let producer = slice.imported.as_ref().map(|imported| imported.producer);
        if producer != Some(Producer::Submariner)
            || !ports.iter().all(|port| slice.ports.contains(port))
        {
            continue;
        }
        let is_local = local_cluster.is_some() && cluster_of(slice) == local_cluster;
        let ready = slice.endpoints.iter().filter(|endpoint| endpoint.ready);
        if is_local { &mut local } else { &mut remote }
            .extend(ready.map(|endpoint| endpoint.address));
    }
    if local.is_empty() { remote } else { local }
}
