//! Backends from the `backends` annotation.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use super::{
    Planner, PortContext,
    candidates::{Candidate, CandidateOrigin},
};
use crate::{
    desired::catalog::Dependency,
    model::{ClaimKind, Family, Host, ListedBackend, Reason},
};

impl<'a> Planner<'a> {
    pub(super) fn static_candidates(&mut self, context: PortContext<'a>) -> Vec<Candidate<'a>> {
        let masquerade = context.settings.find(|annotations| annotations.masquerade) != Some(false);
        let mut candidates: Vec<Candidate<'a>> = Vec::new();
        let mut presumed: Vec<Candidate<'a>> = Vec::new();
        for backend in context.static_backends() {
            let port = (backend.port.or(context.port.target_port)).unwrap_or(context.port.port);
            let candidate = |ip| Candidate {
                weight: backend.weight,
                backup: backend.backup,
                masquerade,
                hairpin: !masquerade,
                ..Candidate::new(SocketAddr::new(ip, port), CandidateOrigin::Static)
            };
            match self.resolve(context, backend) {
                Some(ips) => candidates.extend(ips.into_iter().map(candidate)),
                None => presumed.extend(self.presume(context, port).into_iter().map(candidate)),
            }
        }
        presumed.retain(|carried| {
            candidates
                .iter()
                .all(|known| known.address != carried.address)
        });
        for frontend in &self.frontends {
            let addresses = presumed.iter().map(|carried| (*frontend, carried.address));
            self.plan.presumed.extend(addresses);
        }
        candidates.append(&mut presumed);
        candidates
    }

    /// Whether a host name of the port has had no answer yet.
    pub(super) fn awaits_a_name(&self, context: PortContext<'a>) -> bool {
        (context.static_backends().iter())
            .any(|backend| matches!(&backend.host, Host::Name(name) if self.catalog.resolved(name).is_none()))
    }

    /// The allowed addresses of the port's family; `None` while a name has no answer.
    fn resolve(
        &mut self,
        context: PortContext<'a>,
        backend: &ListedBackend,
    ) -> Option<Vec<IpAddr>> {
        let (mut ips, named) = match &backend.host {
            Host::Address(ip) => {
                self.check_family(context, *ip);
                (vec![*ip], String::new())
            }
            Host::Name(name) => {
                self.depend(Dependency::HostName(name.clone()));
                let ips = self
                    .catalog
                    .resolved(name)?
                    .iter()
                    .map(IpAddr::to_canonical);
                (ips.collect(), format!(" (from {name})"))
            }
        };
        ips.retain(|ip| Family::of(*ip) == context.family);
        ips.retain(|ip| {
            let refusal = self.catalog.admit_backend(context.service, *ip).err();
            if let Some(why) = &refusal {
                let message = format!("portway.dev/backends {ip}{named} is skipped: {why}");
                self.warn(Reason::AddressNotAllowed, message);
            }
            refusal.is_none()
        });
        Some(ips)
    }

    /// What an earlier run resolved a name to, as far as the kernel still shows it.
    fn presume(&self, context: PortContext<'a>, port: u16) -> Vec<IpAddr> {
        if self.catalog.was_edited(&context.service.key) {
            return Vec::new();
        }
        let in_a_slice = |ip: IpAddr| {
            let slices = self.catalog.slices(&context.service.key);
            slices
                .flat_map(|slice| &slice.endpoints)
                .any(|endpoint| endpoint.address == ip)
        };
        let frontends = self.frontends.iter();
        let left = frontends.filter_map(|frontend| Some(self.rotation?.unexplained(*frontend)));
        (left.flatten().collect::<BTreeSet<_>>().into_iter())
            .filter(|address| address.port() == port)
            .map(|address| address.ip())
            .filter(|ip| {
                self.catalog.admit_backend(context.service, *ip).is_ok() && !in_a_slice(*ip)
            })
            .collect()
    }

    fn check_family(&mut self, context: PortContext<'a>, ip: IpAddr) {
        let family = Family::of(ip);
        if !ClaimKind::addresses_of(context.service)
            .any(|(frontend, _)| Family::of(frontend) == family)
        {
            let message = format!(
                "portway.dev/backends {ip} is skipped: the Service has no {family} address; make it dual-stack or add an {family} portway.dev/vip"
            );
            self.warn(Reason::IneffectiveAnnotation, message);
        }
    }
}
