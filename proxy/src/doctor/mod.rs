//! Checks of a node and its cluster. They change nothing, and every finding names its remedy.

mod api;
mod firewall;
mod kernel;
mod kube_proxy;
mod sysctls;

use serde::Serialize;

use self::firewall::FirewallDemands;
use crate::{
    admin::{inspect::ProxyView, socket},
    config::Config,
    model::DataPath,
    node::host::{Sysctls, firewall::Needs, version},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// It could not be checked.
    Skip,
    /// Some traffic may fail.
    Warn,
    /// The proxy cannot do its work.
    Fail,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub message: String,
    pub remedy: Option<String>,
    /// Shell commands that carry the remedy out.
    pub commands: Vec<String>,
}

/// Names a check, and makes its findings.
#[derive(Clone, Copy)]
struct Check(&'static str);

impl Check {
    fn finding(self, level: Level, message: impl ToString, remedy: Option<String>) -> Finding {
        Finding {
            check: self.0,
            level,
            message: message.to_string(),
            remedy,
            commands: Vec::new(),
        }
    }

    fn ok(self, message: impl ToString) -> Finding {
        self.finding(Level::Ok, message, None)
    }

    fn skip(self, message: impl ToString) -> Finding {
        self.finding(Level::Skip, message, None)
    }

    fn warn(self, message: impl ToString, remedy: impl ToString) -> Finding {
        self.finding(Level::Warn, message, Some(remedy.to_string()))
    }

    fn fail(self, message: impl ToString, remedy: impl ToString) -> Finding {
        self.finding(Level::Fail, message, Some(remedy.to_string()))
    }

    /// The findings, or if there are none, word that all is well.
    fn or_ok(self, mut findings: Vec<Finding>, message: impl ToString) -> Vec<Finding> {
        findings.extend(findings.is_empty().then(|| self.ok(message)));
        findings
    }
}

impl Finding {
    fn with(mut self, commands: impl IntoIterator<Item = String>) -> Self {
        self.commands.extend(commands);
        self
    }
}

pub async fn examine(config: &Config, proxy: &Result<ProxyView, socket::Error>) -> Vec<Finding> {
    let running = proxy.as_ref().ok();
    let (capabilities, nft) = (kernel::capabilities(), kernel::nft().await);
    let can_look = [&capabilities, &nft]
        .iter()
        .all(|finding| finding.level == Level::Ok);
    let ((path, ipvs), features, (cluster, mut ranges)) = tokio::join!(
        kernel::data_path(config, running),
        kernel::features(can_look),
        api::check(config)
    );
    let mut findings = vec![self::proxy(proxy), capabilities, nft, features, ipvs];

    let sysctls = Sysctls::under("/");
    let node = sysctls::NodeSetup {
        config,
        path,
        is_running: running.is_some_and(|proxy| proxy.started),
        has_pod_bridge: sysctls::has_pod_bridge(config).await,
    };
    findings.extend(sysctls::check(&sysctls, &node));
    findings.push(sysctls::conntrack(&sysctls));
    findings.push(sysctls::node_ports(&sysctls, &config.node_port_range));

    ranges.extend(config.policy.vip_ranges.iter().map(|range| range.cidr));
    let demands = firewall_demands(config, path, ranges, running.is_some()).await;
    findings.extend(firewall::check(&demands, can_look).await);
    findings.push(kube_proxy::check(config, path).await);
    findings.extend(cluster);
    findings
}

async fn firewall_demands(
    config: &Config,
    path: DataPath,
    ranges: Vec<ipnet::IpNet>,
    is_running: bool,
) -> FirewallDemands {
    let status = socket::status_on_node(None).await;
    let services = status.map(|(_, services)| services).unwrap_or_default();
    let is_used = |path| services.iter().any(|service| service.is_on(path));
    let paths = [DataPath::Ipvs, DataPath::Nftables].into_iter();
    let needs = |path| Needs {
        path,
        node_ports: config.node_port_range.clone(),
        ranges: ranges.clone(),
    };
    let checks = services.iter().filter_map(|service| service.health_check);
    FirewallDemands {
        needs: (paths.filter(|each| is_used(*each) || *each == config.ordinary_path(path)))
            .map(needs)
            .collect(),
        health_check_ports: checks.map(|check| check.port).collect(),
        will_accept: !is_running && config.takes_over() && config.parity.accept_mark.is_some(),
        uses_ipvs: is_used(DataPath::Ipvs),
    }
}

fn proxy(proxy: &Result<ProxyView, socket::Error>) -> Finding {
    let check = Check("proxy");
    match proxy {
        Ok(proxy) => match proxy.trouble() {
            None => check.ok(format!("portway {} is running and healthy", proxy.version)),
            Some(trouble) => check.fail(
                format!("portway is running, but {trouble}"),
                "deal with the other findings, then read the proxy's log",
            ),
        },
        Err(socket::Error::NotRunning) => check.warn(
            "portway is not running here, so any rules that it left follow no change",
            "start it, unless this is a check before installing",
        ),
        Err(error @ (socket::Error::NotRoot | socket::Error::Version(_))) => check.skip(error),
        Err(error @ socket::Error::Impostor(_)) => {
            check.fail(error, "end the process that holds the socket @portway")
        }
        Err(error) => check.fail(
            error,
            "try again; if it stays so, read its log and restart it",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_impostor_is_to_be_ended() {
        use socket::Error::{Broken, Impostor, NotRoot, Silent, Version};
        for (error, level, remedy) in [
            (Impostor(1000), Level::Fail, "end the process"),
            (Silent, Level::Fail, "its log"),
            (Broken(std::io::Error::other("")), Level::Fail, "its log"),
            (Version("9.0.0".into()), Level::Skip, ""),
            (NotRoot, Level::Skip, ""),
        ] {
            let finding = proxy(&Err(error));
            assert_eq!(finding.level, level, "{finding:?}");
            assert!(finding.remedy.unwrap_or_default().contains(remedy));
        }
    }

    #[test]
    fn each_trouble_of_a_running_proxy_is_named() {
        type Spoil = fn(&mut ProxyView);
        let cases: [(Spoil, &str); 6] = [
            (|_| {}, "running and healthy"),
            (|view| view.started = false, "waiting for kube-proxy"),
            (
                |view| view.failure = Some("no room".into()),
                "fails (no room)",
            ),
            (|view| view.ready = false, "first full sync"),
            (|view| view.healthy = false, "do not reach the kernel"),
            (|view| view.api_data_age_seconds = Some(91), "for 91 s"),
        ];
        for (index, (spoil, words)) in cases.into_iter().enumerate() {
            let mut view = ProxyView {
                version: String::new(),
                node: "".into(),
                companion: false,
                data_path: DataPath::Ipvs,
                started: true,
                ready: true,
                healthy: true,
                failure: None,
                uses_api: true,
                api_data_age_seconds: Some(90),
                arguments: Vec::new(),
            };
            spoil(&mut view);
            let finding = proxy(&Ok(view));
            assert!(finding.message.contains(words), "{finding:?}");
            assert_eq!(finding.level == Level::Fail, index > 0);
        }
    }
}
