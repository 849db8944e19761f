//! The planner: a pure function from the catalog to one Service's fronts and backends.

mod candidates;
mod clusters;
mod fronts;
mod listed;
mod probing;
mod role;
mod selection;
mod settings;
mod split;
#[cfg(test)]
mod tests;
mod types;
mod weights;

use std::{collections::HashSet, net::SocketAddr};

pub use types::*;

use self::{candidates::Candidate, settings::Settings};
use crate::{
    catalog::{Catalog, Dependency},
    model::{
        Algorithm, Family, HealthCheck, Reason, Scheduler, Service, ServiceKey, ServicePort,
        Socket, Warning,
    },
};

/// What the kernel does now. It stands in for a probe or a look-up that has no result yet, so that
/// a restart changes nothing.
pub trait Rotation {
    /// The backends of a front that take new connections.
    fn carrying(&self, front: Socket) -> Vec<SocketAddr>;

    /// Those that an earlier run left, and that no plan has accounted for since.
    fn unexplained(&self, front: Socket) -> Vec<SocketAddr> {
        self.carrying(front)
    }
}

/// Plans one Service or ServiceImport. With no `rotation` it is a preview, and probes are taken
/// to pass.
pub fn plan(catalog: &Catalog, key: &ServiceKey, rotation: Option<&dyn Rotation>) -> ServicePlan {
    let Some(service) = catalog.service(key) else {
        return ServicePlan::default();
    };
    let mut planner = Planner {
        catalog,
        rotation,
        fronts: Vec::new(),
        path: Vec::new(),
        steps: 0,
        plan: ServicePlan::default(),
    };
    planner.plan_service(service);
    let mut plan = planner.plan;
    plan.warnings.sort();
    plan.warnings.dedup();
    plan
}

struct Planner<'a> {
    catalog: &'a Catalog,
    rotation: Option<&'a dyn Rotation>,
    /// The fronts of the port being planned.
    fronts: Vec<Socket>,
    /// The Services whose backends are being gathered, outermost first.
    path: Vec<&'a ServiceKey>,
    /// How many other Services the current port has borrowed backends from.
    steps: usize,
    plan: ServicePlan,
}

/// One port of one Service in one family: what backends are gathered for.
#[derive(Clone, Copy)]
struct Subject<'a> {
    service: &'a Service,
    settings: Settings<'a>,
    port: &'a ServicePort,
    family: Family,
}

impl<'a> Planner<'a> {
    fn plan_service(&mut self, service: &'a Service) {
        let settings = Settings::of(self.catalog, service);
        if !self.serves(service, settings) {
            return;
        }
        self.plan.warnings.extend_from_slice(&service.warnings);
        let addresses = self.addresses(service);
        self.check_import(service);
        let mut local = [None, None];
        for (family, local) in Family::ALL.into_iter().zip(&mut local) {
            for port in &service.ports {
                let subject = Subject {
                    service,
                    settings,
                    port,
                    family,
                };
                if let Some(ready) = self.plan_port(subject, &addresses) {
                    local.get_or_insert_with(HashSet::new).extend(ready);
                }
            }
        }
        self.check_exclusion(service);
        let [local_v4, local_v6] = local.map(|it| it.map(|ready| ready.len() as u32));
        self.plan.health_check = (service.health_check_port)
            .filter(|_| !self.kube_proxy_serves(service) && !self.plan.ports.is_empty())
            .map(|port| HealthCheck {
                port,
                local_v4,
                local_v6,
            });
    }

    /// Adds the port to the plan if it has a front, and returns its local ready addresses.
    fn plan_port(
        &mut self,
        subject: Subject<'a>,
        addresses: &[fronts::Address],
    ) -> Option<Vec<std::net::IpAddr>> {
        let fronts = self.fronts(subject, addresses);
        if fronts.is_empty() {
            return None;
        }
        self.fronts = fronts.iter().map(|front| front.socket).collect();
        self.steps = 0;
        let candidates = self.backends(subject);
        let local_ready = (candidates.iter())
            .filter(|it| {
                it.local_weight > 0.0 && it.ready && subject.service.health_check_port.is_some()
            })
            .map(|it| it.address.ip())
            .collect();
        let backends = weights::finish(candidates);
        let port = subject.port;
        let scheduler = self.scheduler(subject, &backends);
        self.plan.ports.push(PortPlan {
            name: port.name.clone(),
            protocol: port.protocol,
            port: port.port,
            family: subject.family,
            fronts,
            scheduler,
            scheduler_is_named: subject.settings.find(|it| it.scheduler.get(port)).is_some(),
            backends,
            affinity: subject.service.affinity,
            max_connections: subject.max_connections(),
        });
        Some(local_ready)
    }

    fn scheduler(&mut self, subject: Subject<'a>, backends: &[Backend]) -> Scheduler {
        let settings = subject.settings;
        let shares = !settings.split().is_empty() || !settings.cluster_weights().is_empty();
        let weighted = shares
            || (subject.listed().iter()).any(|backend| backend.weight > 1)
            || (backends.iter()).any(|backend| backend.cluster_weight > 1);
        if let Some(named) = settings.find(|it| it.scheduler.get(subject.port)) {
            let better = named.algorithm.weighted();
            if weighted && better != named.algorithm {
                let message = format!(
                    "portway.dev/scheduler {} ignores weights and shares; use {better}, or name no scheduler",
                    named.algorithm
                );
                self.warn(Reason::IneffectiveAnnotation, message);
            }
            return *named;
        }
        let mut scheduler = self.catalog.policy().scheduler;
        if shares {
            scheduler = Algorithm::Wrr.into();
        } else if subject.max_connections().is_some() {
            // Under least-connection no backend fills up while another has room.
            scheduler = Algorithm::Lc.into();
        }
        if weighted {
            scheduler.algorithm = scheduler.algorithm.weighted();
        }
        scheduler
    }

    /// The subject's own backends, weighted; `split` is not followed.
    fn own_backends(&mut self, subject: Subject<'a>) -> Vec<Candidate<'a>> {
        let mut candidates = self.gather(subject);
        self.look_through_fronts(subject, &mut candidates);
        self.apply_probes(subject, &mut candidates);
        selection::select(self.catalog, subject, &mut candidates);
        split::flatten(candidates)
    }

    /// Problems of a Service whose backends are only borrowed are reported on that Service.
    fn warn(&mut self, reason: Reason, message: String) {
        if self.path.len() <= 1 {
            self.plan.warnings.push(Warning::new(reason, message));
        }
    }

    fn depend(&mut self, dependency: Dependency) {
        self.plan.dependencies.push(dependency);
    }

    /// Looks another Service up, so that this one is planned again when that one changes.
    fn other_service(&mut self, key: ServiceKey) -> Option<&'a Service> {
        let service = self.catalog.service(&key);
        self.depend(Dependency::Service(key));
        service
    }

    /// The backends that the kernel sends this port's new connections to now.
    fn carrying(&self) -> Option<HashSet<SocketAddr>> {
        let rotation = self.rotation?;
        Some(
            (self
                .fronts
                .iter()
                .flat_map(|front| rotation.carrying(*front)))
            .collect(),
        )
    }
}

impl<'a> Subject<'a> {
    fn listed(self) -> &'a [crate::model::ListedBackend] {
        (self.settings.find(|it| it.backends.get(self.port))).map_or(&[], Vec::as_slice)
    }

    fn max_connections(self) -> Option<u32> {
        (self.settings.find(|it| it.max_connections.get(self.port))).copied()
    }

    fn socket(self, address: SocketAddr) -> Socket {
        Socket::new(address.ip(), address.port(), self.port.protocol)
    }
}
