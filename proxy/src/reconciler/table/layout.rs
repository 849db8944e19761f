//! Which sets and chains the table needs for the elements that it has.

use std::collections::{BTreeMap, BTreeSet};

use portway_nft::Layout;

use super::{
    chains::{Fixed, NAMING_RANGES},
    sets::{Item, Part, SetId},
};
use crate::{
    model::{DetectLocal, Family, Protocol},
    reconciler::{
        DataPath, Plumbing, Ranges, Settings,
        desired::{Entry, Routine},
    },
};

/// Counts the elements, wanted or still in the kernel, that need each part and routine.
#[derive(Default)]
pub(super) struct Usage {
    parts: BTreeMap<Part, usize>,
    routines: BTreeMap<(Family, Protocol, Routine), usize>,
}

/// All that a layout is a function of, other than the settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    parts: BTreeSet<Part>,
    routines: BTreeSet<(Family, Protocol, Routine)>,
    ranges: Option<Ranges>,
}

/// Which chains of an earlier run are left as they are.
#[derive(Clone, Copy, Default)]
pub(in crate::reconciler) enum Spared {
    #[default]
    Nothing,
    /// Those that name the cluster's ranges, until these are known. The others cannot wait: a
    /// manifest's Service may be the way to the API server.
    Ranges,
    Everything,
}

impl Usage {
    pub fn count(&mut self, item: Item, by: isize) {
        let (set, family) = item.set();
        adjust(&mut self.parts, set.part(), by);
        if let Item::Entry(front, Entry::Run(routine)) = item {
            adjust(&mut self.routines, (family, front.protocol, routine), by);
        }
    }

    pub fn shape(&self, settings: &Settings, ranges: Option<&Ranges>, plumbing: Plumbing) -> Shape {
        let mut parts: BTreeSet<_> = self.parts.keys().copied().collect();
        parts.insert(Part::Common);
        parts.insert(match settings.path {
            DataPath::Ipvs => Part::Ipvs,
            DataPath::Nftables => Part::Dnat,
        });
        parts.extend((plumbing >= Plumbing::Ipvs).then_some(Part::Ipvs));
        parts.extend((plumbing >= Plumbing::Steering).then_some(Part::Steering));
        if let DetectLocal::BridgeInterface(_) | DetectLocal::InterfaceNamePrefix(_) =
            settings.detect_local
        {
            parts.insert(Part::PodInterfaces);
        }
        Shape {
            parts,
            routines: self.routines.keys().copied().collect(),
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
            self.routines.extend(&earlier.routines);
        }
        self
    }

    pub fn layout(&self, settings: &Settings, fallback: &Ranges, spared: Spared) -> Layout {
        let sets = (SetId::ALL.iter().filter(|set| self.has(set.part())))
            .flat_map(|set| Family::ALL.map(|family| set.define(family)));
        let routines = self.routines.iter();
        let fixed = Fixed {
            settings,
            ranges: self.ranges.as_ref().unwrap_or(fallback),
            parts: &self.parts,
        };
        let (defaults, chains) = routines
            .map(|(family, protocol, it)| it.chain(*family, *protocol))
            .chain(fixed.chains())
            .partition(|it| match spared {
                Spared::Nothing => false,
                Spared::Ranges => !self.is_final() && NAMING_RANGES.contains(&&*it.name),
                Spared::Everything => true,
            });
        Layout {
            sets: sets.collect(),
            chains,
            defaults,
        }
    }
}
