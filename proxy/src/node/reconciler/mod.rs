//! The only writer of portway's kernel entries. Plans are staged, then committed in an order that never
//! exposes a frontend without its filters or leaves one without a backend.

mod commit;
mod flows;
mod inspect;
mod ref_counts;
mod report;
mod resync;
mod servers;
mod table;

use std::{collections::HashSet, net::SocketAddr, sync::Arc, time::Instant};

pub use inspect::{Fact, Facts, Subject, actual};
pub use report::{Repairs, SyncReport};

use crate::{
    desired::{
        datapath::{
            Entry, FrontendEntries, FrontendSet, IpvsRouting, KnownEndpoints, NodeSettings, Ranges,
            Renderer, Route, RouteKind, ServerSpec, SharedEntry,
        },
        plan::{Rotation, ServicePlan},
    },
    model::{DataPath, Origin, Protocol, ServiceKey, Socket, Warning},
    node::kernel::Kernel,
    support::collections::HashMap,
};

pub struct Reconciler<K> {
    kernel: K,
    settings: NodeSettings,
    services: HashMap<ServiceKey, Box<[Socket]>>,
    frontends: HashMap<Socket, FrontendState>,
    /// The routes that removed virtual servers' last connections still need.
    draining: HashMap<Socket, Route>,
    /// Frontends that are not served because another program has their virtual server.
    waiting: HashMap<Socket, ServiceKey>,
    /// Frontends whose virtual servers a stopped kube-proxy left.
    pub inheritance: Arc<HashSet<Socket>>,
    /// The link and the chains for IPVS stay in place even while no Service uses it.
    pub(crate) expects_ipvs: bool,
    limits: HashMap<ServiceKey, Vec<Limit>>,
    presumed: HashMap<ServiceKey, Vec<(Socket, SocketAddr)>>,
    table: table::Table,
    routes: ref_counts::RefCounts<Route>,
    servers: servers::VirtualServers,
    flows: flows::Flows,
    /// What the routing rule and the link were last seen to match; `None` if unknown.
    rule_and_link: Option<IpvsRouting>,
    /// Every source has been listed, so what nobody wants may go.
    pruned: bool,
}

/// Who has a frontend, and the shared entries that it holds references to.
#[derive(Default)]
struct FrontendState {
    /// `None` for what an earlier run left.
    owner: Option<ServiceKey>,
    shared: Box<[SharedEntry]>,
    /// To the frontend's address.
    route: Option<RouteKind>,
    known: KnownEndpoints,
    /// We have translated connections to it, even if it has no backend now.
    translated: bool,
}

/// A port's `max-connections`, and the virtual servers whose connections count towards it.
struct Limit {
    connections: u32,
    frontends: Vec<Socket>,
}

impl<K: Kernel> Reconciler<K> {
    /// Adopts whatever an earlier run left in the kernel, and writes nothing. `ranges` is what the
    /// configuration alone says.
    pub async fn new(
        mut kernel: K,
        settings: NodeSettings,
        ranges: Ranges,
    ) -> anyhow::Result<Self> {
        let mut table = table::Table::default();
        table.configured_ranges = ranges;
        let frontends = table.adopt(&mut kernel)?;
        let mut routes =
            ref_counts::RefCounts::counting(|route: &Route| route.kind == RouteKind::Steering);
        let found = kernel.routes().await?;
        routes.adopt(found.iter().map(|(route, _)| *route).collect());
        // Their frontends must work before any Service is listed.
        for (route, _) in found
            .iter()
            .filter(|(route, _)| route.kind == RouteKind::Steering)
        {
            table.shared.presume(SharedEntry::External(route.address));
        }
        routes.observe_with_validity(found);
        let mut servers = servers::VirtualServers::default();
        servers.observe(&mut kernel).await?;
        Ok(Self {
            kernel,
            expects_ipvs: settings.path == DataPath::Ipvs,
            settings,
            services: HashMap::default(),
            frontends: frontends
                .into_iter()
                .map(|frontend| (frontend, FrontendState::default()))
                .collect(),
            draining: HashMap::default(),
            waiting: HashMap::default(),
            inheritance: Arc::default(),
            limits: HashMap::default(),
            presumed: HashMap::default(),
            table,
            routes,
            servers,
            flows: flows::Flows::default(),
            rule_and_link: None,
            pruned: false,
        })
    }

