//! `portway::model` as released.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arcstr::ArcStr;
use ipnet::IpNet;
use portway::inspect::Identity;
use portway::model::{
    Algorithm, Annotations, BackendsMode, ClusterAffinity, Collection, DetectLocal, DnsName,
    Endpoint, EndpointExtra, EndpointSlice, Exchange, Family, HealthCheck, Host, HttpProbe, Import,
    Imported, Kind, ListedBackend, MinHealthy, Name, Node, NodePortAddresses, Object, ObjectKey,
    Origin, PerPort, Policy, Probe, ProbeKind, ProbeTarget, Producer, Protocol, ProxyName, Reason,
    Role, Scheduler, Service, ServiceCidr, ServiceKey, ServicePort, SlicePort, Socket, TargetPort,
    Tls, TrafficPolicy, Update, Verdict, VipRange, Warning, special_purpose,
};
use serde::{Deserialize, Serialize};
use thin_vec::ThinVec;

constants! {
    Protocol::ALL: [Protocol; 3];
    Family::ALL: [Family; 2];
    Algorithm::ALL: [Algorithm; 14];
}

aliases! {
    Name = ArcStr;
    ServiceKey = ObjectKey;
}

structs! {
    Annotations { enabled: Option<bool>, vips: Vec<IpAddr>, backends: PerPort<Vec<ListedBackend>>,
        backends_mode: Option<BackendsMode>, target_port: PerPort<TargetPort>,
        masquerade: Option<bool>, probe: PerPort<Option<Arc<Probe>>>,
        min_healthy: Option<MinHealthy>, scheduler: PerPort<Scheduler>,
        max_connections: PerPort<u32>, split: Vec<(Name, u32)>, dns_name: Option<DnsName>,
        cluster_affinity: Option<ClusterAffinity>, cluster_weights: Vec<(Name, u32)> }
    PerPort<u8> { all: Option<u8>, ports: Vec<(Name, u8)> }
    ListedBackend { host: Host, port: Option<u16>, weight: u32, backup: bool }
    TargetPort { default: Option<u16>, by_cluster: Vec<(Name, u16)> }
    DnsName { host: Option<Name>, parent: Name }
    ObjectKey { namespace: Name, name: Name, kind: Kind, origin: Origin }
    Socket { address: IpAddr, port: u16, protocol: Protocol }
    Node { key: ObjectKey, addresses: Box<[IpAddr]>, pod_cidrs: Box<[IpNet]>, zone: Option<Name>,
        eligible: bool }
    Policy { role: Role, node_name: Name, cluster_name: Option<Name>, node_ips: Vec<IpAddr>,
        cluster_cidrs: Vec<IpNet>, detect_local: DetectLocal, masquerade_all: bool,
        masquerade_imports: bool, node_port_addresses: NodePortAddresses, vip_ranges: Vec<VipRange>,
        backend_cidrs: Vec<IpNet>, scheduler: Scheduler }
    VipRange { cidr: IpNet, namespace: Option<Name> }
    Probe { kind: ProbeKind, port: Option<u16>, interval: Duration, timeout: Duration, rise: u32,
        fall: u32 }
    Exchange { send: Vec<u8>, expect: Vec<u8> }
    HttpProbe { tls: Option<Tls>, method: String, path: String, host: Option<String>,
        headers: Vec<(String, String)>, body: Vec<u8>, statuses: Vec<RangeInclusive<u16>> }
    Tls { verify: bool, server_name: Option<String> }
    ProbeTarget { address: SocketAddr, probe: Arc<Probe> }
    Scheduler { algorithm: Algorithm, hash_port: bool, fallback: bool }
    Service { key: ServiceKey, uid: Box<str>, created: i64, proxy_name: ProxyName,
        cluster_ips: Box<[IpAddr]>, ports: Box<[ServicePort]>, external_ips: ThinVec<IpAddr>,
        load_balancer_ips: ThinVec<IpAddr>, source_ranges: ThinVec<IpNet>,
        health_check_port: Option<u16>, internal_policy: TrafficPolicy,
        external_policy: TrafficPolicy, affinity: Option<u32>,
        annotations: Option<Box<Annotations>>, import: Option<Box<Import>>,
        warnings: ThinVec<Warning> }
    ServicePort { name: Name, protocol: Protocol, port: u16, target_port: Option<u16>,
        node_port: Option<u16> }
    Import { headless: bool, clusters: Vec<Name>, derived: Vec<Name>, api_version: Name }
    HealthCheck { port: u16, local_v4: Option<u32>, local_v6: Option<u32> }
    ServiceCidr { key: ObjectKey, cidrs: Box<[IpNet]> }
    EndpointSlice { key: ObjectKey, service: Option<Name>, import: Option<Name>,
        imported: Option<Box<Imported>>, headless: bool, ports: Box<[SlicePort]>,
        endpoints: Box<[Endpoint]>, triggered: Option<SystemTime> }
    Imported { producer: Producer, cluster: Option<Name> }
    SlicePort { name: Name, protocol: Protocol, port: u16 }
    Endpoint { address: IpAddr, ready: bool, serving: bool, terminating: bool, node: Option<Name>,
        extra: Option<Box<EndpointExtra>> }
    EndpointExtra { hostname: Option<Name>, for_zones: Box<[Name]>, for_nodes: Box<[Name]> }
    Warning { reason: Reason, message: String }
}

