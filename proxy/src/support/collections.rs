//! The hash tables of the catalog and the reconciler.
//!
//! Their order decides the order of kernel requests, and so which request an injected fault hits.
//! Unit tests therefore hash with a fixed key: a seed must replay the same run everywhere.

#[cfg(not(test))]
type Hasher = foldhash::fast::RandomState;
#[cfg(test)]
type Hasher = foldhash::fast::FixedState;

pub type HashMap<K, V> = std::collections::HashMap<K, V, Hasher>;
pub type HashSet<T> = std::collections::HashSet<T, Hasher>;
