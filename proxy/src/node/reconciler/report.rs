//! What came of a sync.

use std::{collections::HashSet, fmt::Display, net::IpAddr};

use crate::model::{ServiceKey, Socket};

/// The messages of a sync that fails everywhere would otherwise fill the log.
const MAX_MESSAGES: usize = 5;
/// How often a sync may halve a failed transaction: enough to find a few bad frontends among many.
const MAX_SPLITS: usize = 128;

/// What a failed write holds up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scope {
    Frontend(Socket),
    Address(IpAddr),
    Table,
    Node,
}

#[derive(Debug, Default)]
pub struct SyncReport {
    /// How many writes or reads failed. What they were for is tried again by the next commit.
    pub failures: usize,
    /// The first few of them.
    pub messages: Vec<String>,
    /// Services to stage again, because the kernel turned out to lack or hold something.
    pub restage: Vec<ServiceKey>,
    pub repairs: Repairs,
    failed: HashSet<Scope>,
    addresses: HashSet<IpAddr>,
    splits: usize,
}

/// How many entries were found changed by someone else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Repairs {
    pub nftables: usize,
    pub routes: usize,
    pub ipvs: usize,
}

impl SyncReport {
    /// Whether something failed that is not one Service's alone.
    pub fn is_node_wide(&self) -> bool {
        self.has_table_failure() || self.failed.contains(&Scope::Node)
    }

    pub fn has_table_failure(&self) -> bool {
        self.failed.contains(&Scope::Table)
    }

    pub(super) fn fail(&mut self, scope: Scope, error: impl Display) {
        self.fail_all([scope], error);
    }

    pub(super) fn fail_all(
        &mut self,
        scopes: impl IntoIterator<Item = Scope>,
        error: impl Display,
    ) {
        let mut subject = String::new();
        for scope in scopes {
            self.failed.insert(scope);
            let (address, name): (_, &dyn Display) = match &scope {
                Scope::Frontend(frontend) => (frontend.address, frontend),
                Scope::Address(address) => (*address, address),
                Scope::Table | Scope::Node => continue,
            };
            self.addresses.insert(address);
            if subject.is_empty() {
                subject = format!("{name}: ");
            }
        }
        self.failures += 1;
        if self.messages.len() < MAX_MESSAGES {
            self.messages.push(format!("{subject}{error:#}"));
        }
    }

    /// Records the error, if any, and returns whether there was none.
    pub(super) fn check<T>(&mut self, scope: Scope, result: Result<T, impl Display>) -> bool {
        result.map_err(|error| self.fail(scope, error)).is_ok()
    }

    /// Whether a frontend, or its whole address, has failed.
    pub(super) fn blocks(&self, frontend: Socket) -> bool {
        self.failed.contains(&Scope::Frontend(frontend)) || self.blocks_address(frontend.address)
    }

    pub(super) fn blocks_address(&self, address: IpAddr) -> bool {
        self.failed.contains(&Scope::Address(address))
    }

    /// Whether anything on an address has failed.
    pub(super) fn touches(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address)
    }

    pub(super) fn may_split(&mut self) -> bool {
        self.splits += 1;
        self.splits <= MAX_SPLITS
    }
}
