//! Network plugins, firewalls and other software on the node, as `docs/neighbours.md` lists them.
//! With kube-proxy as the proxy under test, a scenario shows what a node did before portway came.

mod announcers;
mod aws;
mod calico;
mod cilium;
mod dns_cache;
mod drop_policies;
mod firewalls;
mod flannel;
mod host_rules;
mod kube_network_policies;
mod kube_router;
mod networkd;
mod plumbing;
mod recognition;
mod submariner;
mod tenants;
mod trial;
mod vpns;

use super::Scenario;

/// Their names begin with `neighbours::`, so that they can be run together.
pub fn scenarios() -> Vec<Scenario> {
    let files = [
        announcers::scenarios(),
        aws::scenarios(),
        calico::scenarios(),
        cilium::scenarios(),
        dns_cache::scenarios(),
        drop_policies::scenarios(),
        firewalls::scenarios(),
        flannel::scenarios(),
        host_rules::scenarios(),
        kube_network_policies::scenarios(),
        kube_router::scenarios(),
        networkd::scenarios(),
        recognition::scenarios(),
        submariner::scenarios(),
        vpns::scenarios(),
    ];
    let prefixed = |scenario: Scenario| Scenario {
        name: format!("neighbours::{}", scenario.name),
        ..scenario
    };
    files.into_iter().flatten().map(prefixed).collect()
}
