//! When, relative to routes and IPVS, each change to the table is made.

use crate::desired::datapath::{Entry, FrontendSet, SharedChain, SharedEntry};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::node::reconciler) enum Stage {
    /// Filters and masquerading, before anything answers.
    Prepare,
    /// What sends new connections one way or another, once the backends are in place.
    Switch,
    /// What the old routes and backends needed, once they are gone.
    Clear,
}

/// Whether the frontend is in the kernel, and whether it is still wanted.
#[derive(Clone, Copy)]
pub(super) struct Life {
    pub exists: bool,
    pub stays: bool,
}

impl Entry {
    pub(super) fn stage(self, adding: bool, life: Life) -> Stage {
        use FrontendSet::{
            Dropped, FwmarkRouted, KeepSource, LargeOnly, MasqueradePods, Refused, Sticky,
        };
        match (self, adding) {
            (
                Self::InSet(FwmarkRouted | Refused | Dropped | Sticky | LargeOnly)
                | Self::DnatToServer(..)
                | Self::Slot(..)
                | Self::Jump(SharedChain::Pick { .. }),
                _,
            ) => Stage::Switch,
            // A packet for a backend that is no member is dropped, so its clients are forgotten first.
            (Self::Member(_), false) => Stage::Clear,
            // Less masquerading has to wait until the backends that needed it take nothing new.
            (Self::InSet(KeepSource), true) if life.exists => Stage::Clear,
            (Self::InSet(MasqueradePods) | Self::Masquerade(_), false) => Stage::Clear,
            (_, false) if !life.stays => Stage::Clear,
            _ => Stage::Prepare,
        }
    }
}

impl SharedEntry {
    pub(super) fn stage(self, adding: bool) -> Stage {
        match self {
            Self::Sealed(_) => Stage::Switch,
            _ if adding => Stage::Prepare,
            _ => Stage::Clear,
        }
    }
}