    pub fn kernel(&mut self) -> &mut K {
        &mut self.kernel
    }

    /// Call it before the first commit.
    pub(crate) fn set_accept_mark(&mut self, mark: Option<u32>) {
        self.table.accept_mark = mark;
    }

    pub fn set_ranges(&mut self, ranges: Ranges) {
        self.table.ranges = Some(ranges);
    }

    /// Makes a plan the desired state of its Service, and returns what this node cannot do of it.
    pub fn stage(&mut self, key: &ServiceKey, plan: &ServicePlan) -> Vec<Warning> {
        let renderer = self.renderer(key.origin == Origin::Manifest);
        let (mut warnings, ports) = (renderer.limitations(plan), renderer.render(plan));
        let uses_ipvs = renderer.uses_ipvs(plan);

        self.waiting.retain(|_, waiter| waiter != key);
        let (mut held, mut limits) = (Vec::new(), Vec::new());
        for (port, frontends) in plan.ports.iter().zip(ports) {
            let first = held.len();
            for (frontend, mut desired) in frontends {
                if self.may_take(frontend, &mut desired) {
                    self.hold(frontend, Some(key), desired);
                    held.push(frontend);
                } else {
                    self.waiting.insert(frontend, key.clone());
                    warnings.push(inspect::taken_by_another_program(frontend));
                }
            }
            let limit = port.max_connections.filter(|_| uses_ipvs);
            limits.extend(limit.map(|connections| Limit {
                connections,
                frontends: held[first..].to_vec(),
            }));
        }

        held.sort_unstable();
        for frontend in self.services.remove(key).unwrap_or_default() {
            // Another Service may have won the frontend since.
            let still_its = self
                .frontends
                .get(&frontend)
                .is_some_and(|state| state.owner.as_ref() == Some(key));
            if still_its && held.binary_search(&frontend).is_err() {
                if plan.ceded.contains(&frontend) {
                    self.servers.cede(frontend);
                }
                self.hold(frontend, None, FrontendEntries::default());
            }
        }
        if !held.is_empty() {
            self.services.insert(key.clone(), held.into());
        }
        set_list(&mut self.limits, key, limits);
        set_list(&mut self.presumed, key, plan.presumed.clone());
        warnings
    }

