//! The running proxy: starts the sources and servers, and feeds the engine.

mod engine;
mod gauges;
mod inputs;
mod listing;
mod observers;
mod pacing;
mod sync;

use anyhow::{Context, bail};
use portway_ipvs::{Client, Error};
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

pub(crate) use self::inputs::KINDS;
use crate::{
    config::{Config, Mode},
    host, http,
    reconciler::{DataPath, Settings},
    takeover::{Lock, Neighbour},
    telemetry::{Health, Metrics},
};

/// Runs until told to stop. The rules stay in the kernel, for the next run to adopt.
pub async fn run(config: Config) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    config.log_notices();
    tokio::select! {
        outcome = serve(&config) => outcome,
        () = config.replaced() => bail!("the configuration file has changed; exiting so as to start again with it"),
        _ = futures::future::select(Box::pin(terminate.recv()), Box::pin(interrupt.recv())) => {
            info!("stopping; the rules stay in place");
            Ok(())
        }
    }
}

/// Does only what takes more privileges than the proxy itself.
pub async fn init_only(config: &Config) -> anyhow::Result<()> {
    let (path, mut ipvs) = choose_path(config.mode).await?;
    if !host::tune(config, ipvs.as_mut().filter(|_| path == DataPath::Ipvs)).await {
        bail!("some node settings could not be made; see the warnings above");
    }
    Ok(())
}

async fn serve(config: &Config) -> anyhow::Result<()> {
    let (path, mut ipvs) = choose_path(config.mode).await?;
    info!(
        version = env!("CARGO_PKG_VERSION"),
        node = &*config.policy.node_name,
        role = ?config.policy.role,
        path = path.name(),
        "starting"
    );
    let _lock = Lock::acquire().await?;
    let (health, metrics) = (Health::new(config.sync_period), Metrics::new());
    let (queries, started) = observers::start(config, path, health.clone(), &metrics);
    let neighbour = Neighbour::meet(config, path).await;
    let (inputs, outputs) = inputs::start(config, &metrics).await?;
    started.get_or_init(|| outputs.api.clone());
    let servers = tokio::spawn(http::serve(
        config,
        path.name(),
        health.clone(),
        metrics.clone(),
    ));
    host::tune(config, ipvs.as_mut().filter(|_| path == DataPath::Ipvs)).await;
    let needs = host::firewall::Needs {
        path,
        node_ports: config.node_port_range.clone(),
        ranges: Vec::new(),
    };
    tokio::task::spawn_blocking(move || needs.warn_of_firewalls());
    let engine = engine::Engine::new(
        config,
        settings(config, path),
        ipvs,
        outputs,
        neighbour,
        health,
        metrics,
    );
    let engine = engine.await.context("cannot read the kernel's state")?;
    tokio::select! {
        outcome = engine.run(inputs, queries) => outcome,
        error = servers => Err(error?),
    }
}

pub(crate) fn settings(config: &Config, path: DataPath) -> Settings {
    Settings {
        path,
        detect_local: config.policy.detect_local.clone(),
        steering_mark: config.steering_mark(),
        node_port_range: config.node_port_range.clone(),
        drain_timeout: config.drain_timeout,
        sync_period: config.sync_period,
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

pub(crate) async fn choose_path(mode: Mode) -> anyhow::Result<(DataPath, Option<Client>)> {
    if mode == Mode::Nftables {
        info!("using the nftables data path, as configured");
        return Ok((DataPath::Nftables, ipvs_if_loaded().await?));
    }
    match host::connect_ipvs().await {
        Ok(client) => {
            info!("using the IPVS data path, since the kernel has IPVS");
            Ok((DataPath::Ipvs, Some(client)))
        }
        Err(Error::Unavailable) if mode == Mode::Auto => {
            info!("using the nftables data path, since the kernel has no IPVS");
            Ok((DataPath::Nftables, None))
        }
        Err(Error::Unavailable) => bail!(
            "proxy mode ipvs is set, but the kernel has no IPVS: load it with `modprobe ip_vs` (or use a kernel with CONFIG_IP_VS), or set --proxy-mode nftables"
        ),
        Err(error) => Err(error.into()),
    }
}