enums! {
    Host { Address(IpAddr), Name(Name) }
    BackendsMode { Add, Replace }
    MinHealthy { Percent(u8), Count(u32) }
    ClusterAffinity { Local, Remote, None }
    Origin { Api, Manifest }
    Kind { Service, ServiceImport, EndpointSlice, Node, ServiceCidr }
    Protocol { Tcp, Udp, Sctp }
    Family { V4, V6 }
    Role { Replace, Companion }
    DetectLocal { ClusterCidr, NodeCidr, BridgeInterface(String), InterfaceNamePrefix(String) }
    NodePortAddresses { All, Primary, Cidrs(Vec<IpNet>) }
    ProbeKind { Tcp(Exchange), Udp(Exchange), Http(HttpProbe),
        Grpc { service: String, tls: Option<Tls> } }
    Verdict { Passing, Failing(Arc<str>) }
    Algorithm { Rr, Wrr, Lc, Wlc, Lblc, Lblcr, Dh, Sh, Mh, Sed, Nq, Fo, Ovf, Twos }
    ProxyName { Unset, Portway, Other }
    TrafficPolicy { Cluster, Local }
    Producer { Karmada, Submariner, Other }
    Object { Service(Service), Slice(EndpointSlice), Node(Node), ServiceCidr(ServiceCidr) }
    Collection { Api(Kind), Manifests }
    Update { Apply(Object), Delete(ObjectKey),
        Replace { collection: Collection, objects: Vec<Object>, unreadable: Vec<ObjectKey>, complete: bool } }
    Reason { InvalidAnnotation, UnknownAnnotation, InvalidField, IneffectiveAnnotation,
        AddressNotAllowed, AddressConflict, NoBackends, NameConflict }
}

