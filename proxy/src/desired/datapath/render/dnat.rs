//! The nftables data path: each frontend's backends fill numbered slots of one map.

use std::net::IpAddr;

use super::{Balancer, has_in_cluster_pool};
use crate::{
    desired::{
        datapath::{
            AddrPort, Clients, Entry, FrontendEntries, FrontendSet, Selection, SharedChain, slots,
        },
        plan::PortPlan,
    },
    model::{Reason, Socket, Warning},
    support::collections::HashMap,
};

/// Weights are scaled down to about this many slots, unless there are more backends than that.
const MAX_WEIGHTED_SLOTS: u64 = 1024;
/// Source hashing spreads up to a quarter as many backends over this many slots.
const HASHED_SLOTS: usize = 256;

pub(super) struct Dnat<'a> {
    /// For the slots that backends have now.
    pub current: &'a HashMap<Socket, Box<[Entry]>>,
}

impl Dnat<'_> {
    fn current_slots(&self, frontend: Socket, wanted: Clients) -> Vec<AddrPort> {
        let entries = self.current.get(&frontend).map_or(&[][..], AsRef::as_ref);
        slots(entries)
            .filter_map(|(clients, backend)| (clients == wanted).then_some(backend))
            .collect()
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
        for (frontend, (_, desired)) in port.fronts.iter().zip(frontends) {
            let in_cluster = has_in_cluster_pool(port, frontend)
                .then_some((Clients::InCluster, frontend.inside_policy));
            for (clients, policy) in [(Clients::All, frontend.policy)]
                .into_iter()
                .chain(in_cluster)
            {
                let pool: Vec<_> = port
                    .pool(policy)
                    .map(|(backend, weight)| (backend.address.into(), weight))
                    .collect();
                if pool.is_empty() {
                    continue;
                }
                let slots = if selection != Selection::Random
                    && (2..=HASHED_SLOTS / 4).contains(&pool.len())
                {
                    rendezvous(&pool)
                } else {
                    refill(self.current_slots(frontend.socket, clients), &pool)
                };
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
                    entries.extend(pool.iter().map(|(target, _)| Entry::Member(*target)));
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

/// Gives each backend slots in proportion to its weight, moving as few as it can.
fn refill(before: Vec<AddrPort>, pool: &[(AddrPort, u32)]) -> Vec<AddrPort> {
    let divisor = pool
        .iter()
        .fold(0, |divisor, (_, weight)| gcd(divisor, *weight));
    let total: u64 = pool
        .iter()
        .map(|(_, weight)| u64::from(weight / divisor))
        .sum();
    let budget = total.min(MAX_WEIGHTED_SLOTS.max(4 * pool.len() as u64));
    let mut owed: HashMap<AddrPort, u64> = (pool.iter())
        .map(|(target, weight)| {
            (
                *target,
                ((u64::from(weight / divisor) * budget + total / 2) / total).max(1),
            )
        })
        .collect();
    let count = owed.values().sum::<u64>() as usize;
    let mut take = |target: AddrPort| {
        owed.get_mut(&target)
            .filter(|left| **left > 0)
            .map(|left| *left -= 1)
            .is_some()
    };
    let kept: Vec<_> = (0..count)
        .map(|slot| before.get(slot).copied().filter(|backend| take(*backend)))
        .collect();
    let mut homeless = pool
        .iter()
        .flat_map(|(target, _)| (0..owed[target]).map(|_| *target));
    kept.into_iter()
        .filter_map(|kept| kept.or_else(|| homeless.next()))
        .collect()
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Weighted rendezvous hashing: every node gives a client the same backend, and a backend that
/// comes or goes moves only its own clients.
fn rendezvous(pool: &[(AddrPort, u32)]) -> Vec<AddrPort> {
    let score = |slot: usize, (target, weight): &(AddrPort, u32)| {
        let address = match target.address {
            IpAddr::V4(address) => u128::from(address.to_bits()),
            IpAddr::V6(address) => address.to_bits(),
        };
        let words = [
            (address >> 64) as u64,
            address as u64,
            target.port.into(),
            slot as u64,
        ];
        let hash = words.into_iter().fold(0, |hash, word| mix(hash ^ word));
        let uniform = ((hash >> 11) as f64 + 0.5) / (1_u64 << 53) as f64;
        f64::from(*weight) / -uniform.ln()
    };
    let winner = |slot| {
        pool.iter()
            .map(|backend| (score(slot, backend), backend.0))
            .max_by(|a, b| a.0.total_cmp(&b.0))
    };
    (0..HASHED_SLOTS)
        .filter_map(|slot| Some(winner(slot)?.1))
        .collect()
}

/// One step of SplitMix64. The standard hasher may change between builds, and nodes must agree.
fn mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(ports: impl IntoIterator<Item = (u16, u32)>) -> Vec<(AddrPort, u32)> {
        let address = [10, 0, 0, 1].into();
        ports
            .into_iter()
            .map(|(port, weight)| (AddrPort { address, port }, weight))
            .collect()
    }

    fn ports(slots: &[AddrPort]) -> Vec<u16> {
        slots.iter().map(|backend| backend.port).collect()
    }

    #[test]
    fn removing_one_of_thousands_moves_one_slot() {
        let before = refill(Vec::new(), &pool((1..=5000).map(|port| (port, 1))));
        let after = refill(before.clone(), &pool((2..=5000).map(|port| (port, 1))));
        assert_eq!(after.len(), 4999);
        assert_eq!(after[0].port, 5000);
        assert_eq!(after[1..], before[1..4999]);
    }

    #[test]
    fn slots_follow_weights_and_stay_bounded() {
        assert_eq!(
            ports(&refill(Vec::new(), &pool([(1, 30), (2, 10)]))),
            [1, 1, 1, 2]
        );
        let slots = ports(&refill(Vec::new(), &pool([(1, 65_535), (2, 1)])));
        assert_eq!((slots.len(), slots.last()), (1025, Some(&2)));
    }

    #[test]
    fn a_hashed_backend_that_goes_moves_only_its_own_slots() {
        let before = rendezvous(&pool([(1, 1), (2, 1), (3, 1)]));
        let after = rendezvous(&pool([(1, 1), (3, 1)]));
        assert!(
            before
                .iter()
                .zip(&after)
                .all(|(old, new)| old.port == 2 || old == new)
        );
        let share = before.iter().filter(|backend| backend.port == 2).count();
        assert!((60..110).contains(&share), "{share} of 256");
    }
}
