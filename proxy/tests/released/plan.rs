//! `portway::plan` as released.

use std::fmt::{Debug, Display};
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;
use portway::catalog::{Catalog, ClaimKind, Dependency};
use portway::model::{
    Family, HealthCheck, Name, Protocol, Scheduler, ServiceKey, Socket, TrafficPolicy, Warning,
};
use portway::plan::{Backend, Exclusion, Front, PortPlan, Rotation, ServicePlan, plan};

use crate::any;

structs! {
    ServicePlan { ports: Vec<PortPlan>, health_check: Option<HealthCheck>, contested: bool,
        ceded: Vec<Socket>, presumed: Vec<(Socket, SocketAddr)>, warnings: Vec<Warning>,
        dependencies: Vec<Dependency> }
    PortPlan { name: Name, protocol: Protocol, port: u16, family: Family, fronts: Vec<Front>,
        backends: Vec<Backend>, scheduler: Scheduler, scheduler_is_named: bool,
        affinity: Option<u32>, max_connections: Option<u32> }
    Front { socket: Socket, kind: ClaimKind, owned: bool, policy: TrafficPolicy,
        inside_policy: TrafficPolicy, masquerade_pods: bool, masquerade_outsiders: bool,
        source_ranges: Vec<IpNet>, shadowed: bool }
    Backend { address: SocketAddr, cluster_weight: u32, local_weight: u32, out: Option<Exclusion>,
        serving: bool, hairpin: bool, masquerade: bool, cluster: Option<Name> }
}

enums! {
    Exclusion { NotReady, Terminating, ProbeFailed(Arc<str>), NotYetProbed, Full, WeightZero,
        Backup, OtherZone, OtherNode, OtherCluster }
}

implements! {
    ServicePlan: Clone, Debug, Default, PartialEq, Send, Sync;
    PortPlan: Clone, Debug, PartialEq, Send, Sync;
    Front: Clone, Debug, PartialEq, Send, Sync;
    Backend: Clone, Debug, PartialEq, Send, Sync;
    Exclusion: Clone, Debug, Display, PartialEq, Send, Sync;
}

functions! {
    fn T::unexplained[T: Rotation](this: &T, front: Socket) -> Vec<SocketAddr>;
    fn plan(catalog: &Catalog, key: &ServiceKey, rotation: Option<&dyn Rotation>) -> ServicePlan;
    fn PortPlan::pool(this: &PortPlan, policy: TrafficPolicy)
        -> impl Iterator<Item = (&Backend, u32)>;
    fn PortPlan::has_backends(this: &PortPlan, policy: TrafficPolicy) -> bool;
    fn Backend::weight(this: &Backend, policy: TrafficPolicy) -> u32;
}

struct OwnRotation;

impl Rotation for OwnRotation {
    fn carrying(&self, _: Socket) -> Vec<SocketAddr> {
        any()
    }
}

const _: Option<&dyn Rotation> = None;
