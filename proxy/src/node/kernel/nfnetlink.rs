//! Plain nfnetlink requests, for what lies outside our own table: other tables, ipsets, the lock.

pub use portway_nft::wire::{Request, transact};
