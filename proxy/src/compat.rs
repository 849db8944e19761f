//! The paths and names of release 0.1.0, which keep working for the library's users.
//!
//! Nothing in the crate imports this file. `tests/released/` names every item that must stay.

use std::{net::IpAddr, time::Instant};

use crate::node::{
    kernel::Kernel,
    reconciler::{Reconciler, SyncReport},
};
pub use crate::{
    cli::commands,
    inputs::{probe, resolver},
    monitoring::{http, telemetry::logging},
};

pub mod catalog {
    pub use crate::{desired::catalog::*, model::ClaimKind};
}

pub mod control {
    pub use crate::admin::{EngineHandle as Engine, Queries, socket::*};
}

pub mod events {
    pub use crate::cluster::Events;
}

pub mod host {
    pub use crate::node::{
        host::*,
        kernel::{preload_schedulers, prepare_scheduler},
    };
}

pub mod inspect {
    pub use crate::admin::inspect::{FrontendView as FrontView, *};

    pub mod explain {
        pub use crate::admin::inspect::explain::{ClientRoute as Route, *};
    }
}

pub mod kernel {
    pub use crate::{
        desired::datapath::{Route, RouteKind},
        node::kernel::{ConntrackCleanup as Sweep, *},
    };

    pub mod nfnetlink {
        pub use portway_nft::wire::{Request, transact};
    }
}

pub mod plan {
    pub use crate::desired::plan::{Frontend as Front, *};
}

pub mod reconciler {
    pub use crate::{
        desired::datapath::{
            NodeSettings as Settings, Ranges, TAG, frontend_of as front_of, service_id,
        },
        model::DataPath,
        node::reconciler::{SyncReport as Report, *},
    };
}

pub mod source {
    pub use crate::inputs::source::{annotations, manifests};

    pub mod api {
        pub use crate::cluster::Api;
    }
}

pub mod takeover {
    pub use crate::node::takeover::{
        CoexistingKubeProxy as Neighbour, KubeProxyState as Situation, *,
    };
}

pub mod telemetry {
    pub use crate::{
        admin::service_metrics as services,
        monitoring::telemetry::{
            Health, HealthEndpoint, HealthReport as Report, Metrics, SyncKind,
            TrafficOrigin as Traffic,
        },
    };
}

impl<K: Kernel> Reconciler<K> {
    #[deprecated(note = "use `commit`; this one no longer runs in the background")]
    pub async fn start_commit(&mut self, report: &mut SyncReport) {
        self.commit(report).await;
    }

    /// How many seconds may pass between two periodic resyncs, beyond the usual one.
    #[deprecated(note = "always 0; call `periodic_resync` every second")]
    pub fn rest(&self) -> usize {
        0
    }

    /// The periodic resyncs of so many `seconds`.
    #[deprecated(note = "call `periodic_resync` every second")]
    pub async fn tend(
        &mut self,
        now: Instant,
        seconds: usize,
        is_node: impl Fn(IpAddr) -> bool,
        report: &mut SyncReport,
    ) {
        for _ in 0..seconds.max(1) {
            self.periodic_resync(now, &is_node, report).await;
        }
    }
}
