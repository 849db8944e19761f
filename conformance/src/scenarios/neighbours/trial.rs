//! The proxy under test in a mode that suits the neighbour, and Services for both data paths.

use std::ops::Deref;
use std::path::Path;

use crate::scenarios::name_of;
use crate::scenarios::prelude::*;
use crate::world::{Proxy, ProxySpec};

/// kube-proxy's `mode`, which portway reads too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProxyMode {
    Iptables,
    Ipvs,
    Nftables,
}

impl ProxyMode {
    fn of(kind: Kind) -> Self {
        match kind {
            Kind::KubeProxyIptables => Self::Iptables,
            Kind::Portway | Kind::KubeProxyIpvs => Self::Ipvs,
            Kind::PortwayNftables | Kind::KubeProxyNftables => Self::Nftables,
        }
    }

    fn flag(self) -> &'static str {
        match self {
            Self::Iptables => "--proxy-mode=iptables",
            Self::Ipvs => "--proxy-mode=ipvs",
            Self::Nftables => "--proxy-mode=nftables",
        }
    }
}

pub trait Expectation: Fn(&Trial) -> Result<()> + Sync + 'static {}

impl<F: Fn(&Trial) -> Result<()> + Sync + 'static> Expectation for F {}

/// Runs in the mode of the proxy under test.
pub fn in_any_mode(check: impl Expectation) -> Scenario {
    in_mode(check, ProxyMode::of)
}

/// For a neighbour that one mode of kube-proxy does not suit. Mode `iptables` stands in for it.
pub fn except_in(unfit: ProxyMode, check: impl Expectation) -> Scenario {
    in_mode(check, move |kind| match ProxyMode::of(kind) {
        mode if mode == unfit => ProxyMode::Iptables,
        mode => mode,
    })
}

pub fn in_mode_iptables(check: impl Expectation) -> Scenario {
    in_mode(check, |_| ProxyMode::Iptables)
}

/// Repeats a scenario in mode `iptables` on a kernel with IPVS, where portway uses both data paths.
pub fn on_both_paths(check: impl Expectation) -> Scenario {
    let scenario = in_mode_iptables(check).portway_only().ipvs_only();
    Scenario {
        name: format!("{}_on_both_paths", scenario.name),
        ..scenario
    }
}

fn in_mode<F: Expectation>(
    check: F,
    choose: impl Fn(Kind) -> ProxyMode + Sync + 'static,
) -> Scenario {
    let run = move |case: &Case| {
        let mode = choose(case.kind);
        check(&Trial { case, mode })
    };
    Scenario {
        name: name_of::<F>(),
        ..scenario(run).own_world()
    }
}

pub struct Trial<'a> {
    case: &'a Case<'a>,
    pub mode: ProxyMode,
}

impl<'a> Deref for Trial<'a> {
    type Target = Case<'a>;

    fn deref(&self) -> &Case<'a> {
        self.case
    }
}

impl<'a> Trial<'a> {
    pub fn proxy(&self, node: Node) -> ProxySpec<'a> {
        self.case.proxy(node).flags(&[self.mode.flag()])
    }

    /// Starts the proxy on node A, and waits for its first sync.
    pub fn start(&self) -> Result<Proxy> {
        self.start_as(&self.proxy(A))
    }

    pub fn start_as(&self, spec: &ProxySpec) -> Result<Proxy> {
        let proxy = spec.start()?;
        if self.kind.is_portway() {
            proxy.is_ready()?;
        } else {
            proxy.has_synced()?;
        }
        Ok(proxy)
    }

    /// Whether portway is under test and picks a data path for each Service.
    pub fn chooses_paths(&self) -> bool {
        self.kind.is_portway()
            && self.mode == ProxyMode::Iptables
            && Path::new("/proc/net/ip_vs").exists()
    }

    /// Waits until portway on node A says that it has a Service on `path`, and returns its reason.
    pub fn is_on(&self, path: &str, service: &Service) -> Result<String> {
        let command = format!("status {}/{}", self.namespace, service.name());
        eventually(|| {
            let status = &self.node(A).portway_json(&command, 0)?["services"][0];
            let (found, reason) = (&status["dataPath"], &status["dataPathReason"]);
            ensure!(
                found == path,
                "{} is on {found}, not {path}: {reason}",
                service.name()
            );
            Ok(reason.as_str().unwrap_or_default().to_owned())
        })
    }

    /// Where portway has the choice, it keeps an annotated Service off IPVS, and says for whom.
    pub fn makes_way_for(&self, neighbour: &str, annotated: &Service) -> Result<()> {
        if self.chooses_paths() {
            let reason = self.is_on("nftables", annotated)?;
            ensure!(reason.contains(neighbour), "not for {neighbour}: {reason}");
        }
        Ok(())
    }

    /// Twins with every kind of frontend on TCP port 80.
    pub fn web(&self, name: &str, backend: &Backend) -> Result<Twins<'a>> {
        self.twins(name, (Tcp, 80), backend, ServiceSpec::exposed)
    }

    pub fn twins(
        &self,
        name: &str,
        (protocol, port): (Protocol, u16),
        backend: &Backend,
        shape: impl Fn(ServiceSpec<'a>) -> ServiceSpec<'a>,
    ) -> Result<Twins<'a>> {
        let spec = |name: &str| shape(self.case.service(name).named_port("", protocol, port));
        let vips = self.vips();
        let annotated = spec(&format!("{name}-annotated")).annotate("vip", vips);
        Ok(Twins {
            ordinary: spec(name).backed_by(&[backend])?,
            annotated: annotated.backed_by(&[backend])?,
            vips: self.kind.is_portway().then_some(vips),
            port,
        })
    }
}

/// Two Services that differ only in an annotation, which kube-proxy ignores and which in mode
/// `iptables` draws portway to IPVS.
pub struct Twins<'a> {
    pub ordinary: Service<'a>,
    pub annotated: Service<'a>,
    vips: Option<Pair>,
    port: u16,
}

impl Twins<'_> {
    /// The ClusterIPs, and under portway the VIP.
    pub fn internal(&self) -> Frontend {
        let cluster_ips = self.each(|service, port| service.cluster_ip(port));
        match self.vips {
            Some(vips) => cluster_ips.and(&self.annotated.at(vips, self.port)),
            None => cluster_ips,
        }
    }

    pub fn node_ports(&self) -> Frontend {
        self.each(|service, port| service.node_port(A, port))
    }

    pub fn external(&self) -> Frontend {
        self.each(|service, port| service.external_frontends(port))
    }

    pub fn everywhere(&self) -> Frontend {
        self.internal().and(&self.external())
    }

    fn each(&self, frontend: impl Fn(&Service, u16) -> Frontend) -> Frontend {
        frontend(&self.ordinary, self.port).and(&frontend(&self.annotated, self.port))
    }
}
