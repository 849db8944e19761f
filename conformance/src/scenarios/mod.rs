//! The rules that a proxy is judged by, one file per topic.

mod cluster_ip;
mod configuration;
mod failover;
mod health_ports;
mod import_setup;
mod imports;
mod ipvs_client;
mod karmada;
mod manifests;
mod submariner;

use anyhow::Result;

use crate::world::{Case, Kind};

pub fn all() -> Vec<Scenario> {
    let mut all = Vec::new();
    all.extend(cluster_ip::scenarios());
    all.extend(failover::scenarios());
    all.extend(import_setup::scenarios());
    all.extend(imports::scenarios());
    all.extend(karmada::scenarios());
    all.extend(manifests::scenarios());
    all.extend(submariner::scenarios());
    all.extend(ipvs_client::scenarios());
    all.extend(health_ports::scenarios());
    all.extend(configuration::scenarios());
    all
}

/// What a scenario file needs.
pub mod prelude {
    pub use std::time::Duration;

    pub use anyhow::{Context, Result, bail, ensure};
    pub use serde_json::{Value, json};

    pub use super::{Scenario, scenario};
    pub use crate::cluster::{Service, ServiceSpec};
    pub use crate::lab::checkout;
    pub use crate::net::Node::{self, A, B};
    pub use crate::net::{CLUSTER_CIDR, Host, LAN, Pair, Range, SERVICE_CIDR, VIP_CIDR};
    pub use crate::traffic::Protocol::{self, Sctp, Tcp, Udp};
    pub use crate::traffic::{Backend, Dial, Front, Outcome, Target};
    pub use crate::wait::{eventually, in_parallel, throughout, within};
    pub use crate::world::{Case, Kind, World};
}

type Check = dyn Fn(&Case) -> Result<()> + Sync;

pub struct Scenario {
    /// `topic::function`.
    pub name: String,
    pub run: Box<Check>,
    pub own_world: bool,
    pub portway_only: bool,
    pub ipvs_only: bool,
    pub controller_manager: bool,
}

/// A scenario that shares a world and its two running proxies with others, so it must leave the
/// nodes and the proxies as they are.
pub fn scenario<F: Fn(&Case) -> Result<()> + Sync + 'static>(run: F) -> Scenario {
    let path = std::any::type_name::<F>();
    let name = path
        .split_once("scenarios::")
        .map_or(path, |(_, name)| name)
        .to_owned();
    Scenario {
        name,
        run: Box::new(run),
        own_world: false,
        portway_only: false,
        ipvs_only: false,
        controller_manager: false,
    }
}

impl Scenario {
    /// Gets a world and an API server to itself, and starts the proxies it wants.
    pub fn own_world(self) -> Self {
        Self {
            own_world: true,
            ..self
        }
    }

    /// Checks something that kube-proxy does not offer.
    pub fn portway_only(self) -> Self {
        Self {
            portway_only: true,
            ..self
        }
    }

    /// Looks at IPVS itself.
    pub fn ipvs_only(self) -> Self {
        Self {
            ipvs_only: true,
            ..self
        }
    }

    /// Needs the real EndpointSlice controller, which only the shared world has.
    pub fn with_controller_manager(self) -> Self {
        Self {
            controller_manager: true,
            ..self
        }
    }

    pub fn applies_to(&self, proxy: Kind) -> bool {
        (proxy == Kind::Portway || !self.portway_only) && (proxy.uses_ipvs() || !self.ipvs_only)
    }
}
