//! How the rules see a client.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{
    admin::inspect::Source,
    desired::{catalog::Catalog, plan::Frontend},
    model::{ClaimKind, DetectLocal, Family},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClientKind {
    Pod,
    /// This node itself, or a pod on its network.
    Node,
    Outside,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Client {
    /// What the rules take it for.
    pub kind: ClientKind,
    pub address: Option<IpAddr>,
    /// The question named no client, so this is the frontend's usual one.
    pub assumed: bool,
    pub note: Option<String>,
}

impl Client {
    pub(super) fn of(catalog: &Catalog, from: Option<Source>, frontend: &Frontend) -> Self {
        let (kind, address) = match from {
            Some(Source::Address(address)) => (classify(catalog, address), Some(address)),
            Some(Source::Any(kind)) => (kind, None),
            None if ClaimKind::is_external(frontend.kind) => (ClientKind::Outside, None),
            None => (ClientKind::Pod, None),
        };
        let is_pod = address.map_or(kind == ClientKind::Pod, |address| {
            catalog.is_pod_address(address)
        });
        let recognised =
            kind != ClientKind::Outside && catalog.detects_pods(frontend.socket.family());
        let unrecognised = is_pod && kind != ClientKind::Node && !recognised;
        let own_pods = catalog.own_node().map_or(&[][..], |node| &node.pod_cidrs);
        let elsewhere = address.is_some_and(|address| {
            let has_own =
                (own_pods.iter()).any(|cidr| Family::of(cidr.addr()) == Family::of(address));
            let other_node = kind == ClientKind::Outside && catalog.is_node_address(address);
            other_node
                || (is_pod && has_own && !own_pods.iter().any(|cidr| cidr.contains(&address)))
        });
        let note = if elsewhere {
            Some(
                "this client seems to be on another node, which picks the backend itself; ask there",
            )
        } else {
            unrecognised.then_some(
                "pods are treated as outside clients unless --cluster-cidr or --detect-local-mode tells them apart",
            )
        };
        Self {
            kind: if unrecognised {
                ClientKind::Outside
            } else {
                kind
            },
            address,
            assumed: from.is_none(),
            note: note.map(Into::into),
        }
    }
}

fn classify(catalog: &Catalog, address: IpAddr) -> ClientKind {
    // A packet's interface cannot be known here, but this node's pods have its pod ranges.
    let pods = match catalog.policy().detect_local {
        DetectLocal::ClusterCidr | DetectLocal::NodeCidr => catalog.pod_sources(),
        _ => catalog.own_node().map_or(&[][..], |node| &node.pod_cidrs),
    };
    if address.is_loopback() || catalog.this_node().addresses.contains(&address) {
        ClientKind::Node
    } else if pods.iter().any(|cidr| cidr.contains(&address)) {
        ClientKind::Pod
    } else {
        ClientKind::Outside
    }
}
