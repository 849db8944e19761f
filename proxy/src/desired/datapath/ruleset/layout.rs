//! Which sets and chains the table needs for the elements that it has.

use std::collections::{BTreeMap, BTreeSet};

use portway_nft::Layout;

use super::{
    chains::{Fixed, NAMING_RANGES},
    sets::{Part, SetId, TableEntry},
};
use crate::{
    desired::datapath::{Entry, IpvsRouting, NodeSettings, Ranges, SharedChain},
    model::{DataPath, DetectLocal, Family, Protocol},
};

/// Counts the elements, wanted or still in the kernel, that need each part and shared chain.
#[derive(Default)]
pub(crate) struct Usage {
    parts: BTreeMap<Part, usize>,
    shared_chains: BTreeMap<(Family, Protocol, SharedChain), usize>,
}

/// All that a layout is a function of, other than the settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    parts: BTreeSet<Part>,
    shared_chains: BTreeSet<(Family, Protocol, SharedChain)>,
    ranges: Option<Ranges>,
}

/// Which chains of an earlier run are left as they are.
#[derive(Clone, Copy, Default)]
pub(crate) enum Spared {
    #[default]
    Nothing,
    /// Those that name the cluster's ranges, until these are known. The others cannot wait: a
    /// manifest's Service may be the way to the API server.
    Ranges,
    Everything,
}

impl Usage {
    pub fn count(&mut self, item: TableEntry, by: isize) {
        let (set, family) = item.set();
        adjust(&mut self.parts, set.part(), by);
        if let TableEntry::Entry(frontend, Entry::Jump(chain)) = item {
            adjust(
                &mut self.shared_chains,
                (family, frontend.protocol, chain),
                by,
            );
        }
    }

    pub fn shape(
        &self,
        settings: &NodeSettings,
        ranges: Option<&Ranges>,
        routing: IpvsRouting,
    ) -> Shape {
        let mut parts: BTreeSet<_> = self.parts.keys().copied().collect();
        parts.insert(Part::Common);
        parts.extend((settings.path == DataPath::Nftables).then_some(Part::Dnat));
        parts.extend((routing >= IpvsRouting::Link).then_some(Part::Ipvs));
        parts.extend((routing >= IpvsRouting::Fwmark).then_some(Part::Fwmark));
        if let DetectLocal::BridgeInterface(_) | DetectLocal::InterfaceNamePrefix(_) =
            settings.detect_local
        {
            parts.insert(Part::PodInterfaces);
        }
        Shape {
            parts,
            shared_chains: self.shared_chains.keys().copied().collect(),
            ranges: ranges.cloned(),
        }
    }
}

fn adjust<K: Ord + Copy>(counts: &mut BTreeMap<K, usize>, key: K, by: isize) {
    let count = counts.entry(key).or_default();
    *count = count.saturating_add_signed(by);
    if *count == 0 {
        counts.remove(&key);
    }
}

impl Shape {
    /// Whether the cluster's ranges are known.
    pub fn is_final(&self) -> bool {
        self.ranges.is_some()
    }

    pub fn has(&self, part: Part) -> bool {
        self.parts.contains(&part)
    }

    /// Adds what the kernel's elements may still refer to.
    pub fn keeping(mut self, earlier: Option<&Self>) -> Self {
        if let Some(earlier) = earlier {
            self.parts.extend(&earlier.parts);
            self.shared_chains.extend(&earlier.shared_chains);
        }
        self
    }

    pub fn layout(
        &self,
        settings: &NodeSettings,
        accept_mark: Option<u32>,
        fallback: &Ranges,
        spared: Spared,
    ) -> Layout {
        let sets = (SetId::ALL.iter().filter(|set| self.has(set.part())))
            .flat_map(|set| Family::ALL.map(|family| set.define(family)));
        let shared_chains = self.shared_chains.iter();
        let fixed = Fixed {
            settings,
            ranges: self.ranges.as_ref().unwrap_or(fallback),
            parts: &self.parts,
            accept_mark,
        };
        let (defaults, chains) = shared_chains
            .map(|(family, protocol, shared)| shared.chain(*family, *protocol))
            .chain(fixed.chains())
            .partition(|chain| match spared {
                Spared::Nothing => false,
                Spared::Ranges => !self.is_final() && NAMING_RANGES.contains(&&*chain.name),
                Spared::Everything => true,
            });
        Layout {
            sets: sets.collect(),
            chains,
            defaults,
        }
    }
}
