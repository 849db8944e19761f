//! `deploy/` and the image, by the commands of `docs/install.md`. `hack/test-install` runs these.

mod chart;
mod checks;
mod machines;
mod manifests;
mod static_pod;

use std::time::Instant;

use anyhow::{Context, Result};

pub use machines::Machines;

/// A scenario that has the guest to itself, and leaves no portway on it.
pub struct Walk {
    pub name: &'static str,
    pub run: fn(&mut Machines) -> Result<()>,
}

/// They share a node, in this order: each may add a control plane or kube-proxy, and none removes it.
pub fn walks() -> Vec<Walk> {
    vec![
        Walk {
            name: "the_static_pod_needs_no_api_server",
            run: static_pod::needs_no_api_server,
        },
        Walk {
            name: "the_chart_starts_a_cluster_that_has_no_kube_proxy",
            run: |machines| chart::starts_a_cluster_that_has_no_kube_proxy(machines.cluster()?),
        },
        Walk {
            name: "the_plain_manifests_swap_the_proxy_by_a_label",
            run: |machines| manifests::swap_the_proxy_by_a_label(machines.cluster()?),
        },
        Walk {
            name: "the_chart_takes_a_node_over_and_hands_it_back",
            run: |machines| chart::takes_a_node_over_and_hands_it_back(machines.cluster()?),
        },
    ]
}

/// Says how far a walk of several minutes has come.
pub fn step<T>(title: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let result = work().with_context(|| title.to_owned());
    let verdict = if result.is_ok() { "" } else { ", failed" };
    println!("        {title} ({} s{verdict})", start.elapsed().as_secs());
    result
}
