//! `portway::catalog` as released.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use portway::catalog::{Catalog, ClaimKind, Dependency, Interest, ThisNode};
use portway::model::{
    EndpointSlice, Family, Name, Node, Policy, ProbeTarget, Protocol, Service, ServiceKey,
    ServicePort, Socket, Update, Verdict, Warning,
};
use serde::{Deserialize, Serialize};

structs! {
    ThisNode { addresses: Vec<IpAddr>, api_servers: Vec<SocketAddr>, disabled_families: Vec<Family>,
        kube_proxy_ipvs: Option<Vec<IpNet>>, kube_proxy_leftovers: bool }
}

enums! {
    ClaimKind { ClusterIp, ClustersetIp, Vip, LoadBalancer, ExternalIp, NodePort }
    Dependency { Service(ServiceKey), Address(IpAddr), NodePort(Protocol, u16), Nodes,
        Probe(ProbeTarget), HostName(Name) }
    Interest { Began(Dependency), Ended(Dependency) }
}

implements! {
    ClaimKind: Copy, Debug, Deserialize<'static>, Display, Eq, Serialize, Send, Sync;
    Dependency: Clone, Debug, Eq, Hash, Send, Sync;
    Interest: Debug, Eq, Send, Sync;
    ThisNode: Clone, Debug, Default, Eq, Send, Sync;
    Catalog: Send, Sync;
}

functions! {
    fn ClaimKind::is_external(this: ClaimKind) -> bool;
    fn ClaimKind::addresses_of(service: &Service) -> impl Iterator<Item = (IpAddr, ClaimKind)>;
    fn Catalog::admit(this: &Catalog, service: &Service, address: IpAddr, kind: ClaimKind)
        -> Result<(), Warning>;
    fn Catalog::admit_port(this: &Catalog, service: &Service, front: Socket, kind: ClaimKind)
        -> Result<(), Warning>;
    fn Catalog::may_own(this: &Catalog, service: &Service, address: IpAddr, kind: ClaimKind)
        -> bool;
    fn Catalog::service_at(this: &Catalog, front: Socket) -> Option<(&Service, &ServicePort)>;
    fn Catalog::owner_of(this: &Catalog, address: IpAddr) -> Option<&Service>;
    fn Catalog::admit_backend(this: &Catalog, service: &Service, address: IpAddr) -> Result<(),
        String>;
    fn Catalog::claimants(this: &Catalog, socket: Socket) -> impl Iterator<Item = &ServiceKey>;
    fn Catalog::apply(this: &mut Catalog, update: Update);
    fn Catalog::this_node(this: &Catalog) -> &ThisNode;
    fn Catalog::set_this_node(this: &mut Catalog, this_node: ThisNode);
    fn Catalog::own_node(this: &Catalog) -> Option<&Node>;
    fn Catalog::primary_address(this: &Catalog, family: Family) -> Option<IpAddr>;
    fn Catalog::node_port_addresses(this: &Catalog, family: Family) -> Vec<IpAddr>;
    fn Catalog::is_node_port_address(this: &Catalog, address: IpAddr) -> bool;
    fn Catalog::is_node_address(this: &Catalog, address: IpAddr) -> bool;
    fn Catalog::is_pod_address(this: &Catalog, address: IpAddr) -> bool;
    fn Catalog::pod_sources(this: &Catalog) -> &[IpNet];
    fn Catalog::detects_pods(this: &Catalog, family: Family) -> bool;
    fn Catalog::new(policy: Policy) -> Catalog;
    fn Catalog::policy(this: &Catalog) -> &Policy;
    fn Catalog::services(this: &Catalog) -> impl Iterator<Item = &Service>;
    fn Catalog::service['s](this: &'s Catalog, key: &ServiceKey) -> Option<&'s Service>;
    fn Catalog::slices['s](this: &'s Catalog, key: &ServiceKey)
        -> impl Iterator<Item = &'s EndpointSlice> + use<'s>;
    fn Catalog::derived_services(this: &Catalog, import: &Service) -> Vec<ServiceKey>;
    fn Catalog::import_of['s](this: &'s Catalog, derived: &ServiceKey) -> Option<&'s Service>;
    fn Catalog::service_cidrs(this: &Catalog) -> Vec<IpNet>;
    fn Catalog::verdict['s](this: &'s Catalog, target: &ProbeTarget) -> Option<&'s Verdict>;
    fn Catalog::set_verdict(this: &mut Catalog, target: ProbeTarget, verdict: Verdict);
    fn Catalog::resolved['s](this: &'s Catalog, name: &Name) -> Option<&'s [IpAddr]>;
    fn Catalog::set_resolved(this: &mut Catalog, name: Name, addresses: Vec<IpAddr>);
    fn Catalog::full_backends['s](this: &'s Catalog, key: &ServiceKey) -> &'s [Socket];
    fn Catalog::set_full_backends(this: &mut Catalog, key: &ServiceKey, backends: Vec<Socket>);
    fn Catalog::was_edited(this: &Catalog, key: &ServiceKey) -> bool;
    fn Catalog::depend(this: &mut Catalog, key: &ServiceKey, dependencies: Vec<Dependency>)
        -> Vec<Interest>;
    fn Catalog::forget(this: &mut Catalog, dependency: &Dependency);
    fn Catalog::take_dirty(this: &mut Catalog) -> Vec<ServiceKey>;
}
