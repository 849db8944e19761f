//! Our nftables table: what it should hold, and how far the kernel is from that.

mod affinity;
mod stages;
mod write;

use portway_nft::{Element, Error, Layout};

pub(super) use self::stages::Stage;
use super::ref_counts::RefCounts;
use crate::{
    desired::datapath::{
        AddrPort, Clients, Entry, FrontendSet, IpvsRouting, NodeSettings, Ranges, SharedEntry,
        ruleset::{SetId, Shape, Spared, TableEntry, Usage},
        slots,
    },
    model::{Family, Socket},
    node::kernel::Kernel,
    support::collections::{HashMap, HashSet},
};

#[derive(Default)]
pub(super) struct Table {
    /// Each list is sorted and not empty.
    wanted: HashMap<Socket, Box<[Entry]>>,
    /// What the kernel holds, only for the frontends where that differs.
    pending: HashMap<Socket, Vec<Entry>>,
    pub shared: RefCounts<SharedEntry>,
    /// Elements that someone else put in our sets.
    foreign: Vec<Element>,
    /// Backends that affinity must forget.
    stale_affinity: HashSet<(Socket, AddrPort)>,
    usage: Usage,
    /// What the kernel's chains were last seen to match.
    applied: Option<Shape>,
    /// The kernel may have chains or sets that are no longer needed.
    untrimmed: bool,
    pub spared: Spared,
    pub ranges: Option<Ranges>,
    /// Used for a new table until `ranges` is known.
    pub configured_ranges: Ranges,
    pub accept_mark: Option<u32>,
}

/// What the kernel's table holds.
#[derive(Default)]
struct Contents {
    frontends: HashMap<Socket, Vec<Entry>>,
    shared: Vec<SharedEntry>,
    foreign: Vec<Element>,
    exists: bool,
}

impl Table {
    /// Takes what an earlier run left as wanted, and returns its frontends.
    pub fn adopt(&mut self, kernel: &mut impl Kernel) -> Result<Vec<Socket>, Error> {
        let contents = read(kernel)?;
        if contents.exists {
            self.spared = Spared::Ranges;
        }
        self.untrimmed = true;
        self.foreign = contents.foreign;
        self.shared.adopt(contents.shared);
        for (frontend, entries) in contents.frontends {
            entries
                .iter()
                .for_each(|entry| self.usage.count(TableEntry::Entry(frontend, *entry), 1));
            self.wanted.insert(frontend, entries.into());
        }
        Ok(self.wanted.keys().copied().collect())
    }

    /// Reads the kernel's table again, and returns how many frontends and elements were not as thought.
    pub fn observe(&mut self, kernel: &mut impl Kernel) -> Result<usize, Error> {
        let mut contents = read(kernel)?;
        if !contents.exists {
            self.spared = Spared::Nothing;
        }
        (self.applied, self.untrimmed) = (None, true);
        let mut wrong = self.shared.observe(contents.shared) + contents.foreign.len();
        self.foreign = contents.foreign;
        let frontends: HashSet<_> = (self
            .wanted
            .keys()
            .chain(self.pending.keys())
            .chain(contents.frontends.keys()))
        .copied()
        .collect();
        for frontend in frontends {
            let actual = contents.frontends.remove(&frontend).unwrap_or_default();
            let thought = self.pending.remove(&frontend);
            wrong += usize::from(thought.as_deref().unwrap_or(self.entries(frontend)) != actual);
            if self.entries(frontend) != actual {
                self.pending.insert(frontend, actual);
            }
        }
        Ok(wrong)
    }

    pub fn set(&mut self, frontend: Socket, mut entries: Vec<Entry>) {
        entries.sort_unstable();
        entries.dedup();
        if self.entries(frontend) == entries {
            return;
        }
        let old = self.wanted.remove(&frontend).unwrap_or_default();
        if old.contains(&Entry::InSet(FrontendSet::Sticky)) {
            let staying = if entries.contains(&Entry::InSet(FrontendSet::Sticky)) {
                slots(&entries).collect()
            } else {
                HashSet::default()
            };
            // With no pool of their own, pods and the host select from everyone's.
            let merged = !staying
                .iter()
                .any(|(clients, _)| *clients == Clients::InCluster);
            let gone = slots(&old).filter(|(clients, backend)| {
                !staying.contains(&(if merged { Clients::All } else { *clients }, *backend))
            });
            self.stale_affinity
                .extend(gone.map(|(_, backend)| (frontend, backend)));
        }
        old.iter()
            .for_each(|entry| self.usage.count(TableEntry::Entry(frontend, *entry), -1));
        entries
            .iter()
            .for_each(|entry| self.usage.count(TableEntry::Entry(frontend, *entry), 1));
        if *self.pending.entry(frontend).or_insert_with(|| old.into()) == entries {
            self.pending.remove(&frontend);
        }
        if !entries.is_empty() {
            self.wanted.insert(frontend, entries.into());
        }
    }

