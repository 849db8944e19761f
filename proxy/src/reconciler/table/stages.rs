//! When, relative to routes and IPVS, each change to the table is made.

use crate::reconciler::desired::{Entry, Marker, Routine, Shared};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::reconciler) enum Stage {
    /// Filters and masquerading, before anything answers.
    Prepare,
    /// What sends new connections one way or another, once the backends are in place.
    Switch,
    /// What the old routes and backends needed, once they are gone.
    Clear,
}

/// Whether the front is in the kernel, and whether it is still wanted.
#[derive(Clone, Copy)]
pub(super) struct Life {
    pub exists: bool,
    pub stays: bool,
}

impl Entry {
    pub(super) fn stage(self, adding: bool, life: Life) -> Stage {
        use Marker::{Dropped, KeepSource, LargeOnly, MasqueradePods, Refused, Steered, Sticky};
        match (self, adding) {
            (
                Self::Marker(Steered | Refused | Dropped | Sticky | LargeOnly)
                | Self::Redirect(..)
                | Self::Slot(..)
                | Self::Run(Routine::Pick { .. }),
                _,
            ) => Stage::Switch,
            // Less masquerading has to wait until the backends that needed it take nothing new.
            (Self::Marker(KeepSource), true) if life.exists => Stage::Clear,
            (Self::Marker(MasqueradePods) | Self::Masquerade(_), false) => Stage::Clear,
            (_, false) if !life.stays => Stage::Clear,
            _ => Stage::Prepare,
        }
    }
}

impl Shared {
    pub(super) fn stage(self, adding: bool) -> Stage {
        match self {
            Self::Sealed(_) => Stage::Switch,
            _ if adding => Stage::Prepare,
            _ => Stage::Clear,
        }
    }
}
