//! Waits and checks that scenarios of several subjects share.

use portway_ipvs::{self as ipvs, Client, ServiceId};

use super::prelude::*;
use crate::support::wait::block_on;

impl Case<'_> {
    /// As [`Case::settle`], and node A's proxy has also caught up with every ServiceImport.
    pub(super) fn settle_imports(&self) -> Result<()> {
        // Imports arrive in order, and this one has no backends.
        let marker = self.service(&format!("marker-{}", self.free_port()));
        let ip = self.clusterset_ips().v4;
        let marker = self.import(marker.named_port("", Tcp, 80), &[ip], &[])?;
        self.node(A).is_refused(&marker.frontend(80))?;
        self.settle()
    }
}

impl Host {
    /// Fails if IPVS cannot be read, so that this is not taken for "no".
    pub(super) fn has_virtual_server(&self, target: Target) -> Result<bool> {
        let protocol = match target.protocol {
            Tcp => ipvs::Protocol::Tcp,
            Udp => ipvs::Protocol::Udp,
            Sctp => ipvs::Protocol::Sctp,
        };
        let id = ServiceId::new(protocol, target.address);
        let found =
            self.enter(|| block_on(async { Client::connect().await?.service(id).await }))?;
        Ok(found.is_some())
    }
}
