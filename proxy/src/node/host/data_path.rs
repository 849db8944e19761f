//! Chooses between the two data paths.

use anyhow::{Result, bail};
use portway_ipvs::{Client, Error};
use tracing::{info, warn};

use super::{connect_ipvs, ipvs_can_masquerade};
use crate::{
    config::Mode,
    model::{Algorithm, DataPath},
    node::kernel::ipvs_if_loaded,
};

/// Also returns a client on the nftables path, if IPVS may hold what an earlier run left.
pub(crate) async fn choose_path(mode: Mode) -> Result<(DataPath, Option<Client>)> {
    Ok(match wanted_ipvs(mode).await? {
        Some(client) if ipvs_can_masquerade() => {
            info!("the kernel has IPVS; `portway status` shows which Services use it");
            (DataPath::Ipvs, Some(client))
        }
        Some(client) => {
            warn!(
                "using the nftables data path, since net.ipv4.vs.conntrack is 0 and read-only here, and on IPVS masqueraded connections would fail; run `portway --init-only` privileged (under the chart, delete this pod) and start again"
            );
            (DataPath::Nftables, Some(client))
        }
        None if mode == Mode::Nftables => {
            info!("using the nftables data path, as configured");
            (DataPath::Nftables, ipvs_if_loaded().await?)
        }
        None => {
            info!("using the nftables data path, since the kernel has no IPVS");
            (DataPath::Nftables, None)
        }
    })
}

/// A client if the mode asks for IPVS and the kernel has it.
pub(crate) async fn wanted_ipvs(mode: Mode) -> Result<Option<Client>> {
    if mode == Mode::Nftables {
        return Ok(None);
    }
    match connect_ipvs().await {
        Err(Error::Unavailable) if mode == Mode::Auto => Ok(None),
        Err(Error::Unavailable) => bail!(
            "proxy mode ipvs is set, but the kernel has no IPVS: load it with `modprobe ip_vs` (or use a kernel with CONFIG_IP_VS), or set --proxy-mode nftables"
        ),
        connected => Ok(Some(connected?)),
    }
}

/// The node's own scheduler belongs to no Service, so no Event tells of it.
pub(crate) fn warn_of_scheduler(path: DataPath, scheduler: Algorithm) {
    if path == DataPath::Nftables && scheduler.needs_ipvs() {
        warn!(
            "ipvs.scheduler {scheduler} needs IPVS, so this node picks at random by weight; name rr, wrr, sh or mh, or use the IPVS data path"
        );
    }
}
