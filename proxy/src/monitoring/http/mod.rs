//! The ports that kube-proxy serves: health, metrics, and each Service's `healthCheckNodePort`.

mod health_check;
mod routes;
pub mod server;
#[cfg(test)]
mod tests;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures::future::pending;

pub use self::health_check::HealthCheckPorts;
use self::{
    routes::Routes,
    server::{Response, Server},
};
use crate::{
    config::Config,
    monitoring::telemetry::{Health, Metrics},
    support::timer,
};

const BIND_RETRY: Duration = Duration::from_secs(5);

/// Serves the health and metrics ports; `mode` is the answer to `/proxyMode`.
///
/// Ends only if a port is taken and `bindAddressHardFail` is set.
pub fn serve(
    config: &Config,
    mode: &'static str,
    health: Health,
    metrics: Metrics,
) -> impl Future<Output = anyhow::Error> + Send + use<> {
    let servers = config.servers;
    let routes = Arc::new(Routes::new(config, mode, health, metrics));
    async move {
        let run =
            |name, address, route| listen(name, address, servers.hard_fail, routes.clone(), route);
        tokio::select! {
            error = run("health", servers.healthz, Routes::health_port) => error,
            error = run("metrics", servers.metrics, Routes::metrics_port) => error,
        }
    }
}

async fn listen(
    name: &'static str,
    address: Option<SocketAddr>,
    hard_fail: bool,
    routes: Arc<Routes>,
    route: fn(&Routes, &str) -> Response,
) -> anyhow::Error {
    let Some(address) = address else {
        return pending().await;
    };
    let mut warned = false;
    let listener = loop {
        match server::bind(address) {
            Ok(listener) => break listener,
            Err(error) if hard_fail => {
                return anyhow::anyhow!("cannot serve {name} on {address}: {error}");
            }
            Err(error) if !warned => {
                tracing::warn!(%error, "cannot serve {name} on {address}; retrying every 5 s")
            }
            Err(_) => {}
        }
        warned = true;
        tokio::time::sleep(timer("BIND_RETRY", BIND_RETRY)).await;
    };
    tracing::info!("serving {name} on {address}");
    let answer = move |request: server::Request| {
        let routes = routes.clone();
        async move {
            let path = request.uri().path();
            if (name, path) == ("metrics", "/metrics") {
                routes.metrics.refresh().await;
            }
            route(&routes, path)
        }
    };
    match Server::default().run(listener, answer).await {}
}
