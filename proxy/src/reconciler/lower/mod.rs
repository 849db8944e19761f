//! Lowers a plan to kernel entries. Filters and masquerading are the same on both data paths and
//! are decided here; a [`Balancer`] adds what picks the backend.

mod dnat;
mod ipvs;

pub(super) use dnat::Dnat;
pub(super) use ipvs::Ipvs;

use super::desired::{Desired, Entry, Listed, Marker, Shared};
use crate::{
    model::{Socket, TrafficPolicy, Warning},
    plan::{Front, PortPlan, ServicePlan},
};

/// Where the two data paths meet.
pub(super) trait Balancer {
    /// Adds to each front of a port what sends its connections to backends. `fronts` is in the
    /// order of `port.fronts`, and may be extended.
    fn balance(&self, port: &PortPlan, fronts: &mut Vec<(Socket, Desired)>);

    /// What the port asks for that this path cannot do.
    fn limitations(&self, port: &PortPlan) -> Vec<Warning>;
}

/// The fronts of each port, in the order of the plan's ports.
pub(super) fn lower(plan: &ServicePlan, balancer: &dyn Balancer) -> Vec<Vec<(Socket, Desired)>> {
    let lower_port = |port: &PortPlan| {
        let listed = port
            .backends
            .iter()
            .map(|it| (it.address.into(), it.serving));
        let listed = Listed(listed.collect());
        let mut fronts = (port.fronts.iter())
            .map(|front| (front.socket, common(port, front, listed.clone())))
            .collect();
        balancer.balance(port, &mut fronts);
        fronts
    };
    plan.ports.iter().map(lower_port).collect()
}

pub(super) fn limitations(plan: &ServicePlan, balancer: &dyn Balancer) -> Vec<Warning> {
    let ports = plan.ports.iter();
    ports.flat_map(|port| balancer.limitations(port)).collect()
}

fn common(port: &PortPlan, front: &Front, listed: Listed) -> Desired {
    let unserved = !port.has_backends(front.policy);
    // Where only other nodes have backends, a balancer should try one of them, not give up.
    let refused = unserved && !port.has_backends(TrafficPolicy::Cluster);
    let markers = [
        (Marker::Front, true),
        (Marker::Restricted, !front.source_ranges.is_empty()),
        (Marker::MasqueradePods, front.masquerade_pods),
        (Marker::KeepSource, !front.masquerade_outsiders),
        (Marker::Refused, refused),
        (Marker::Dropped, unserved && !refused),
    ];
    let mut entries: Vec<_> = (markers.into_iter())
        .filter_map(|(marker, applies)| applies.then_some(Entry::Marker(marker)))
        .collect();
    entries.extend(front.source_ranges.iter().copied().map(Entry::Allowed));
    let mut shared = Vec::new();
    shared.extend(front.owned.then_some(Shared::Sealed(front.socket.address)));
    // For every listed backend, so that a change of health needs no change to the table.
    for backend in &port.backends {
        entries.extend(
            backend
                .masquerade
                .then(|| Entry::Masquerade(backend.address.into())),
        );
        shared.extend(
            backend
                .hairpin
                .then(|| Shared::Hairpin(backend.address.ip())),
        );
    }
    Desired {
        entries,
        shared,
        listed,
        ..Desired::default()
    }
}

/// Whether pods and the host need other backends than outsiders get.
fn has_inside_pool(port: &PortPlan, front: &Front) -> bool {
    port.has_backends(front.inside_policy)
        && (port.backends.iter())
            .any(|it| it.weight(front.policy) != it.weight(front.inside_policy))
}
