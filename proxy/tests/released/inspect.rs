//! `portway::inspect` as released.

use std::collections::BTreeSet;
use std::fmt::{Debug, Display};
use std::net::{IpAddr, SocketAddr};
use std::ops::AddAssign;
use std::str::FromStr;

use ipnet::IpNet;
use portway::catalog::{Catalog, ClaimKind};
use portway::inspect::explain::{
    Answer, Choice, Client, ClientKind, Entrance, Explanation, Outcome, Question, Route, explain,
};
use portway::inspect::traffic::{Counts, Meter, Reading, Traffic};
use portway::inspect::{
    BackendView, FrontView, Identity, PortView, ProxyView, Selector, ServiceView, Source, Target,
};
use portway::model::{
    Family, HealthCheck, Name, ObjectKey, Protocol, Scheduler, ServiceKey, Socket, TrafficPolicy,
    Warning,
};
use portway::plan::ServicePlan;
use portway::reconciler::DataPath;
use portway_ipvs::Stats;
use serde::{Deserialize, Serialize};

constants! {
    BackendView::PASSING: &str;
}

aliases! {
    Reading = (Traffic, Vec<(SocketAddr, Traffic)>);
}

structs! {
    Client { kind: ClientKind, address: Option<IpAddr>, assumed: bool, note: Option<String> }
    Choice { address: IpAddr, port: Option<u16>, weight: u32, out: Option<String>,
        masquerade: Option<String>, cluster: Option<Name> }
    Entrance { socket: Socket, kind: ClaimKind }
    Route { port_name: Name, fronts: Vec<Entrance>, client: Client, outcome: Outcome,
        reason: Option<String>, only_from: Vec<IpNet>, scheduler: Scheduler,
        affinity_seconds: Option<u32>, backends: Vec<Choice> }
    Question { target: Target, from: Option<Source> }
    Explanation { services: Vec<Answer>, notes: Vec<String> }
    Answer { id: Identity, routes: Vec<Route>, unserved: Option<String>, warnings: Vec<Warning> }
    Traffic { open: u64, total: Option<Counts>, per_second: Option<Counts> }
    Counts { connections: u64, packets_in: u64, packets_out: u64, bytes_in: u64, bytes_out: u64 }
    Selector { namespace: String, name: Option<String> }
    ProxyView { version: String, node: Name, companion: bool, data_path: DataPath, started: bool,
        ready: bool, healthy: bool, failure: Option<String>, uses_api: bool,
        api_data_age_seconds: Option<u64>, arguments: Vec<String> }
    Identity { kind: String, namespace: Name, name: Name }
    ServiceView { id: Identity, ports: Vec<PortView>, unserved: Option<String>,
        health_check: Option<HealthCheck>, unresolved: BTreeSet<Name>, warnings: Vec<Warning> }
    PortView { name: Name, protocol: Protocol, port: u16, family: Family, scheduler: Scheduler,
        affinity_seconds: Option<u32>, max_connections: Option<u32>, fronts: Vec<FrontView>,
        backends: Vec<BackendView>, spare_servers: Vec<Socket>, traffic: Option<Traffic> }
    FrontView { address: IpAddr, port: u16, kind: ClaimKind, policy: TrafficPolicy,
        inside_policy: TrafficPolicy, masquerade_pods: bool, masquerade_outsiders: bool,
        source_ranges: Vec<IpNet>, traffic: Option<Traffic> }
    BackendView { address: IpAddr, port: u16, weight: u32, local_weight: u32, out: Option<String>,
        probe: Option<String>, masquerade: bool, cluster: Option<Name>, traffic: Option<Traffic> }
}

enums! {
    ClientKind { Pod, Node, Outside }
    Outcome { Forwarded, Refused, Dropped }
    Source { Address(IpAddr), Any(ClientKind) }
    Target { Address(SocketAddr, Option<Protocol>), Service(Selector) }
}

