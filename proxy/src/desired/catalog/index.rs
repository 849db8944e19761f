//! The containers of the catalog, which holds most of the process's memory.

use std::{
    borrow::Borrow,
    hash::{Hash, Hasher},
    sync::Arc,
};

use smallvec::SmallVec;

use crate::{
    model::{EndpointSlice, ObjectKey, Service},
    support::collections::{HashMap, HashSet},
};

pub(super) trait Keyed {
    fn key(&self) -> &ObjectKey;
}

impl Keyed for Service {
    fn key(&self) -> &ObjectKey {
        &self.key
    }
}

impl Keyed for EndpointSlice {
    fn key(&self) -> &ObjectKey {
        &self.key
    }
}

/// Objects by their own keys, of which it keeps no second copy.
pub(super) struct Store<T>(HashSet<ByKey<T>>);

impl<T: Keyed> Store<T> {
    pub fn new() -> Self {
        Self(HashSet::default())
    }

    pub fn get(&self, key: &ObjectKey) -> Option<&T> {
        self.0.get(key).map(|entry| &*entry.0)
    }

    pub fn insert(&mut self, object: Arc<T>) {
        self.0.replace(ByKey(object));
    }

    pub fn remove(&mut self, key: &ObjectKey) -> Option<Arc<T>> {
        self.0.take(key).map(|entry| entry.0)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|entry| &*entry.0)
    }

    pub fn keys(&self) -> impl Iterator<Item = &ObjectKey> {
        self.values().map(T::key)
    }
}

struct ByKey<T>(Arc<T>);

impl<T: Keyed> Borrow<ObjectKey> for ByKey<T> {
    fn borrow(&self) -> &ObjectKey {
        self.0.key()
    }
}

impl<T: Keyed> Hash for ByKey<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.key().hash(state);
    }
}

impl<T: Keyed> PartialEq for ByKey<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0.key() == other.0.key()
    }
}

impl<T: Keyed> Eq for ByKey<T> {}

/// Lists that as a rule have one item.
pub(super) type Index<K, V> = HashMap<K, Few<V>>;
pub(super) type Few<V> = SmallVec<[V; 1]>;

/// Removes items from one list of an index, and the list once it is empty.
pub(super) fn remove_from<K: Eq + Hash, V>(
    index: &mut Index<K, V>,
    key: &K,
    unwanted: impl Fn(&V) -> bool,
) {
    if let Some(list) = index.get_mut(key) {
        list.retain(|item| !unwanted(item));
        if list.is_empty() {
            index.remove(key);
        }
    }
}
