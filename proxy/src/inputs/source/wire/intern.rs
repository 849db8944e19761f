//! One allocation for each name that many objects repeat.

use std::sync::{LazyLock, Mutex, PoisonError};

use crate::{model::Name, support::collections::HashSet};

pub fn intern(text: &str) -> Name {
    static POOL: LazyLock<Mutex<Pool>> = LazyLock::new(Mutex::default);
    let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    pool.get(text)
}

#[derive(Default)]
struct Pool {
    names: HashSet<Name>,
    prune_at: usize,
}

impl Pool {
    fn get(&mut self, text: &str) -> Name {
        if let Some(name) = self.names.get(text) {
            return name.clone();
        }
        // Pruning only when the pool has doubled keeps the cost per name constant.
        if self.names.len() >= self.prune_at {
            self.names.retain(|name| Name::strong_count(name) > Some(1));
            self.prune_at = (self.names.len() * 2).max(256);
        }
        let name = Name::from(text);
        self.names.insert(name.clone());
        name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_in_use_are_shared_and_the_rest_are_dropped() {
        let mut pool = Pool::default();
        let kept = pool.get("kept");
        for churn in 0..10_000 {
            pool.get(&churn.to_string());
        }
        assert!(Name::ptr_eq(&kept, &pool.get("kept")));
        assert!(pool.names.len() <= 256);
    }
}
