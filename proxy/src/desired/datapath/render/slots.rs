//! Shares a frontend's numbered slots out between its backends, by weight.

use std::{iter::repeat_n, net::IpAddr};

use crate::{
    desired::{datapath::AddrPort, plan::HASHED_SLOTS},
    support::collections::HashMap,
};

/// Weights that add up to more are scaled down, but to no fewer slots than this.
const FEWEST_SCALED: u64 = 1024;
/// Rather than pass this many slots, or four for each backend, the lightest backends go without.
const MOST_SCALED: u64 = 16_384;

/// A pool's slots, as far as they are the same for every frontend that has the pool.
pub(super) enum Layout {
    /// Every node puts each backend in the same slots.
    Agreed(Vec<AddrPort>),
    /// Backends stay in the slots that they have.
    Kept(Quotas),
}

impl Layout {
    /// The pool is not empty, and no weight is 0. Weights alone take it to no more slots than `room`.
    pub fn new(pool: &[(AddrPort, u32)], is_hashed: bool, room: usize) -> Self {
        let weights = || pool.iter().map(|(_, weight)| u64::from(*weight));
        let (total, lightest) = (weights().sum::<u64>(), weights().min().unwrap_or(1));
        let backends = pool.len() as u64;
        if is_hashed && (2..=HASHED_SLOTS / 4).contains(&pool.len()) {
            let draft = rendezvous(pool);
            if total == lightest * backends {
                return Self::Agreed(draft);
            }
            let count = (total / lightest).clamp(FEWEST_SCALED, MOST_SCALED);
            let most = 1 << room.max(HASHED_SLOTS).ilog2();
            let count = (count.next_power_of_two() as usize).min(most);
            return Self::Agreed(correct(&draft, pool, count));
        }
        let exact = total / weights().fold(0, gcd);
        // The lightest backends get a whole number each, since rounding would hurt them most.
        let each = (FEWEST_SCALED.max(4 * backends) * lightest).div_ceil(total);
        let most = MOST_SCALED
            .max(4 * backends)
            .min(room.max(pool.len()) as u64);
        let count = (each * total / lightest).min(exact).min(most);
        Self::Kept(Quotas::new(pool, count as usize))
    }

    /// The backend in each slot, for a frontend whose slots hold `before`.
    pub fn fill(&self, before: impl Iterator<Item = AddrPort>) -> Vec<AddrPort> {
        let quotas = match self {
            Self::Agreed(slots) => return slots.clone(),
            Self::Kept(quotas) => quotas,
        };
        let (kept, owed) = quotas.keep(before);
        let mut homeless = owed.flat_map(|(backend, owed)| repeat_n(backend, owed));
        (kept.into_iter())
            .filter_map(|kept| kept.or_else(|| homeless.next()))
            .collect()
    }
}

/// How many slots each backend gets.
pub(super) struct Quotas {
    /// In the pool's order.
    quotas: Vec<(AddrPort, usize)>,
    positions: HashMap<AddrPort, usize>,
    count: usize,
}

impl Quotas {
    /// The members of a split's target or of a cluster have one weight, and to round each of them
    /// would multiply the error by their number. So all backends of one weight are rounded together.
    fn new(pool: &[(AddrPort, u32)], count: usize) -> Self {
        let total: u64 = pool.iter().map(|(_, weight)| u64::from(*weight)).sum();
        let mut quotas = Vec::from_iter(pool.iter().map(|(backend, _)| (*backend, 0)));
        let mut order = Vec::from_iter(0..pool.len());
        order.sort_by_key(|index| pool[*index].1);
        let (mut weighed, mut given) = (0, 0);
        for peers in order.chunk_by_mut(|a, b| pool[*a].1 == pool[*b].1) {
            weighed += u64::from(pool[peers[0]].1) * peers.len() as u64;
            // Rounded up, so that even the smallest share gets a slot.
            let share = (weighed * count as u64).div_ceil(total) as usize - given;
            given += share;
            let (each, spare) = (share / peers.len(), share % peers.len());
            if spare > 0 {
                // By address, one of two groups with the same weight could get all the spare slots.
                peers.sort_by_cached_key(|index| hash(pool[*index].0, 0));
            }
            for (rank, index) in peers.iter().enumerate() {
                quotas[*index].1 = each + usize::from(rank < spare);
            }
        }
        let backends = pool.iter().map(|(backend, _)| *backend);
        Self {
            quotas,
            positions: backends.zip(0..).collect(),
            count,
        }
    }

