//! Loads the IPVS schedulers that the kernel must not be left to load by itself.
//!
//! IPVS loads a scheduler's module with its own lock held. `lblc` and `lblcr` then wait for the lock
//! on network namespaces, and a namespace that is being destroyed holds that one while it waits for
//! IPVS's. If a pod ends at that moment, IPVS and all new pods hang until the node is rebooted.

use std::path::Path;

use portway_ipvs::Scheduler;

use super::load_module;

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
