//! Which Services must be planned again when something beyond their own objects changes.

use std::net::IpAddr;

use crate::{
    model::{Name, ProbeTarget, Protocol, ServiceKey},
    support::collections::{HashMap, HashSet},
};

/// Something that a plan read, other than its own Service, slices and claims.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Dependency {
    /// Another Service or its slices.
    Service(ServiceKey),
    /// Who holds an address.
    Address(IpAddr),
    /// Who holds a NodePort.
    NodePort(Protocol, u16),
    /// The addresses and pod ranges of all Nodes.
    Nodes,
    Probe(ProbeTarget),
    HostName(Name),
}

/// A dependency gained its first dependent, or lost its last.
#[derive(Debug, PartialEq, Eq)]
pub enum Interest {
    Began(Dependency),
    Ended(Dependency),
}

#[derive(Default)]
pub(super) struct Dependents {
    by_dependency: HashMap<Dependency, HashSet<ServiceKey>>,
    by_service: HashMap<ServiceKey, HashSet<Dependency>>,
}

impl Dependents {
    pub fn is_wanted(&self, dependency: &Dependency) -> bool {
        self.by_dependency.contains_key(dependency)
    }

    pub fn of(&self, dependency: &Dependency) -> impl Iterator<Item = &ServiceKey> {
        self.by_dependency.get(dependency).into_iter().flatten()
    }

    pub fn replace(&mut self, key: &ServiceKey, dependencies: Vec<Dependency>) -> Vec<Interest> {
        let old = self.by_service.remove(key).unwrap_or_default();
        let new: HashSet<_> = dependencies.into_iter().collect();
        let mut interests = Vec::new();
        for added in new.difference(&old) {
            let dependents = self.by_dependency.entry(added.clone()).or_default();
            if dependents.is_empty() {
                interests.push(Interest::Began(added.clone()));
            }
            dependents.insert(key.clone());
        }
        for removed in old.difference(&new) {
            if let Some(dependents) = self.by_dependency.get_mut(removed) {
                dependents.remove(key);
                if dependents.is_empty() {
                    self.by_dependency.remove(removed);
                    interests.push(Interest::Ended(removed.clone()));
                }
            }
        }
        if !new.is_empty() {
            self.by_service.insert(key.clone(), new);
        }
        interests
    }
}
