//! The only writer of kernel state. Plans are staged, then committed in an order that never
//! exposes a front without its filters or leaves one without a backend.

mod commit;
mod desired;
mod flows;
mod inspect;
mod ledger;
mod lower;
mod report;
mod servers;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod upkeep;

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    sync::Arc,
    time::Instant,
};

pub use inspect::{Fact, Facts, Subject, actual};
pub use report::{Repairs, Report};
pub use servers::{TAG, front_of, service_id};
pub use settings::{DataPath, Ranges, Settings};

use self::{
    desired::{Desired, Listed, Shared},
    lower::{Balancer, Dnat, Ipvs},
};
use crate::{
    kernel::{Kernel, Route, RouteKind},
    model::{Origin, Protocol, ServiceKey, Socket, Warning},
    plan::{Rotation, ServicePlan},
};

pub struct Reconciler<K> {
    kernel: K,
    settings: Settings,
    services: HashMap<ServiceKey, Box<[Socket]>>,
    fronts: HashMap<Socket, Holding>,
    /// What a retired virtual server's last connections still need.
    lingering: HashMap<Socket, (Shared, Route)>,
    /// Fronts that are not served because another program has their virtual server.
    waiting: HashMap<Socket, ServiceKey>,
    /// Fronts whose virtual servers a stopped kube-proxy left.
    pub inheritance: Arc<HashSet<Socket>>,
    limits: HashMap<ServiceKey, Vec<Limit>>,
    table: table::Table,
    routes: ledger::Ledger<Route>,
    servers: servers::Servers,
    flows: flows::Flows,
    /// Whether the routing rule and the link were last seen in place, or absent; `None` if unknown.
    plumbed: Option<bool>,
    /// Every source has been listed, so what nobody wants may go.
    pruned: bool,
}

/// Who has a front, and the shared entries that it holds references to.
#[derive(Default)]
struct Holding {
    /// `None` for what an earlier run left.
    owner: Option<ServiceKey>,
    shared: Box<[Shared]>,
    route: Option<Route>,
    listed: Listed,
}

/// A port's `max-connections`, and the virtual servers whose connections count towards it.
struct Limit {
    connections: u32,
    fronts: Vec<Socket>,
}

impl<K: Kernel> Reconciler<K> {
    /// Adopts whatever an earlier run left in the kernel, and writes nothing. `ranges` is what the
    /// configuration alone says.
    pub async fn new(mut kernel: K, settings: Settings, ranges: Ranges) -> anyhow::Result<Self> {
        let mut table = table::Table::default();
        table.configured_ranges = ranges;
        let fronts = table.adopt(&mut kernel)?;
        let mut routes = ledger::Ledger::default();
        let found = kernel.routes().await?;
        routes.adopt(found.iter().map(|(route, _)| *route).collect());
        routes.observe(sound(found));
        let mut servers = servers::Servers::default();
        servers.observe(&mut kernel).await?;
        Ok(Self {
            kernel,
            settings,
            services: HashMap::new(),
            fronts: fronts
                .into_iter()
                .map(|front| (front, Holding::default()))
                .collect(),
            lingering: HashMap::new(),
            waiting: HashMap::new(),
            inheritance: Arc::default(),
            limits: HashMap::new(),
            table,
            routes,
            servers,
            flows: flows::Flows::default(),
            plumbed: None,
            pruned: false,
        })
    }

    pub fn kernel(&mut self) -> &mut K {
        &mut self.kernel
    }

    pub fn set_ranges(&mut self, ranges: Ranges) {
        self.table.ranges = Some(ranges);
    }

    /// Makes a plan the desired state of its Service, and returns what this node cannot do of it.
    pub fn stage(&mut self, key: &ServiceKey, plan: &ServicePlan) -> Vec<Warning> {
        let path = if plan.contested {
            DataPath::Nftables
        } else {
            self.settings.path
        };
        let balancer: &dyn Balancer = match path {
            DataPath::Nftables => &Dnat { table: &self.table },
            DataPath::Ipvs => &Ipvs {
                plan,
                trusted: key.origin == Origin::Manifest,
                missing: &self.servers.missing,
            },
        };
        let mut warnings: Vec<_> = plan
            .ports
            .iter()
            .flat_map(|port| balancer.limitations(port))
            .collect();
        let ports = lower::lower(plan, balancer);

        self.waiting.retain(|_, waiter| waiter != key);
        let (mut held, mut limits) = (Vec::new(), Vec::new());
        for (port, fronts) in plan.ports.iter().zip(ports) {
            let first = held.len();
            for (front, mut desired) in fronts {
                if self.may_take(front, &mut desired) {
                    self.hold(front, Some(key), desired);
                    held.push(front);
                } else {
                    self.waiting.insert(front, key.clone());
                    warnings.push(inspect::taken_by_another_program(front));
                }
            }
            let limit = port.max_connections.filter(|_| path == DataPath::Ipvs);
            limits.extend(limit.map(|connections| Limit {
                connections,
                fronts: held[first..].to_vec(),
            }));
        }

        held.sort_unstable();
        for front in self.services.remove(key).unwrap_or_default() {
            // Another Service may have won the front since.
            let still_its = self
                .fronts
                .get(&front)
                .is_some_and(|it| it.owner.as_ref() == Some(key));
            if still_its && held.binary_search(&front).is_err() {
                if plan.ceded.contains(&front) {
                    self.servers.cede(front);
                }
                self.hold(front, None, Desired::default());
            }
        }
        if !held.is_empty() {
            self.services.insert(key.clone(), held.into());
        }
        self.limits.remove(key);
        if !limits.is_empty() {
            self.limits.insert(key.clone(), limits);
        }
        warnings
    }

