//! `portway::kernel` as released.

use std::collections::{HashMap, HashSet};
use std::fmt::Debug;
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};
use std::ops::BitOrAssign;

use ipnet::IpNet;
use portway::kernel::nfnetlink::{Request, transact};
use portway::kernel::{
    Interfaces, Kernel, Linux, News, Notifications, OpenFlows, Route, RouteKind, Routing, Stale,
    Sweep, TABLE, Underway, open_flows,
};
use portway::model::Family;
use portway::telemetry::Metrics;
use portway_ipvs::{Client, RealServer, ServerEntry, ServiceEntry, ServiceId};
use portway_nft::{Change, Element, Layout, Set};

use crate::any;

constants! {
    News::EVERYTHING: News;
    TABLE: &str;
}

aliases! {
    OpenFlows = HashMap<portway::model::Socket, HashMap<SocketAddr, u64>>;
    Underway = Box<dyn FnOnce() -> bool + Send + Sync>;
}

structs! {
    Interfaces { addresses: Vec<IpAddr>, bound_by_kube_proxy: HashSet<IpAddr>,
        disabled_families: Vec<Family> }
    News { table: bool, routes: bool, addresses: bool }
    Route { address: IpAddr, kind: RouteKind }
    Sweep { stale: HashMap<portway::model::Socket, Stale>,
        repaired: HashSet<portway::model::Socket>, guarded: HashSet<IpNet>,
        serving: HashMap<portway::model::Socket, HashSet<SocketAddr>> }
}

public_fields! {
    Linux { preferred_source: Option<IpAddr> }
}

enums! {
    RouteKind { Local, Steering }
    Stale { AllBut(HashSet<SocketAddr>), Only(HashSet<SocketAddr>) }
}

implements! {
    Request: Clone, Debug, Send, Sync;
    Interfaces: Clone, Debug, Default, Eq, Send, Sync;
    Linux: Kernel, Send, Sync;
    News: BitOrAssign, Copy, Debug, Default, Eq, Send, Sync;
    Notifications: Send, Sync;
    Route: Copy, Debug, Hash, Ord, Send, Sync;
    RouteKind: Copy, Debug, Hash, Ord, Send, Sync;
    Routing: Send, Sync;
    Stale: Clone, Debug, Eq, Send, Sync;
    Sweep: Debug, Default, Send, Sync;
}

functions! {
    fn Request::new(subsystem: i32, command: i32, family: i32) -> Request;
    fn Request::nftables(command: i32, family: i32) -> Request;
    fn Request::resource(this: Request, resource: u16) -> Request;
    fn Request::bytes(this: Request, kind: u16, value: &[u8]) -> Request;
    fn Request::string(this: Request, kind: u16, value: &str) -> Request;
    fn Request::send(this: &Request) -> std::io::Result<netlink_sys::Socket>;
    fn Request::dump[T, I: IntoIterator<Item = T>](this: &Request, decode: impl Fn(&[u8]) -> I)
        -> std::io::Result<Vec<T>>;
    fn transact(requests: &[Request]) -> std::io::Result<()>;
    fn open_flows() -> std::io::Result<OpenFlows>;
    fn Linux::open(ipvs: Option<Client>, metrics: Metrics) -> anyhow::Result<Linux>;
    fn Linux::notifications(this: &mut Linux) -> anyhow::Result<Notifications>;
    fn Linux::routing(this: &Linux) -> &Routing;
    fn Linux::interfaces(this: &Linux) -> &Interfaces;
    async fn Linux::read_interfaces(this: &mut Linux) -> anyhow::Result<()>;
    fn Linux::stop_sweeping(this: &mut Linux);
    async fn Notifications::next(this: &mut Notifications) -> std::io::Result<News>;
    async fn Routing::has_bridge_with(this: &Routing, wanted: impl Fn(IpAddr) -> bool)
        -> anyhow::Result<bool>;
    async fn Routing::interfaces(this: &Routing) -> anyhow::Result<Interfaces>;
    async fn Routing::unbind(this: &Routing, addresses: &[IpAddr]) -> anyhow::Result<()>;
    async fn Routing::inherit_link(this: &Routing, needed: bool) -> anyhow::Result<()>;
    fn Routing::open() -> anyhow::Result<Routing>;
    async fn Routing::routes(this: &Routing) -> anyhow::Result<Vec<(Route, Option<IpAddr>)>>;
    async fn Routing::write(this: &Routing, routes: &[Route], adding: bool, source: Option<IpAddr>)
        -> Vec<anyhow::Result<()>>;
    async fn Routing::plumb(this: &Routing, link: bool, mark: Option<u32>) -> anyhow::Result<bool>;
    async fn Routing::plumbing(this: &Routing) -> anyhow::Result<Vec<String>>;
    fn Sweep::is_empty(this: &Sweep) -> bool;
    fn Sweep::add(this: &mut Sweep, front: portway::model::Socket, stale: Stale);
}

struct OwnKernel;

impl Kernel for OwnKernel {
    async fn ensure(&mut self, _: &Layout) -> Result<bool, portway_nft::Error> {
        any()
    }
    fn trim(&mut self, _: &Layout) -> Result<bool, portway_nft::Error> {
        any()
    }
    fn set_names(&mut self) -> Result<Vec<String>, portway_nft::Error> {
        any()
    }
    fn elements<T: Ord>(
        &mut self,
        _: &Set,
        _: impl Fn(Element) -> T,
    ) -> Result<Vec<T>, portway_nft::Error> {
        any()
    }
    fn commit(&mut self, _: &[Change]) -> Result<(), portway_nft::Error> {
        any()
    }
    fn start_commit(&mut self, _: Vec<Change>) -> Underway {
        any()
    }
    async fn virtual_servers(&mut self) -> Result<Vec<ServiceEntry>, portway_ipvs::Error> {
        any()
    }
    async fn virtual_server(
        &mut self,
        _: ServiceId,
    ) -> Result<Option<ServiceEntry>, portway_ipvs::Error> {
        any()
    }
    async fn real_servers(
        &mut self,
        _: ServiceId,
    ) -> Result<Vec<ServerEntry>, portway_ipvs::Error> {
        any()
    }
    async fn real_server_settings(
        &mut self,
        _: ServiceId,
    ) -> Result<Vec<RealServer>, portway_ipvs::Error> {
        any()
    }
    async fn apply(
        &mut self,
        _: &[portway_ipvs::Request],
    ) -> Result<Vec<(usize, portway_ipvs::Error)>, portway_ipvs::Error> {
        any()
    }
    async fn routes(&mut self) -> anyhow::Result<Vec<(Route, bool)>> {
        any()
    }
    async fn write_routes(&mut self, _: &[Route], _: bool) -> Vec<anyhow::Result<()>> {
        any()
    }
    async fn plumb(&mut self, _: bool, _: Option<u32>) -> anyhow::Result<bool> {
        any()
    }
    fn is_bound_by_kube_proxy(&self, _: IpAddr) -> bool {
        any()
    }
    fn sweep(&mut self, _: Sweep) {
        any()
    }
}
