//! Backends from the `backends` annotation.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use super::{
    Planner, Subject,
    candidates::{Candidate, Source},
};
use crate::{
    catalog::{ClaimKind, Dependency},
    model::{Family, Host, ListedBackend, Reason},
};

impl<'a> Planner<'a> {
    pub(super) fn listed_backends(&mut self, subject: Subject<'a>) -> Vec<Candidate<'a>> {
        let masquerade = subject.settings.find(|it| it.masquerade) != Some(false);
        let mut candidates: Vec<Candidate<'a>> = Vec::new();
        let mut presumed: Vec<Candidate<'a>> = Vec::new();
        for backend in subject.listed() {
            let port = (backend.port.or(subject.port.target_port)).unwrap_or(subject.port.port);
            let candidate = |ip| Candidate {
                weight: backend.weight,
                backup: backend.backup,
                masquerade,
                hairpin: !masquerade,
                ..Candidate::new(SocketAddr::new(ip, port), Source::Listed)
            };
            match self.resolve(subject, backend) {
                Some(ips) => candidates.extend(ips.into_iter().map(candidate)),
                None => presumed.extend(self.presume(subject, port).into_iter().map(candidate)),
            }
        }
        presumed.retain(|it| candidates.iter().all(|known| known.address != it.address));
        for front in &self.fronts {
            let addresses = presumed.iter().map(|it| (*front, it.address));
            self.plan.presumed.extend(addresses);
        }
        candidates.append(&mut presumed);
        candidates
    }

    /// Whether a host name of the port has had no answer yet.
    pub(super) fn awaits_a_name(&self, subject: Subject<'a>) -> bool {
        (subject.listed().iter())
            .any(|it| matches!(&it.host, Host::Name(name) if self.catalog.resolved(name).is_none()))
    }

    /// The allowed addresses of the subject's family; `None` while a name has no answer.
    fn resolve(&mut self, subject: Subject<'a>, backend: &ListedBackend) -> Option<Vec<IpAddr>> {
        let (mut ips, named) = match &backend.host {
            Host::Address(ip) => {
                self.check_family(subject, *ip);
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
        ips.retain(|ip| Family::of(*ip) == subject.family);
        ips.retain(|ip| {
            let refusal = self.catalog.admit_backend(subject.service, *ip).err();
            if let Some(why) = &refusal {
                let message = format!("portway.dev/backends {ip}{named} is skipped: {why}");
                self.warn(Reason::AddressNotAllowed, message);
            }
            refusal.is_none()
        });
        Some(ips)
    }

    /// What an earlier run resolved a name to, as far as the kernel still shows it.
    fn presume(&self, subject: Subject<'a>, port: u16) -> Vec<IpAddr> {
        if self.catalog.was_edited(&subject.service.key) {
            return Vec::new();
        }
        let in_a_slice = |ip: IpAddr| {
            let slices = self.catalog.slices(&subject.service.key);
            slices
                .flat_map(|slice| &slice.endpoints)
                .any(|it| it.address == ip)
        };
        let fronts = self.fronts.iter();
        let left = fronts.filter_map(|front| Some(self.rotation?.unexplained(*front)));
        (left.flatten().collect::<BTreeSet<_>>().into_iter())
            .filter(|address| address.port() == port)
            .map(|address| address.ip())
            .filter(|ip| {
                self.catalog.admit_backend(subject.service, *ip).is_ok() && !in_a_slice(*ip)
            })
            .collect()
    }

    fn check_family(&mut self, subject: Subject<'a>, ip: IpAddr) {
        let family = Family::of(ip);
        if !ClaimKind::addresses_of(subject.service).any(|(front, _)| Family::of(front) == family) {
            let message = format!(
                "portway.dev/backends {ip} is skipped: the Service has no {family} address; make it dual-stack or add an {family} portway.dev/vip"
            );
            self.warn(Reason::IneffectiveAnnotation, message);
        }
    }
}