    /// Lets go of what an earlier run left and no Service has been staged for. Only the first call
    /// does anything, and it returns true.
    pub fn prune(&mut self) -> bool {
        if std::mem::replace(&mut self.pruned, true) {
            return false;
        }
        self.servers.cede_untagged();
        for front in self.orphans().collect::<Vec<_>>() {
            self.hold(front, None, Desired::default());
        }
        self.retire_unwanted_servers();
        self.table.shared.release_adopted();
        self.routes.release_adopted();
        true
    }

    /// The fronts that an earlier run left and no Service has been staged for.
    pub fn orphans(&self) -> impl Iterator<Item = Socket> {
        let unowned = self.fronts.iter().filter(|(_, it)| it.owner.is_none());
        unowned.map(|(front, _)| *front)
    }

    fn retire_unwanted_servers(&mut self) {
        if self.pruned {
            self.servers
                .unwanted()
                .into_iter()
                .for_each(|front| self.set_server(front, None));
        }
    }

    /// Whether a front is free of other programs' virtual servers.
    fn may_take(&self, front: Socket, desired: &mut Desired) -> bool {
        let Some(spec) = desired
            .server
            .as_mut()
            .filter(|_| self.servers.is_foreign(front))
        else {
            return true;
        };
        // Our table from an earlier run names it, or kube-proxy bound its address for a Service.
        spec.adoptable |= self.fronts.get(&front).is_some_and(|it| it.owner.is_none())
            || self.servers.is_adopting(front)
            || self.inheritance.contains(&front)
            || self.kernel.is_bound_by_kube_proxy(front.address);
        spec.adoptable
    }

    /// Replaces all that is held for a front. With no owner, the front is given up.
    fn hold(&mut self, front: Socket, owner: Option<&ServiceKey>, desired: Desired) {
        let Desired {
            entries,
            shared,
            route,
            server,
            listed,
        } = desired;
        let old = self.fronts.remove(&front).unwrap_or_default();
        let known_before = old.owner.as_ref().map(|_| &old.listed);
        if front.protocol == Protocol::Udp {
            self.flows.follow_datagrams(front, known_before, &listed);
        } else if owner.is_some() && self.table.translates(front) {
            let before: Vec<_> = match known_before {
                Some(before) => before.0.iter().map(|(target, _)| *target).collect(),
                None => self.table.backends(front).collect(),
            };
            let gone = before
                .into_iter()
                .filter(|target| !listed.contains(*target));
            self.flows
                .follow_streams(front, gone, Instant::now() + self.settings.drain_timeout);
        }

        self.table.set(front, entries);
        shared.iter().for_each(|it| self.table.shared.acquire(*it));
        route.inspect(|it| self.routes.acquire(*it));
        self.set_server(front, server);
        old.shared
            .iter()
            .for_each(|it| self.table.shared.release(*it));
        old.route.inspect(|it| self.routes.release(*it));
        if owner.is_some() {
            self.fronts.insert(
                front,
                Holding {
                    owner: owner.cloned(),
                    shared: shared.into(),
                    route,
                    listed,
                },
            );
        }
    }

    fn set_server(&mut self, front: Socket, spec: Option<desired::ServerSpec>) {
        if spec.is_some() {
            self.stop_lingering(front);
        } else if front.protocol != Protocol::Udp
            && self.servers.exists(front)
            && !self.lingering.contains_key(&front)
        {
            let address = front.address;
            let needs = [
                (Shared::Owned(address), RouteKind::Local),
                (Shared::Lingering(front), RouteKind::Steering),
            ];
            let mut needs = needs
                .into_iter()
                .map(|(shared, kind)| (shared, Route { address, kind }));
            if let Some((shared, route)) = needs.find(|(_, route)| self.routes.is_present(*route)) {
                self.table.shared.acquire(shared);
                self.routes.acquire(route);
                self.lingering.insert(front, (shared, route));
            }
        }
        self.servers.set(front, spec);
    }

    fn stop_lingering(&mut self, front: Socket) {
        if let Some((shared, route)) = self.lingering.remove(&front) {
            self.table.shared.release(shared);
            self.routes.release(route);
        }
    }
}

impl<K> Rotation for Reconciler<K> {
    fn carrying(&self, front: Socket) -> Vec<SocketAddr> {
        self.servers
            .carrying(front)
            .chain(self.table.backends(front))
            .map(Into::into)
            .collect()
    }
}

/// The routes that can stay as they are.
fn sound(routes: Vec<(Route, bool)>) -> Vec<Route> {
    routes
        .into_iter()
        .filter_map(|(route, sound)| sound.then_some(route))
        .collect()
}
