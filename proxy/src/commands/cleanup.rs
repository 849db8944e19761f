//! `portway cleanup`: removes what is provably ours from this node's kernel.

use std::time::Duration;

use anyhow::ensure;
use portway_nft::Table;

use super::output;
use crate::{
    cli::CleanupArgs,
    config::Config,
    daemon,
    kernel::{Kernel, Linux, RouteKind, TABLE},
    reconciler::{DataPath, Ranges, Reconciler, Settings, TAG},
    telemetry::Metrics,
};

/// Requests in flight can finish; connections that stay open are ended.
const LONGEST_DRAIN: Duration = Duration::from_secs(2);

pub async fn cleanup(arguments: &CleanupArgs, config: &Config) -> anyhow::Result<()> {
    let mut kernel = Linux::open(daemon::ipvs_if_loaded().await?, Metrics::new())?;
    kernel.read_interfaces().await?;
    let mut table = Table::open(TABLE)?;
    let found = inventory(&mut kernel, &mut table).await?;
    if found.is_empty() {
        return Ok(output::print("nothing of portway's is on this node\n")?);
    }
    if !arguments.dry_run {
        let drain_timeout = config.drain_timeout.min(LONGEST_DRAIN);
        let settings = Settings {
            drain_timeout,
            ..daemon::settings(config, DataPath::Nftables)
        };
        let mut reconciler = Reconciler::new(kernel, settings, Ranges::default()).await?;
        let report = reconciler.withdraw().await;
        reconciler.kernel().plumb(None).await?;
        table.delete()?;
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
            .map(|it| format!("{verb} {it}\n"))
            .collect::<String>(),
    )?)
}

async fn inventory(kernel: &mut Linux, table: &mut Table) -> anyhow::Result<Vec<String>> {
    let servers = kernel
        .virtual_servers()
        .await?
        .into_iter()
        .filter(|it| it.service.flags.contains(TAG));
    let mut found: Vec<_> = servers
        .map(|it| format!("virtual server {}", it.service.id))
        .collect();
    found.extend(
        kernel
            .routes()
            .await?
            .into_iter()
            .map(|(route, _)| match route.kind {
                RouteKind::Local => format!("local route {}", route.address),
                RouteKind::Steering => format!("steering route {}", route.address),
            }),
    );
    found.extend(kernel.routing().plumbing().await?);
    found.extend(
        table
            .exists()?
            .then(|| format!("nftables table inet {TABLE}")),
    );
    found.sort();
    Ok(found)
}
