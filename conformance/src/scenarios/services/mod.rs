//! What Kubernetes asks of any service proxy.

mod affinity;
mod changes;
mod cluster_ip;
mod controller_manager;
mod external;
mod health_check_port;
mod local_detection;
mod masquerade;
mod node_port;
mod parity;
mod selection;
mod source_ranges;
mod topology;
mod traffic_policy;

use super::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    let files = [
        affinity::scenarios(),
        changes::scenarios(),
        cluster_ip::scenarios(),
        controller_manager::scenarios(),
        external::scenarios(),
        health_check_port::scenarios(),
        local_detection::scenarios(),
        masquerade::scenarios(),
        node_port::scenarios(),
        parity::scenarios(),
        selection::scenarios(),
        source_ranges::scenarios(),
        topology::scenarios(),
        traffic_policy::scenarios(),
    ];
    files.into_iter().flatten().collect()
}
