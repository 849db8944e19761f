//! Who asks for each address and NodePort. Services that another proxy serves count too, so every
//! node picks the same winner whatever its role.

use std::{net::IpAddr, sync::Arc};

use super::{
    Dependency,
    index::{Few, Index, remove_from},
};
use crate::{
    model::{ClaimKind, Origin, Protocol, Service, ServiceKey},
    support::collections::HashSet,
};

pub(super) struct Claim {
    pub service: Arc<Service>,
    pub kind: ClaimKind,
}

impl Claim {
    /// What the API server allocated wins, then an administrator's file, then the older object.
    fn rank(&self) -> (bool, bool, i64, &ServiceKey) {
        let from_api = self.service.key.origin == Origin::Api;
        let allocated = from_api && matches!(self.kind, ClaimKind::ClusterIp | ClaimKind::NodePort);
        (
            !allocated,
            from_api,
            self.service.created,
            &self.service.key,
        )
    }
}

/// Each list is sorted by rank, the winner first.
#[derive(Default)]
pub(super) struct Claims {
    addresses: Index<IpAddr, Claim>,
    node_ports: Index<(Protocol, u16), Claim>,
}

impl Claims {
    pub fn on_address(&self, address: IpAddr) -> &[Claim] {
        self.addresses.get(&address).map_or(&[], Few::as_slice)
    }

    pub fn on_node_port(&self, protocol: Protocol, port: u16) -> &[Claim] {
        (self.node_ports.get(&(protocol, port))).map_or(&[], Few::as_slice)
    }

    pub fn claimants(&self, dependency: &Dependency) -> impl Iterator<Item = &ServiceKey> {
        let claims = match dependency {
            Dependency::Address(address) => self.on_address(*address),
            Dependency::NodePort(protocol, port) => self.on_node_port(*protocol, *port),
            _ => &[],
        };
        claims.iter().map(|claim| &claim.service.key)
    }

    pub fn stake(&mut self, service: &Arc<Service>, changed: &mut HashSet<Dependency>) {
        let insert = |claims: &mut Few<Claim>, kind| {
            let service = service.clone();
            let claim = Claim { service, kind };
            let position = claims.partition_point(|other| other.rank() <= claim.rank());
            claims.insert(position, claim);
        };
        for (address, kind) in ClaimKind::addresses_of(service) {
            insert(self.addresses.entry(address).or_default(), kind);
            changed.insert(Dependency::Address(address));
        }
        for (protocol, port) in node_ports(service) {
            let claims = self.node_ports.entry((protocol, port)).or_default();
            insert(claims, ClaimKind::NodePort);
            changed.insert(Dependency::NodePort(protocol, port));
        }
    }

    pub fn withdraw(&mut self, service: &Service, changed: &mut HashSet<Dependency>) {
        let is_its = |claim: &Claim| claim.service.key == service.key;
        for (address, _) in ClaimKind::addresses_of(service) {
            remove_from(&mut self.addresses, &address, is_its);
            changed.insert(Dependency::Address(address));
        }
        for (protocol, port) in node_ports(service) {
            remove_from(&mut self.node_ports, &(protocol, port), is_its);
            changed.insert(Dependency::NodePort(protocol, port));
        }
    }
}

fn node_ports(service: &Service) -> impl Iterator<Item = (Protocol, u16)> {
    (service.ports.iter()).filter_map(|port| Some((port.protocol, port.node_port?)))
}
