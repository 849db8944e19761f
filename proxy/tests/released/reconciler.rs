//! `portway::reconciler` as released.

use std::collections::{BTreeSet, HashSet};
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use portway::kernel::{Kernel, Linux};
use portway::model::{DetectLocal, ServiceKey, Socket, Warning};
use portway::plan::{PortPlan, Rotation, ServicePlan};
use portway::reconciler::{
    DataPath, Fact, Facts, Ranges, Reconciler, Repairs, Report, Settings, Subject, TAG, actual,
    front_of, service_id,
};
use portway_ipvs::{Flags, ServiceId};
use serde::{Deserialize, Serialize};

constants! {
    TAG: Flags;
}

aliases! {
    Facts = BTreeSet<Fact>;
}

structs! {
    Fact { subject: Subject, text: String }
    Repairs { nftables: usize, routes: usize, ipvs: usize }
    Ranges { pods: Vec<IpNet>, services: Vec<IpNet> }
    Settings { path: DataPath, detect_local: DetectLocal, steering_mark: u32,
        node_port_range: RangeInclusive<u16>, drain_timeout: Duration, sync_period: Duration }
}

public_fields! {
    Report { failures: usize, messages: Vec<String>, restage: Vec<ServiceKey>, repairs: Repairs }
    Reconciler<Linux> { inheritance: Arc<HashSet<Socket>> }
}

enums! {
    Subject { Front(Socket), Address(IpAddr) }
    DataPath { Ipvs, Nftables }
}

implements! {
    Fact: Clone, Debug, Deserialize<'static>, Ord, Serialize, Send, Sync;
    Subject: Copy, Debug, Deserialize<'static>, Display, Hash, Ord, Serialize, Send, Sync;
    Repairs: Copy, Debug, Default, Eq, Send, Sync;
    Report: Debug, Default, Send, Sync;
    DataPath: Copy, Debug, Deserialize<'static>, Eq, Serialize, Send, Sync;
    Ranges: Clone, Debug, Default, Eq, Send, Sync;
    Settings: Clone, Debug, PartialEq, Send, Sync;
    Reconciler<Linux>: Rotation, Send, Sync;
}

functions! {
    async fn actual(kernel: &mut impl Kernel, wanted: &Facts, leftovers: bool)
        -> anyhow::Result<Facts>;
    fn Report::is_node_wide(this: &Report) -> bool;
    fn Report::has_table_failure(this: &Report) -> bool;
    fn front_of(id: ServiceId) -> Option<Socket>;
    fn service_id(front: Socket) -> ServiceId;
    fn DataPath::name(this: DataPath) -> &'static str;
    async fn Reconciler::start_commit[K: Kernel](this: &mut Reconciler<K>, report: &mut Report);
    async fn Reconciler::commit[K: Kernel](this: &mut Reconciler<K>, report: &mut Report);
    fn Reconciler::owner[K: Kernel](this: &Reconciler<K>, front: Socket) -> Option<&ServiceKey>;
    fn Reconciler::fronts_of['s, K: Kernel](this: &'s Reconciler<K>, key: &ServiceKey)
        -> &'s [Socket];
    fn Reconciler::has_front[K: Kernel](this: &Reconciler<K>, front: Socket) -> bool;
    fn Reconciler::spare_servers[K: Kernel](this: &Reconciler<K>, port: &PortPlan) -> Vec<Socket>;
    fn Reconciler::qualify[K: Kernel](this: &Reconciler<K>, plan: &mut ServicePlan);
    fn Reconciler::wanted[K: Kernel](this: &Reconciler<K>, front: Socket, facts: &mut Facts);
    async fn Reconciler::observe_table[K: Kernel](this: &mut Reconciler<K>, report: &mut Report);
    async fn Reconciler::observe_routes[K: Kernel](this: &mut Reconciler<K>, report: &mut Report);
    async fn Reconciler::observe_servers[K: Kernel](this: &mut Reconciler<K>, report: &mut Report);
    async fn Reconciler::tend[K: Kernel](this: &mut Reconciler<K>, now: Instant, seconds: usize,
        is_node: impl Fn(IpAddr) -> bool, report: &mut Report);
    fn Reconciler::rest[K: Kernel](this: &Reconciler<K>) -> usize;
    async fn Reconciler::withdraw[K: Kernel](this: &mut Reconciler<K>) -> Report;
    fn Reconciler::needs_table[K: Kernel](this: &Reconciler<K>) -> bool;
    fn Reconciler::has_limits[K: Kernel](this: &Reconciler<K>) -> bool;
    fn Reconciler::is_limited[K: Kernel](this: &Reconciler<K>, key: &ServiceKey) -> bool;
    async fn Reconciler::full_backends[K: Kernel](this: &mut Reconciler<K>)
        -> Vec<(ServiceKey, Vec<Socket>)>;
    async fn Reconciler::new[K: Kernel](kernel: K, settings: Settings, ranges: Ranges)
        -> anyhow::Result<Reconciler<K>>;
    fn Reconciler::kernel[K: Kernel](this: &mut Reconciler<K>) -> &mut K;
    fn Reconciler::set_ranges[K: Kernel](this: &mut Reconciler<K>, ranges: Ranges);
    fn Reconciler::stage[K: Kernel](this: &mut Reconciler<K>, key: &ServiceKey, plan: &ServicePlan)
        -> Vec<Warning>;
    fn Reconciler::prune[K: Kernel](this: &mut Reconciler<K>) -> bool;
    fn Reconciler::orphans[K: Kernel](this: &Reconciler<K>) -> impl Iterator<Item = Socket>;
}
