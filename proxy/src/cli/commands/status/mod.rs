//! `portway status`: what the running proxy serves, and the traffic on it.

mod tables;

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::{Exit, output};
use crate::{
    admin::{
        inspect::{OnNode, ProxyView, Selector, ServiceView, traffic::Meter},
        socket,
    },
    cli::{Output, StatusArgs},
    model::TrafficPolicy,
    support::timer,
};

/// As often as IPVS renews its rates.
const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    proxy: ProxyView,
    services: Vec<OnNode<ServiceView>>,
    /// Why there are no traffic figures.
    traffic_error: Option<String>,
}

pub async fn status(arguments: &StatusArgs) -> Result<Exit> {
    let selector = arguments.selector.as_ref();
    let status = read(selector).await?;
    if arguments.watch {
        return watch(arguments, status).await;
    }
    match arguments.format.output {
        Output::Json => output::print_json(&status)?,
        Output::Table => output::print(&tables::render(&status, selector))?,
    }
    // Most clusters have some Service without backends, so only one that was named counts.
    let is_served = |service: &OnNode<ServiceView>| {
        let mut ports = service.ports.iter();
        !service.ports.is_empty() && ports.all(|port| port.in_use(TrafficPolicy::Cluster) > 0)
    };
    Ok(match selector {
        _ if status.proxy.trouble().is_some() => Exit::Problem,
        Some(_) if status.services.is_empty() => Exit::NotFound,
        Some(Selector { name: Some(_), .. }) => Exit::judge(status.services.iter().any(is_served)),
        _ => Exit::Success,
    })
}

/// Outlasts a restart of the proxy, which is often what is being watched.
async fn watch(arguments: &StatusArgs, first: Status) -> Result<Exit> {
    let selector = arguments.selector.as_ref();
    let mut reading = Ok(first);
    loop {
        let time = format!("{:.0}", jiff::Timestamp::now());
        let frame = match (arguments.format.output, &reading) {
            (Output::Json, Ok(status)) => serde_json::to_string(status)? + "\n",
            (Output::Json, Err(error)) => {
                format!("{}\n", serde_json::json!({ "error": format!("{error:#}") }))
            }
            (Output::Table, reading) => {
                let text = match reading {
                    Ok(status) => tables::render(status, selector),
                    Err(error) => format!("{}\n", output::styled(output::BAD, error)),
                };
                match output::is_terminal() {
                    true => format!("{CLEAR_SCREEN}{time}\n{text}"),
                    false => format!("{time}\n{text}\n"),
                }
            }
        };
        if !output::is_read(&frame)? {
            return Ok(Exit::Success);
        }
        tokio::time::sleep(timer("WATCH_INTERVAL", WATCH_INTERVAL)).await;
        reading = read(selector).await;
    }
}

async fn read(selector: Option<&Selector>) -> Result<Status> {
    let (proxy, mut services) = socket::status_on_node(selector.cloned()).await?;
    let measure = async {
        let mut meter = Meter::open(proxy.data_path).await?;
        for port in services
            .iter_mut()
            .flat_map(|service| &mut service.view.ports)
        {
            meter.measure(port).await?;
        }
        anyhow::Ok(())
    };
    let traffic_error = measure.await.err().map(|error| format!("{error:#}"));
    Ok(Status {
        proxy,
        services,
        traffic_error,
    })
}
