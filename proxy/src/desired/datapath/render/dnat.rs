//! The nftables data path: each frontend's backends fill numbered slots of one map.

use super::{Balancer, has_in_cluster_pool, slots::Layout};
use crate::{
    desired::{
        datapath::{
            AddrPort, Clients, Entry, FrontendEntries, FrontendSet, Selection, SharedChain, slots,
        },
        plan::PortPlan,
    },
    model::{Reason, Socket, TrafficPolicy, Warning},
    support::collections::HashMap,
};

pub(super) struct Dnat<'a> {
    /// For the slots that backends have now.
    pub current: &'a HashMap<Socket, Box<[Entry]>>,
    /// How many slots weights may make one frontend take.
    pub room: usize,
}

impl Dnat<'_> {
    fn current_slots(&self, frontend: Socket, wanted: Clients) -> impl Iterator<Item = AddrPort> {
        let entries = self.current.get(&frontend).map_or(&[][..], AsRef::as_ref);
        slots(entries).filter_map(move |(clients, backend)| (clients == wanted).then_some(backend))
    }
}

impl Balancer for Dnat<'_> {
    fn balance(&self, port: &PortPlan, frontends: &mut Vec<(Socket, FrontendEntries)>) {
        let selection = match (
            port.scheduler.algorithm.hashes_source(),
            port.scheduler.hash_port,
        ) {
            (false, _) => Selection::Random,
            (true, false) => Selection::HashAddress,
            (true, true) => Selection::HashAddressAndPort,
        };
        let lay_out = |policy| {
            let pool =
                (port.pool(policy)).map(|(backend, weight)| (backend.address.into(), weight));
            let pool = Vec::from_iter(pool);
            (!pool.is_empty())
                .then(|| Layout::new(&pool, selection != Selection::Random, self.room))
        };
        let (mut cluster, mut local) = (None, None);
        for (frontend, (_, desired)) in port.fronts.iter().zip(frontends) {
            let in_cluster = has_in_cluster_pool(port, frontend)
                .then_some((Clients::InCluster, frontend.inside_policy));
            for (clients, policy) in [(Clients::All, frontend.policy)]
                .into_iter()
                .chain(in_cluster)
            {
                let layout = match policy {
                    TrafficPolicy::Cluster => &mut cluster,
                    TrafficPolicy::Local => &mut local,
                };
                let Some(layout) = layout.get_or_insert_with(|| lay_out(policy)) else {
                    continue;
                };
                let slots = layout.fill(self.current_slots(frontend.socket, clients));
                let bits = slots.len().next_power_of_two().ilog2() as u8;
                let entries = &mut desired.entries;
                entries.push(Entry::Jump(SharedChain::Pick {
                    clients,
                    selection,
                    bits,
                }));
                entries.extend(
                    (0..)
                        .zip(slots)
                        .map(|(slot, backend)| Entry::Slot(clients, slot, backend)),
                );
                if port.affinity.is_some() {
                    let pool = port.pool(policy);
                    entries.extend(pool.map(|(backend, _)| Entry::Member(backend.address.into())));
                }
            }
            if let Some(timeout) = port.affinity {
                desired.entries.extend([
                    Entry::InSet(FrontendSet::Sticky),
                    Entry::Jump(SharedChain::Remember(timeout)),
                ]);
            }
        }
    }

    fn limitations(&self, port: &PortPlan) -> Vec<Warning> {
        let algorithm = port.scheduler.algorithm;
        let scheduler = (port.scheduler_is_named && algorithm.needs_ipvs())
            .then(|| format!("portway.dev/scheduler {algorithm} needs IPVS, so nodes on the nftables path pick at random by weight; name rr, wrr, sh or mh, or see in `portway status` why IPVS is not used"));
        let limit = (port.max_connections)
            .map(|limit| format!("portway.dev/max-connections {limit} needs IPVS, so nodes on the nftables path set no limit; remove it, or see in `portway status` why IPVS is not used"));
        (scheduler.into_iter().chain(limit))
            .map(|message| Warning::new(Reason::IneffectiveAnnotation, message))
            .collect()
    }
}
