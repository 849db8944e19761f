//! Loads kernel modules, among them two IPVS schedulers that must not be left to the kernel.
//!
//! IPVS loads a scheduler's module with its own lock held. `lblc` and `lblcr` then wait for the lock
//! on network namespaces, and a namespace that is being destroyed holds that one while it waits for
//! IPVS's. If a pod ends at that moment, IPVS and all new pods hang until the node is rebooted.

use std::{io, path::Path, time::Duration};

use portway_ipvs::{Client, Error, Scheduler};
use portway_nft::process;

const HAZARDOUS: [&str; 2] = ["lblc", "lblcr"];

/// Whether a virtual server may be given this scheduler.
pub async fn prepare_scheduler(scheduler: Scheduler) -> bool {
    !HAZARDOUS.contains(&scheduler.as_str()) || load(scheduler.as_str()).await
}

/// For a proxy that will not have the right to load modules. Best effort.
pub async fn preload_schedulers() {
    for scheduler in HAZARDOUS {
        load(scheduler).await;
    }
}

async fn load(scheduler: &str) -> bool {
    let setting = format!("/proc/sys/net/ipv4/vs/{scheduler}_expiration");
    let is_loaded = || Path::new(&setting).exists();
    let module = format!("ip_vs_{scheduler}");
    if !is_loaded() {
        // Asked for a link that it lacks, the kernel has the node's own modprobe try that name.
        // That works from a privileged container with no modules mounted.
        let name = module.clone();
        let _ = tokio::task::spawn_blocking(move || nix::net::if_::if_nametoindex(&*name)).await;
    }
    if !is_loaded() {
        load_module(&module).await;
    }
    is_loaded()
}

/// Best effort: the caller finds out whether the module is there by using it.
pub(crate) async fn load_module(name: &str) {
    let timeout = Duration::from_secs(30);
    let failure = match process::run("modprobe", &["--", name], &[], timeout).await {
        Ok(output) if output.status.success() => return,
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) if error.kind() == io::ErrorKind::TimedOut => "modprobe timed out".into(),
        Err(error) => format!("cannot run modprobe: {error}"),
    };
    tracing::warn!(error = failure, "cannot load the kernel module {name}");
}

/// A client for IPVS if it is loaded. It is never loaded just to look for leftovers.
pub(crate) async fn ipvs_if_loaded() -> Result<Option<Client>, Error> {
    // Connecting would load it.
    if !Path::new("/proc/net/ip_vs").exists() {
        return Ok(None);
    }
    match Client::connect().await {
        Err(Error::Unavailable) => Ok(None),
        connected => connected.map(Some),
    }
}
