//! Reference counts for kernel entries that several frontends share.

use std::hash::Hash;

use crate::support::collections::{HashMap, HashSet};

#[derive(Clone, Copy, Default)]
struct RefCount {
    references: u32,
    present: bool,
    /// Present, but it must be written again if it is to stay.
    invalid: bool,
}

pub(super) struct RefCounts<K> {
    counts: HashMap<K, RefCount>,
    /// Entries that the kernel has and nobody wants, or the reverse, and faulty ones.
    pending: HashSet<K>,
    /// What an earlier run left, held until it is known who still wants it.
    adopted: Vec<K>,
    is_counted: fn(&K) -> bool,
    counted: usize,
}

impl<K> Default for RefCounts<K> {
    fn default() -> Self {
        Self {
            counts: HashMap::default(),
            pending: HashSet::default(),
            adopted: Vec::new(),
            is_counted: |_| false,
            counted: 0,
        }
    }
}

impl<K: Copy + Eq + Hash> RefCounts<K> {
    /// One that knows without a search whether it has any entry of a kind.
    pub fn counting(is_counted: fn(&K) -> bool) -> Self {
        Self {
            is_counted,
            ..Self::default()
        }
    }

    /// Whether such an entry is wanted or present.
    pub fn has_counted(&self) -> bool {
        self.counted > 0
    }

    pub fn acquire(&mut self, key: K) {
        self.change(key, |count| count.references += 1);
    }

    pub fn release(&mut self, key: K) {
        self.change(key, |count| {
            count.references = count.references.saturating_sub(1)
        });
    }

    pub fn set_present(&mut self, key: K, present: bool) {
        self.change(key, |count| {
            (count.present, count.invalid) = (present, false)
        });
    }

    pub fn is_present(&self, key: K) -> bool {
        self.counts.get(&key).is_some_and(|count| count.present)
    }

    /// The entries that are wanted or present.
    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.counts.keys().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    pub fn is_settled(&self) -> bool {
        self.pending.is_empty()
    }

    /// The entries to add if `missing`, else those to delete.
    pub fn pending(&self, missing: bool) -> Vec<K> {
        let is_wanted = |key: &K| {
            self.counts
                .get(key)
                .is_some_and(|count| count.references > 0)
        };
        let pending = self.pending.iter().copied();
        pending.filter(|key| is_wanted(key) == missing).collect()
    }

    pub fn adopt(&mut self, found: Vec<K>) {
        for key in &found {
            self.change(*key, |count| {
                count.references += 1;
                count.present = true;
            });
        }
        self.adopted = found;
    }

    /// Holds an entry as if it had been adopted, whether or not the kernel has it.
    pub fn presume(&mut self, key: K) {
        self.acquire(key);
        self.adopted.push(key);
    }

    pub fn release_adopted(&mut self) {
        for key in std::mem::take(&mut self.adopted) {
            self.release(key);
        }
    }

    /// Corrects the record to what the kernel holds, and returns how many entries it had wrong.
    pub fn observe(&mut self, found: Vec<K>) -> usize {
        let found: HashSet<K> = found.into_iter().collect();
        let lost =
            (self.counts.iter()).filter(|(key, count)| count.present && !found.contains(key));
        let mut wrong: Vec<K> = lost.map(|(key, _)| *key).collect();
        wrong.extend(found.iter().filter(|key| !self.is_present(**key)));
        for key in &wrong {
            self.set_present(*key, found.contains(key));
        }
        wrong.len()
    }

    /// As [`Self::observe`], with whether each entry is valid.
    pub fn observe_with_validity(&mut self, found: Vec<(K, bool)>) -> usize {
        let mut wrong = self.observe(found.iter().map(|(key, _)| *key).collect());
        for (key, valid) in found {
            self.change(key, |count| {
                wrong += usize::from(!valid && !count.invalid);
                count.invalid = !valid;
            });
        }
        wrong
    }

    fn change(&mut self, key: K, change: impl FnOnce(&mut RefCount)) {
        let weight = usize::from((self.is_counted)(&key));
        let count = self.counts.entry(key).or_insert_with(|| {
            self.counted += weight;
            RefCount::default()
        });
        change(count);
        let (wanted, present) = (count.references > 0, count.present);
        if wanted != present || count.invalid {
            self.pending.insert(key);
            return;
        }
        if !wanted {
            self.counts.remove(&key);
            self.counted -= weight;
        }
        self.pending.remove(&key);
        // Walking a set costs its capacity, and a cold start leaves that large.
        if self.pending.is_empty() && self.pending.capacity() > 64 {
            self.pending = HashSet::default();
        }
    }
}