    /// The slots of `before` that can stay, and how many more each backend of the pool is owed.
    fn keep(
        &self,
        before: impl Iterator<Item = AddrPort>,
    ) -> (
        Vec<Option<AddrPort>>,
        impl Iterator<Item = (AddrPort, usize)>,
    ) {
        let mut owed = self.quotas.clone();
        let take = |backend| {
            let (_, left) = &mut owed[*self.positions.get(&backend)?];
            *left = left.checked_sub(1)?;
            Some(backend)
        };
        let mut kept = Vec::with_capacity(self.count);
        kept.extend(before.take(self.count).map(take));
        kept.resize(self.count, None);
        (kept, owed.into_iter())
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Weighted rendezvous hashing: every node gives a client the same backend, and a backend that
/// comes or goes moves only its own clients.
fn rendezvous(pool: &[(AddrPort, u32)]) -> Vec<AddrPort> {
    (0..HASHED_SLOTS)
        .filter_map(|slot| Some(pool[winner(pool, 0..pool.len(), slot)?].0))
        .collect()
}

/// Rendezvous hashing meets weights only on average. This cuts its slots finer, and holds a second
/// round for those that a backend has beyond its quota. The kernel scales a hash to the number of
/// slots, so the cut itself moves no client.
fn correct(draft: &[AddrPort], pool: &[(AddrPort, u32)], count: usize) -> Vec<AddrPort> {
    let quotas = Quotas::new(pool, count);
    let (kept, owed) = quotas.keep((0..count).map(|slot| draft[slot * draft.len() / count]));
    let mut owed = Vec::from_iter(owed.map(|(_, owed)| owed));
    let mut award = |slot| {
        let entrants = (0..pool.len()).filter(|index| owed[*index] > 0);
        let index = winner(pool, entrants, slot * MOST_SCALED as usize / count)?;
        owed[index] -= 1;
        Some(pool[index].0)
    };
    (kept.into_iter().enumerate())
        .filter_map(|(slot, kept)| kept.or_else(|| award(slot)))
        .collect()
}

/// Which of some positions in the pool has the best claim to a slot.
fn winner(
    pool: &[(AddrPort, u32)],
    entrants: impl Iterator<Item = usize>,
    slot: usize,
) -> Option<usize> {
    let scores = entrants.map(|index| {
        let (backend, weight) = pool[index];
        let uniform = ((hash(backend, slot) >> 11) as f64 + 0.5) / (1_u64 << 53) as f64;
        (f64::from(weight) / -uniform.ln(), index)
    });
    Some(scores.max_by(|a, b| a.0.total_cmp(&b.0))?.1)
}

fn hash(backend: AddrPort, slot: usize) -> u64 {
    let address = match backend.address {
        IpAddr::V4(address) => u128::from(address.to_bits()),
        IpAddr::V6(address) => address.to_bits(),
    };
    let words = [
        (address >> 64) as u64,
        address as u64,
        backend.port.into(),
        slot as u64,
    ];
    words.into_iter().fold(0, |hash, word| mix(hash ^ word))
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

    fn refill(before: Vec<AddrPort>, pool: &[(AddrPort, u32)]) -> Vec<AddrPort> {
        Layout::new(pool, false, usize::MAX).fill(before.into_iter())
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
        assert_eq!((slots.len(), slots.last()), (16_384, Some(&2)));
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