implements! {
    Annotations: Clone, Debug, Default, PartialEq, Send, Sync;
    PerPort<u8>: Clone, Debug, Default, PartialEq, Send, Sync;
    ListedBackend: Clone, Debug, Eq, Send, Sync;
    Host: Clone, Debug, Eq, Send, Sync;
    BackendsMode: Copy, Debug, Eq, Send, Sync;
    TargetPort: Clone, Debug, Default, Eq, Send, Sync;
    MinHealthy: Copy, Debug, Eq, Send, Sync;
    DnsName: Clone, Debug, Eq, Send, Sync;
    ClusterAffinity: Copy, Debug, Eq, Send, Sync;
    Origin: Copy, Debug, Hash, Ord, Send, Sync;
    Kind: Copy, Debug, Display, Hash, Ord, Send, Sync;
    Identity: From<&'static ObjectKey>;
    ObjectKey: Clone, Debug, Display, Hash, Ord, Send, Sync;
    Protocol: Copy, Debug, Deserialize<'static>, Display, Hash, Ord, Serialize, Send, Sync;
    Family: Copy, Debug, Deserialize<'static>, Display, Hash, Ord, Serialize, Send, Sync;
    Socket: Copy, Debug, Deserialize<'static>, Display, Hash, Ord, Serialize, Send, Sync;
    Node: Clone, Debug, Eq, Send, Sync;
    Policy: Clone, Debug, Default, PartialEq, Send, Sync;
    Role: Copy, Debug, Default, Eq, Send, Sync;
    DetectLocal: Clone, Debug, Default, Eq, Send, Sync;
    NodePortAddresses: Clone, Debug, Default, Eq, Send, Sync;
    VipRange: Clone, Debug, Eq, Send, Sync;
    Probe: Clone, Debug, Eq, Hash, Send, Sync;
    ProbeKind: Clone, Debug, Eq, Hash, Send, Sync;
    Exchange: Clone, Debug, Default, Eq, Hash, Send, Sync;
    HttpProbe: Clone, Debug, Default, Eq, Hash, Send, Sync;
    Tls: Clone, Debug, Default, Eq, Hash, Send, Sync;
    ProbeTarget: Clone, Debug, Eq, Hash, Send, Sync;
    Verdict: Clone, Debug, Eq, Send, Sync;
    Scheduler: From<Algorithm>;
    Algorithm: Copy, Debug, Default, Deserialize<'static>, Display, Eq, FromStr<Err = String>, Hash,
        Serialize, Send, Sync;
    Scheduler: From<Algorithm>, Copy, Debug, Default, Deserialize<'static>, Display, Eq, Serialize,
        Send, Sync;
    Service: Clone, Debug, PartialEq, Send, Sync;
    ProxyName: Copy, Debug, Eq, Send, Sync;
    ServicePort: Clone, Debug, Eq, Send, Sync;
    TrafficPolicy: Copy, Debug, Deserialize<'static>, Eq, Serialize, Send, Sync;
    Import: Clone, Debug, Default, Eq, Send, Sync;
    HealthCheck: Copy, Debug, Deserialize<'static>, Eq, Serialize, Send, Sync;
    ServiceCidr: Clone, Debug, Eq, Send, Sync;
    EndpointSlice: Clone, Debug, PartialEq, Send, Sync;
    Imported: Clone, Debug, Eq, Send, Sync;
    Producer: Copy, Debug, Eq, Send, Sync;
    SlicePort: Clone, Debug, Eq, Send, Sync;
    Endpoint: Clone, Debug, Eq, Send, Sync;
    EndpointExtra: Clone, Debug, Default, Eq, Send, Sync;
    Object: Clone, Debug, PartialEq, Send, Sync;
    Collection: Copy, Debug, Eq, Hash, Send, Sync;
    Update: Clone, Debug, PartialEq, Send, Sync;
    Warning: Clone, Debug, Deserialize<'static>, Hash, Ord, Serialize, Send, Sync;
    Reason: Copy, Debug, Deserialize<'static>, Hash, Ord, Serialize, Send, Sync;
}

functions! {
    fn PerPort::get['s, T](this: &'s PerPort<T>, port: &ServicePort) -> Option<&'s T>;
    fn ObjectKey::new(origin: Origin, kind: Kind, namespace: &str, name: &str) -> ObjectKey;
    fn ObjectKey::sibling(this: &ObjectKey, kind: Kind, name: Name) -> ObjectKey;
    fn ObjectKey::is_api_service(this: &ObjectKey) -> bool;
    fn Protocol::from_number(number: u8) -> Option<Protocol>;
    fn Protocol::number(this: Protocol) -> u8;
    fn Family::of(address: IpAddr) -> Family;
    fn Socket::new(address: IpAddr, port: u16, protocol: Protocol) -> Socket;
    fn Socket::family(this: Socket) -> Family;
    fn Socket::socket_addr(this: Socket) -> SocketAddr;
    fn special_purpose(address: IpAddr) -> Option<&'static str>;
    fn Probe::new(kind: ProbeKind) -> Probe;
    fn ProbeKind::name(this: &ProbeKind) -> &'static str;
    fn Algorithm::name(this: Algorithm) -> &'static str;
    fn Algorithm::hashes_source(this: Algorithm) -> bool;
    fn Algorithm::needs_ipvs(this: Algorithm) -> bool;
    fn Algorithm::weighted(this: Algorithm) -> Algorithm;
    fn Service::new(key: ServiceKey) -> Service;
    fn EndpointSlice::port_for(this: &EndpointSlice, wanted: &ServicePort) -> Option<u16>;
    fn Object::key(this: &Object) -> &ObjectKey;
    fn Warning::new(reason: Reason, message: impl Into<String>) -> Warning;
}
