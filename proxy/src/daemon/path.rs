//! Chooses between the two data paths.

use anyhow::{Result, bail};
use portway_ipvs::{Client, Error};
use tracing::{info, warn};

use crate::{config::Mode, host, model::Algorithm, reconciler::DataPath};

/// Also returns a client on the nftables path, if IPVS may hold what an earlier run left.
pub(crate) async fn choose_path(mode: Mode) -> Result<(DataPath, Option<Client>)> {
    Ok(match wanted_ipvs(mode).await? {
        Some(client) if host::ipvs_can_masquerade() => {
            info!("using the IPVS data path, since the kernel has IPVS");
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
pub(super) async fn wanted_ipvs(mode: Mode) -> Result<Option<Client>> {
    if mode == Mode::Nftables {
        return Ok(None);
    }
    match host::connect_ipvs().await {
        Err(Error::Unavailable) if mode == Mode::Auto => Ok(None),
        Err(Error::Unavailable) => bail!(
            "proxy mode ipvs is set, but the kernel has no IPVS: load it with `modprobe ip_vs` (or use a kernel with CONFIG_IP_VS), or set --proxy-mode nftables"
        ),
        connected => Ok(Some(connected?)),
    }
}

/// A client for IPVS if it is loaded. It is never loaded just to look for leftovers.
pub(crate) async fn ipvs_if_loaded() -> Result<Option<Client>, Error> {
    // Connecting would load it.
    if !std::path::Path::new("/proc/net/ip_vs").exists() {
        return Ok(None);
    }
    match Client::connect().await {
        Err(Error::Unavailable) => Ok(None),
        connected => connected.map(Some),
    }
}

/// The node's own scheduler belongs to no Service, so no Event tells of it.
pub(super) fn warn_of_scheduler(path: DataPath, scheduler: Algorithm) {
    if path == DataPath::Nftables && scheduler.needs_ipvs() {
        warn!(
            "ipvs.scheduler {scheduler} needs IPVS, so this node picks at random by weight; name rr, wrr, sh or mh, or use the IPVS data path"
        );
    }
}