    fn renderer(&self, trusted: bool) -> Renderer<'_> {
        Renderer {
            path: self.settings.path,
            trusted,
            missing_schedulers: &self.servers.missing,
            current: self.table.wanted(),
        }
    }

    /// Lets go of what an earlier run left and no Service has been staged for. Only the first call
    /// does anything, and it returns true.
    pub fn prune(&mut self) -> bool {
        if std::mem::replace(&mut self.pruned, true) {
            return false;
        }
        self.servers.cede_untagged();
        for frontend in self.orphans().collect::<Vec<_>>() {
            self.hold(frontend, None, FrontendEntries::default());
        }
        self.drain_unwanted_servers();
        self.table.shared.release_adopted();
        self.routes.release_adopted();
        true
    }

    /// The frontends that an earlier run left and no Service has been staged for.
    pub fn orphans(&self) -> impl Iterator<Item = Socket> {
        let unowned = self
            .frontends
            .iter()
            .filter(|(_, state)| state.owner.is_none());
        unowned.map(|(frontend, _)| *frontend)
    }

    fn drain_unwanted_servers(&mut self) {
        if self.pruned {
            self.servers
                .unwanted()
                .into_iter()
                .for_each(|frontend| self.set_server(frontend, None));
        }
    }

    /// Whether a frontend is free of other programs' virtual servers.
    fn may_take(&self, frontend: Socket, desired: &mut FrontendEntries) -> bool {
        let Some(spec) = desired
            .server
            .as_mut()
            .filter(|_| self.servers.is_foreign(frontend))
        else {
            return true;
        };
        let route = Route {
            address: frontend.address,
            kind: RouteKind::Local,
        };
        let was_on_ipvs = self.routes.is_present(route)
            || (self.table.entries(frontend)).contains(&Entry::InSet(FrontendSet::FwmarkRouted));
        // An earlier run served it with IPVS, or kube-proxy bound its address for a Service.
        spec.adoptable |= was_on_ipvs
            && self
                .frontends
                .get(&frontend)
                .is_some_and(|state| state.owner.is_none())
            || self.servers.is_adopting(frontend)
            || self.inheritance.contains(&frontend)
            || self.kernel.is_bound_by_kube_proxy(frontend.address);
        spec.adoptable
    }

    /// Replaces all that is held for a frontend. With no owner, the frontend is given up.
    fn hold(&mut self, frontend: Socket, owner: Option<&ServiceKey>, desired: FrontendEntries) {
        let FrontendEntries {
            entries,
            shared,
            route,
            server,
            known,
        } = desired;
        let old = self.frontends.remove(&frontend).unwrap_or_default();
        let known_before = old.owner.is_some().then_some(&old.known);
        let translated = old.translated || self.table.translates(frontend);
        if frontend.protocol == Protocol::Udp {
            self.flows.follow_datagrams(frontend, known_before, &known);
        } else if owner.is_some() && translated {
            let before: Vec<_> = match known_before {
                Some(before) => before.0.iter().map(|(target, _)| *target).collect(),
                None => self.table.backends(frontend).collect(),
            };
            let gone = before.into_iter().filter(|target| !known.contains(*target));
            self.flows
                .follow_streams(frontend, gone, Instant::now() + self.settings.drain_timeout);
        }

        self.table.set(frontend, entries);
        shared
            .iter()
            .for_each(|entry| self.table.shared.acquire(*entry));
        route.inspect(|route| self.routes.acquire(*route));
        self.set_server(frontend, server);
        old.shared
            .iter()
            .for_each(|entry| self.table.shared.release(*entry));
        if let Some(kind) = old.route {
            let address = frontend.address;
            self.routes.release(Route { address, kind });
        }
        if owner.is_some() {
            self.frontends.insert(
                frontend,
                FrontendState {
                    owner: owner.cloned(),
                    shared: shared.into(),
                    route: route.map(|route| route.kind),
                    known,
                    translated,
                },
            );
        }
    }

    fn set_server(&mut self, frontend: Socket, spec: Option<ServerSpec>) {
        if spec.is_some() {
            self.stop_draining(frontend);
        } else if self.servers.exists(frontend) && !self.draining.contains_key(&frontend) {
            let address = frontend.address;
            let routes =
                [RouteKind::Local, RouteKind::Steering].map(|kind| Route { address, kind });
            if let Some(route) = routes
                .into_iter()
                .find(|route| self.routes.is_present(*route))
            {
                (draining_needs(frontend, route))
                    .for_each(|entry| self.table.shared.acquire(entry));
                self.routes.acquire(route);
                self.draining.insert(frontend, route);
            }
        }
        self.servers.set(frontend, spec);
    }

    fn stop_draining(&mut self, frontend: Socket) {
        if let Some(route) = self.draining.remove(&frontend) {
            draining_needs(frontend, route).for_each(|entry| self.table.shared.release(entry));
            self.routes.release(route);
        }
    }
}

impl<K> Rotation for Reconciler<K> {
    fn carrying(&self, frontend: Socket) -> Vec<SocketAddr> {
        self.servers
            .carrying(frontend)
            .chain(self.table.backends(frontend))
            .map(Into::into)
            .collect()
    }

    fn unexplained(&self, frontend: Socket) -> Vec<SocketAddr> {
        let Some(owner) = self
            .frontends
            .get(&frontend)
            .and_then(|state| state.owner.as_ref())
        else {
            return self.carrying(frontend);
        };
        let presumed = self.presumed.get(owner).into_iter().flatten();
        presumed
            .filter(|(at, _)| *at == frontend)
            .map(|(_, backend)| *backend)
            .collect()
    }
}

/// The elements that a draining frontend keeps along with its route.
fn draining_needs(frontend: Socket, route: Route) -> impl Iterator<Item = SharedEntry> {
    let needs = match route.kind {
        RouteKind::Local => vec![SharedEntry::Owned(frontend.address)],
        RouteKind::Steering => vec![
            SharedEntry::External(frontend.address),
            SharedEntry::Draining(frontend),
        ],
    };
    needs.into_iter()
}

/// Keeps no empty list.
fn set_list<T>(lists: &mut HashMap<ServiceKey, Vec<T>>, key: &ServiceKey, list: Vec<T>) {
    lists.remove(key);
    if !list.is_empty() {
        lists.insert(key.clone(), list);
    }
}
