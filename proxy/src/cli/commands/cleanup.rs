//! `portway cleanup`: removes what is provably ours from this node's kernel.

use std::time::Duration;

use anyhow::{Context, ensure};
use portway_nft::Table;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::output;
use crate::{
    cli::CleanupArgs,
    config::Config,
    daemon,
    desired::datapath::{NodeSettings, Ranges, RouteKind, TAG},
    model::DataPath,
    node::{
        host::firewall::accept::{Accepts, FilterTable},
        kernel::{Kernel, Linux, TABLE},
        reconciler::Reconciler,
        takeover::{KubeProxy, Lock},
    },
    support::timer,
};

/// Requests in flight can finish; connections that stay open are ended.
const LONGEST_DRAIN: Duration = Duration::from_secs(2);
/// Enough for a portway that has been told to stop.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const SYNC_POLL: Duration = Duration::from_millis(250);

pub async fn cleanup(arguments: &CleanupArgs, config: &Config) -> anyhow::Result<()> {
    let mut drain_timeout = config.drain_timeout;
    let _lock = if arguments.dry_run {
        None
    } else if arguments.after_kube_proxy {
        Some(lock_after_kube_proxy(config).await?)
    } else {
        drain_timeout = drain_timeout.min(LONGEST_DRAIN);
        let lock = timeout(timer("LOCK_TIMEOUT", LOCK_TIMEOUT), Lock::acquire())
            .await
            .ok();
        Some(lock.context(
            "portway is running on this node and would put everything back; stop it first",
        )??)
    };
    let mut kernel = super::diff::open_kernel().await?;
    let mut table = Table::open(TABLE)?;
    let found = inventory(&mut kernel, &mut table).await?;
    if found.is_empty() {
        return Ok(output::print("nothing of portway's is on this node\n")?);
    }
    if !arguments.dry_run {
        let settings = NodeSettings {
            drain_timeout,
            ..daemon::settings(config, DataPath::Nftables)
        };
        if arguments.after_kube_proxy {
            // UDP flows are then kube-proxy's to judge.
            kernel.stop_sweeping();
        }
        let mut reconciler = Reconciler::new(kernel, settings, Ranges::default()).await?;
        let report = reconciler.withdraw().await;
        reconciler.kernel().stop_sweeping();
        if !reconciler.needs_table() {
            reconciler.kernel().plumb(false, None).await?;
            table.delete()?;
            for firewall in FilterTable::with_chain().await {
                firewall.write(&Accepts::Nothing).await?;
            }
        }
        let left = inventory(reconciler.kernel(), &mut table).await?;
        ensure!(
            left.is_empty(),
            "could not remove {}: {}",
            left.join(", "),
            report.messages.join("; ")
        );
    }
    let verb = if arguments.dry_run {
        "would remove"
    } else {
        "removed"
    };
    Ok(output::print(
        &found
            .iter()
            .map(|thing| format!("{verb} {thing}\n"))
            .collect::<String>(),
    )?)
}

/// Holds the lock only once kube-proxy serves, so that a portway can still come back until then.
async fn lock_after_kube_proxy(config: &Config) -> anyhow::Result<Lock> {
    let has_synced = async || match KubeProxy::find_answering(config).await {
        Some(kube_proxy) => kube_proxy.has_synced().await,
        None => false,
    };
    info!("waiting for kube-proxy's metrics port to show its first sync");
    loop {
        if has_synced().await {
            let lock = Lock::acquire().await?;
            if has_synced().await {
                info!(
                    "kube-proxy has synced; draining open connections for up to {:?}",
                    config.drain_timeout
                );
                return Ok(lock);
            }
        }
        sleep(SYNC_POLL).await;
    }
}

async fn inventory(kernel: &mut Linux, table: &mut Table) -> anyhow::Result<Vec<String>> {
    let servers = kernel
        .virtual_servers()
        .await?
        .into_iter()
        .filter(|entry| entry.service.flags.contains(TAG));
    let mut found: Vec<_> = servers
        .map(|entry| format!("virtual server {}", entry.service.id))
        .collect();
    found.extend(
        kernel
            .routes()
            .await?
            .into_iter()
            .map(|(route, _)| match route.kind {
                RouteKind::Local => format!("local route {}", route.address),
                RouteKind::Steering => format!("fwmark route {}", route.address),
            }),
    );
    found.extend(kernel.routing().plumbing().await?);
    found.extend(
        table
            .exists()?
            .then(|| format!("nftables table inet {TABLE}")),
    );
    found.extend(
        FilterTable::with_chain()
            .await
            .iter()
            .map(ToString::to_string),
    );
    found.sort();
    Ok(found)
}
