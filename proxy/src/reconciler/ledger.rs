//! Reference counts for kernel entries that several fronts share.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
};

#[derive(Clone, Copy, Default)]
struct Account {
    references: u32,
    present: bool,
}

pub(super) struct Ledger<K> {
    accounts: HashMap<K, Account>,
    /// Entries that the kernel has and nobody wants, or the reverse.
    pending: HashSet<K>,
    /// What an earlier run left, held until it is known who still wants it.
    adopted: Vec<K>,
}

impl<K> Default for Ledger<K> {
    fn default() -> Self {
        Self {
            accounts: HashMap::new(),
            pending: HashSet::new(),
            adopted: Vec::new(),
        }
    }
}

impl<K: Copy + Eq + Hash> Ledger<K> {
    pub fn acquire(&mut self, key: K) {
        self.change(key, |account| account.references += 1);
    }

    pub fn release(&mut self, key: K) {
        self.change(key, |account| {
            account.references = account.references.saturating_sub(1)
        });
    }

    pub fn set_present(&mut self, key: K, present: bool) {
        self.change(key, |account| account.present = present);
    }

    pub fn is_present(&self, key: K) -> bool {
        self.accounts
            .get(&key)
            .is_some_and(|account| account.present)
    }

    pub fn is_empty(&self) -> bool {
        self.accounts.is_empty()
    }

    pub fn is_settled(&self) -> bool {
        self.pending.is_empty()
    }

    /// The entries to add if `missing`, else those to delete.
    pub fn pending(&self, missing: bool) -> Vec<K> {
        let pending = self.pending.iter().copied();
        pending
            .filter(|key| self.is_present(*key) != missing)
            .collect()
    }

    pub fn adopt(&mut self, found: Vec<K>) {
        for key in &found {
            self.change(*key, |account| {
                *account = Account {
                    references: account.references + 1,
                    present: true,
                }
            });
        }
        self.adopted = found;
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
            (self.accounts.iter()).filter(|(key, account)| account.present && !found.contains(key));
        let mut wrong: Vec<K> = lost.map(|(key, _)| *key).collect();
        wrong.extend(found.iter().filter(|key| !self.is_present(**key)));
        for key in &wrong {
            self.set_present(*key, found.contains(key));
        }
        wrong.len()
    }

    fn change(&mut self, key: K, change: impl FnOnce(&mut Account)) {
        let account = self.accounts.entry(key).or_default();
        change(account);
        let (wanted, present) = (account.references > 0, account.present);
        if wanted != present {
            self.pending.insert(key);
            return;
        }
        if !wanted {
            self.accounts.remove(&key);
        }
        self.pending.remove(&key);
        // Walking a set costs its capacity, and a cold start leaves that large.
        if self.pending.is_empty() && self.pending.capacity() > 64 {
            self.pending = HashSet::new();
        }
    }
}