    pub fn entries(&self, frontend: Socket) -> &[Entry] {
        self.wanted.get(&frontend).map_or(&[], AsRef::as_ref)
    }

    /// The entries that each frontend should have.
    pub fn wanted(&self) -> &HashMap<Socket, Box<[Entry]>> {
        &self.wanted
    }

    /// The backends that a frontend's slots translate to.
    pub fn backends(&self, frontend: Socket) -> impl Iterator<Item = AddrPort> {
        slots(self.entries(frontend)).map(|(_, backend)| backend)
    }

    /// Whether a frontend's connections are translated by us, and so can outlive a real server.
    pub fn translates(&self, frontend: Socket) -> bool {
        self.entries(frontend)
            .iter()
            .any(|entry| matches!(entry, Entry::DnatToServer(..) | Entry::Slot(..)))
    }

    pub fn is_pending(&self, frontend: Socket) -> bool {
        self.pending.contains_key(&frontend)
    }

    pub fn is_settled(&self) -> bool {
        self.pending.is_empty()
            && self.shared.is_settled()
            && self.foreign.is_empty()
            && self.stale_affinity.is_empty()
    }

    /// Whether the chains are thought to need no writing.
    pub fn is_current(&self, settings: &NodeSettings, routing: IpvsRouting) -> bool {
        let shape = self.usage.shape(settings, self.ranges.as_ref(), routing);
        self.applied.as_ref() == Some(&shape)
    }

    /// Adds the sets and chains that wanted elements need, and returns whether any were missing.
    pub async fn grow(
        &mut self,
        kernel: &mut impl Kernel,
        settings: &NodeSettings,
        routing: IpvsRouting,
    ) -> Result<bool, Error> {
        let mut shape = self.usage.shape(settings, self.ranges.as_ref(), routing);
        if self.applied.is_none() {
            // The chains must go on serving what the kernel holds until that has been replaced.
            let mut held = Usage::default();
            for (frontend, entries) in &self.pending {
                entries
                    .iter()
                    .for_each(|entry| held.count(TableEntry::Entry(*frontend, *entry), 1));
            }
            shape = shape.keeping(Some(&held.shape(settings, None, IpvsRouting::Nothing)));
        }
        let shape = shape.keeping(self.applied.as_ref());
        self.apply(kernel, settings, shape).await
    }

    /// Removes the sets and chains that nothing needs any more.
    pub async fn shrink(
        &mut self,
        kernel: &mut impl Kernel,
        settings: &NodeSettings,
        routing: IpvsRouting,
    ) -> Result<(), Error> {
        let shape = self.usage.shape(settings, self.ranges.as_ref(), routing);
        let is_trimmed = !self.untrimmed && self.applied.as_ref() == Some(&shape);
        if !self.is_settled() || !shape.is_final() || is_trimmed {
            return Ok(());
        }
        self.apply(kernel, settings, shape.clone()).await?;
        kernel.trim(&self.layout(&shape, settings))?;
        self.untrimmed = false;
        Ok(())
    }

    fn layout(&self, shape: &Shape, settings: &NodeSettings) -> Layout {
        shape.layout(
            settings,
            self.accept_mark,
            &self.configured_ranges,
            self.spared,
        )
    }

    async fn apply(
        &mut self,
        kernel: &mut impl Kernel,
        settings: &NodeSettings,
        shape: Shape,
    ) -> Result<bool, Error> {
        if self.applied.as_ref() == Some(&shape) {
            return Ok(false);
        }
        self.untrimmed = true;
        let wrote = kernel.ensure(&self.layout(&shape, settings)).await?;
        self.applied = Some(shape);
        Ok(wrote)
    }
}

fn read(kernel: &mut impl Kernel) -> Result<Contents, Error> {
    let names = kernel.set_names()?;
    let mut contents = Contents::default();
    for (set, family) in SetId::ALL
        .iter()
        .flat_map(|set| Family::ALL.map(|family| (*set, family)))
    {
        if set.is_learned() || !names.iter().any(|name| name == set.name(family)) {
            continue;
        }
        contents.exists = true;
        let decode = |element| TableEntry::decode(set, &element).ok_or_else(|| Box::new(element));
        for item in kernel.elements(&set.define(family), decode)? {
            match item {
                Ok(TableEntry::Entry(frontend, entry)) => {
                    contents.frontends.entry(frontend).or_default().push(entry)
                }
                Ok(TableEntry::Shared(shared)) => contents.shared.push(shared),
                Err(element) => contents.foreign.push(*element),
            }
        }
    }
    contents
        .frontends
        .values_mut()
        .for_each(|entries| entries.sort_unstable());
    Ok(contents)
}
