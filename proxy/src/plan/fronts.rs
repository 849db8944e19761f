//! Where a Service answers, and how each kind of client is treated there.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Front, Planner, Subject};
use crate::{
    catalog::{ClaimKind, Dependency},
    model::{Family, Kind, Origin, Reason, Service, Socket, TrafficPolicy},
};

/// An address that the Service was admitted to.
#[derive(Clone, Copy)]
pub(super) struct Address {
    ip: IpAddr,
    kind: ClaimKind,
}

impl<'a> Planner<'a> {
    pub(super) fn addresses(&mut self, service: &'a Service) -> Vec<Address> {
        let vip_only = self.kube_proxy_keeps_fronts(service);
        let disabled = &self.catalog.this_node().disabled_families;
        let mut admitted: Vec<Address> = Vec::new();
        for (ip, kind) in ClaimKind::addresses_of(service) {
            let allocated = kind == ClaimKind::ClusterIp && service.key.origin == Origin::Api;
            if !allocated {
                // The Nodes decide which claims on an address stand, our own or a rival's.
                self.depend(Dependency::Nodes);
            }
            if (vip_only && kind != ClaimKind::Vip)
                || disabled.contains(&Family::of(ip))
                || admitted.iter().any(|address| address.ip == ip)
                || (kind == ClaimKind::ClustersetIp && self.is_derived_address(service, ip))
            {
                continue;
            }
            match self.catalog.admit(service, ip, kind) {
                Ok(()) => admitted.push(Address { ip, kind }),
                Err(warning) => self.plan.warnings.push(warning),
            }
        }
        if service.key.kind == Kind::Service
            && ClaimKind::addresses_of(service).all(|(_, kind)| kind.is_external())
        {
            self.explain_missing_address(service);
        }
        admitted
    }

    fn explain_missing_address(&mut self, service: &Service) {
        let annotations = service.annotations.as_ref();
        let only_a_name =
            annotations.is_none_or(|it| it.dns_name.is_some() || it.enabled.is_some());
        if service.key.origin == Origin::Manifest || !only_a_name {
            let message = "the Service has no address to answer on; give it a clusterIP or the annotation portway.dev/vip";
            self.warn(Reason::IneffectiveAnnotation, message.into());
        }
    }

    pub(super) fn fronts(&mut self, subject: Subject<'a>, addresses: &[Address]) -> Vec<Front> {
        let Subject {
            service,
            port,
            family,
            ..
        } = subject;
        let mut wanted: Vec<(Address, u16)> = (addresses.iter())
            .filter(|address| Family::of(address.ip) == family)
            .map(|address| (*address, port.port))
            .collect();
        // As in kube-proxy, a family without a ClusterIP has no external fronts.
        if (wanted.first()).is_some_and(|(address, _)| address.kind == ClaimKind::ClusterIp) {
            self.check_udp_beside_kube_proxy(subject);
            if let Some(node_port) = port.node_port {
                let kind = ClaimKind::NodePort;
                let ips = self.catalog.node_port_addresses(family).into_iter();
                wanted.extend(ips.map(|ip| (Address { ip, kind }, node_port)));
            }
        } else {
            wanted.retain(|(address, _)| !address.kind.is_external());
        }

        let mut fronts: Vec<Front> = Vec::with_capacity(wanted.len());
        for (Address { ip, kind }, number) in wanted {
            let socket = Socket::new(ip, number, port.protocol);
            if kind != ClaimKind::NodePort && self.catalog.is_node_port_address(ip) {
                self.depend(Dependency::NodePort(port.protocol, number));
            }
            let planned = self.plan.ports.iter().flat_map(|port| &port.fronts);
            if planned.chain(&fronts).any(|front| front.socket == socket) {
                continue;
            }
            match self.catalog.admit_port(service, socket, kind) {
                Ok(()) => fronts.push(self.front(subject, socket, kind)),
                Err(warning) => self.plan.warnings.push(warning),
            }
        }
        fronts
    }

    fn front(&self, subject: Subject<'a>, socket: Socket, kind: ClaimKind) -> Front {
        let service = subject.service;
        let detects_pods = self.catalog.detects_pods(subject.family);
        let (policy, inside_policy, pods, outsiders) = if kind.is_external() {
            let masquerade = service.external_policy == TrafficPolicy::Cluster;
            (
                service.external_policy,
                TrafficPolicy::Cluster,
                masquerade,
                masquerade,
            )
        } else {
            let all = self.catalog.policy().masquerade_all;
            (
                service.internal_policy,
                service.internal_policy,
                all,
                all || detects_pods,
            )
        };
        let annotated = subject.settings.find(|it| it.masquerade);
        Front {
            socket,
            kind,
            owned: self.catalog.may_own(service, socket.address, kind),
            policy,
            inside_policy,
            masquerade_pods: annotated.unwrap_or(pods),
            // With no way to tell pods apart, the clients of an internal front are taken for pods.
            masquerade_outsiders: match annotated {
                Some(annotated) if !detects_pods && !kind.is_external() => annotated,
                _ => outsiders,
            },
            source_ranges: match kind {
                ClaimKind::LoadBalancer => self.source_ranges(service, socket),
                _ => Vec::new(),
            },
            shadowed: kind != ClaimKind::Vip && self.kube_proxy_blocks(subject, policy),
        }
    }

    fn source_ranges(&self, service: &Service, front: Socket) -> Vec<IpNet> {
        let mut ranges = service.source_ranges.to_vec();
        ranges.retain(|range| Family::of(range.addr()) == front.family());
        // A node that holds the balancer's address uses it as the source of its own connections.
        if let Some(node) = self.catalog.primary_address(front.family())
            && ranges.iter().any(|range| range.contains(&node))
        {
            ranges.push(front.address.into());
        }
        IpNet::aggregate(&ranges)
    }
}