implements! {
    Client: Clone, Debug, Deserialize<'static>, PartialEq, Serialize, Send, Sync;
    ClientKind: Copy, Debug, Deserialize<'static>, Eq, Serialize, Send, Sync;
    Choice: Clone, Debug, Deserialize<'static>, PartialEq, Serialize, Send, Sync;
    Entrance: Clone, Debug, Deserialize<'static>, PartialEq, Serialize, Send, Sync;
    Outcome: Copy, Debug, Deserialize<'static>, Eq, Serialize, Send, Sync;
    Route: Clone, Debug, Deserialize<'static>, PartialEq, Serialize, Send, Sync;
    Question: Clone, Debug, Deserialize<'static>, Serialize, Send, Sync;
    Explanation: Clone, Debug, Default, Deserialize<'static>, Serialize, Send, Sync;
    Answer: Clone, Debug, Deserialize<'static>, Serialize, Send, Sync;
    Traffic: AddAssign, Copy, Debug, Default, Deserialize<'static>, Eq, Serialize, From<Stats>,
        Send, Sync;
    Counts: Copy, Debug, Default, Deserialize<'static>, Eq, Serialize, Send, Sync;
    Meter: Send, Sync;
    Selector: Clone, Debug, Deserialize<'static>, Display, Eq, FromStr<Err = &'static str>,
        Serialize, Send, Sync;
    Source: Copy, Debug, Deserialize<'static>, Eq, FromStr<Err = &'static str>, Serialize, Send,
        Sync;
    Target: Clone, Debug, Deserialize<'static>, Eq, FromStr<Err = &'static str>, Serialize, Send,
        Sync;
    ProxyView: Clone, Debug, Deserialize<'static>, Serialize, Send, Sync;
    Identity: Clone, Debug, Deserialize<'static>, Display, From<&'static ObjectKey>, Serialize,
        Send, Sync;
    ServiceView: Clone, Debug, Deserialize<'static>, Serialize, Send, Sync;
    PortView: Clone, Debug, Deserialize<'static>, Serialize, Send, Sync;
    FrontView: Clone, Debug, Deserialize<'static>, Serialize, Send, Sync;
    BackendView: Clone, Debug, Deserialize<'static>, Serialize, Send, Sync;
}

functions! {
    fn Explanation::routes(this: &Explanation) -> impl Iterator<Item = &Route>;
    fn Explanation::is_forwarded(this: &Explanation) -> bool;
    fn explain(catalog: &Catalog, plan: impl Fn(&ServiceKey) -> ServicePlan, question: &Question)
        -> Explanation;
    fn Counts::combine(this: Counts, other: Counts, each: impl Fn(u64, u64) -> u64) -> Counts;
    async fn Meter::open(path: DataPath) -> anyhow::Result<Meter>;
    async fn Meter::used(this: &mut Meter) -> anyhow::Result<Vec<Socket>>;
    async fn Meter::read(this: &mut Meter, front: Socket) -> anyhow::Result<Reading>;
    async fn Meter::measure(this: &mut Meter, port: &mut PortView) -> anyhow::Result<()>;
    fn Selector::keys(this: &Selector) -> Vec<ServiceKey>;
    fn ProxyView::trouble(this: &ProxyView) -> Option<String>;
    fn ServiceView::new(catalog: &Catalog, key: &ServiceKey, plan: &ServicePlan) -> ServiceView;
    fn PortView::socket(this: &PortView, front: &FrontView) -> Socket;
    fn PortView::in_use(this: &PortView, policy: TrafficPolicy) -> usize;
    fn BackendView::draining(address: SocketAddr) -> BackendView;
    fn BackendView::socket_addr(this: &BackendView) -> SocketAddr;
    fn BackendView::weight(this: &BackendView, policy: TrafficPolicy) -> u32;
    fn BackendView::why_out(this: &BackendView, policy: TrafficPolicy) -> Option<&str>;
}
