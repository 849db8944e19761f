//! Replacing the real kube-proxy on a node, and going back to it.

use std::os::unix::fs::symlink;
use std::{env, fs};

use nix::sys::signal::Signal;

use super::prelude::*;
use crate::traffic::{Flows, Load};
use crate::world::Proxy;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario(from_nftables_mode_and_back).slow_on_ipvs(),
        scenario(from_iptables_mode_and_back).slow_on_ipvs(),
        scenario(from_legacy_iptables_and_back).slow_on_ipvs(),
        scenario(from_ipvs_mode_and_back).ipvs_only(),
        scenario(from_ipvs_mode_to_the_nftables_path_and_back)
            .slow_on_ipvs()
            .ipvs_only(),
        scenario(a_kube_proxy_that_stays_loses_nothing).slow_on_ipvs(),
        scenario(a_node_changes_paths_and_keeps_nothing_of_the_other).ipvs_only(),
    ];
    all.map(|it| it.own_world().portway_only()).into()
}

fn from_nftables_mode_and_back(t: &Case) -> Result<()> {
    RoundTrip::new(t, Kind::KubeProxyNftables).run()
}

fn from_iptables_mode_and_back(t: &Case) -> Result<()> {
    RoundTrip::new(t, Kind::KubeProxyIptables).run()
}

fn from_legacy_iptables_and_back(t: &Case) -> Result<()> {
    let search = env::var("PATH")?;
    let mut places = env::split_paths(&search).map(|it| it.join("xtables-legacy-multi"));
    let legacy = places
        .find(|it| it.exists())
        .context("no legacy iptables")?;
    for family in ["ip", "ip6"] {
        for verb in ["", "-save", "-restore"] {
            symlink(&legacy, t.directory().join(format!("{family}tables{verb}")))?;
        }
    }
    RoundTrip {
        search: format!("{}:{search}", t.directory().display()),
        ..RoundTrip::new(t, Kind::KubeProxyIptables)
    }
    .run()
}

fn from_ipvs_mode_and_back(t: &Case) -> Result<()> {
    RoundTrip::new(t, Kind::KubeProxyIpvs).run()
}

fn from_ipvs_mode_to_the_nftables_path_and_back(t: &Case) -> Result<()> {
    RoundTrip {
        portway: Kind::PortwayNftables,
        ..RoundTrip::new(t, Kind::KubeProxyIpvs)
    }
    .run()
}

/// Node A goes from kube-proxy to portway and back, under load.
struct RoundTrip<'a> {
    t: &'a Case<'a>,
    kube_proxy: Kind,
    portway: Kind,
    /// Where kube-proxy finds `iptables`.
    search: String,
}

impl<'a> RoundTrip<'a> {
    fn new(t: &'a Case<'a>, kube_proxy: Kind) -> Self {
        Self {
            t,
            kube_proxy,
            portway: t.kind,
            search: env::var("PATH").unwrap_or_default(),
        }
    }

    fn start_kube_proxy(&self) -> Result<Proxy> {
        let spec = self.t.proxy(A).kind(self.kube_proxy);
        spec.env("PATH", &self.search).start()
    }

    fn sh(&self, script: &str) -> Result<String> {
        (self.t.node(A)).sh(&format!("PATH={}\n{script}", self.search))
    }

    /// The lines of the node's state that name a kube-proxy object.
    fn kube_proxy_state(&self) -> Result<Vec<String>> {
        let state = self.sh(
            "iptables-save; ip6tables-save; ipset list -n; nft list tables
             ip -o address | grep kube-ipvs0 || true",
        )?;
        let named = |line: &&str| {
            ["KUBE-", "kube-proxy", "kube-ipvs0"]
                .iter()
                .any(|it| line.contains(it))
                && !["KUBE-FIREWALL", "KUBE-ROUTER"]
                    .iter()
                    .any(|it| line.contains(it))
        };
        Ok(state.lines().filter(named).map(str::to_owned).collect())
    }

    fn run(&self) -> Result<()> {
        let (t, node) = (self.t, self.t.node(A));
        let (b, clients) = (t.backend(B, "b")?, [t.pod(A)?, t.outside()?]);
        let web = t.service("web").port(80).exposed().backed_by(&[&b])?;
        let own = t.service("own").port(81).external_ips(A.ips());
        let fronts = (web.every_front(80)).and(&own.backed_by(&[&b])?.external_ip(81));
        let gone = t.service("gone").port(80).exposed().backed_by(&[&b])?;
        let empty = t.service("empty").port(80).exposed().apply()?;

        let kube_proxy = self.start_kube_proxy()?;
        let flows = open(&clients, &fronts)?;
        let loads = load(&clients, &fronts)?;
        let portway = t
            .proxy(A)
            .kind(self.portway)
            .flags(&["--drain-timeout=2s"])
            .start()?;
        portway.logs(&["kube-proxy (", " mode) is still running"])?;
        let preview = node.run(&["portway", "leftovers"])?;
        ensure!(
            preview.contains("would remove") && preview.contains("is running"),
            "{preview}"
        );
        ensure!(
            !node.run(&["nft", "list tables"])?.contains("portway"),
            "it did not wait"
        );

        // Frozen, so that it misses these changes, and cannot undo them.
        kube_proxy.signal(Signal::SIGSTOP)?;
        gone.delete()?;
        empty.endpoints(&[&b])?;
        let others = self.install_others(&b)?;
        ensure!(
            !portway.log().contains("first full sync"),
            "it did not wait"
        );
        kube_proxy.kill();
        portway.logs(&["took over from kube-proxy"])?;

        let left = self.kube_proxy_state()?;
        ensure!(left.is_empty(), "kube-proxy's {left:#?} stayed");
        if t.kind.uses_ipvs() {
            for target in gone.every_front(80).targets()? {
                ensure!(node.virtual_server(target).is_err(), "{target} stayed");
            }
        }
        clients[1].reaches(&empty.every_front(80), &[&b])?;
        node.reaches(&fronts, &[&b])?;
        // Without IPVS of its own, portway can only let kube-proxy's connections drain.
        let kept = !self.kube_proxy.uses_ipvs() || self.portway.uses_ipvs();
        check(&flows, kept, &b).context("after the takeover")?;

        // kube-proxy's nftables mode starts by flushing IPVS.
        let mut portway = portway;
        if self.kube_proxy == Kind::KubeProxyNftables && self.portway.uses_ipvs() {
            self.sh(&others)?;
            portway.stop()?;
            portway = t.proxy(A).kind(Kind::PortwayNftables).start()?;
            portway.is_ready()?;
        }
        let flows = open(&clients, &fronts)?;
        let on_ipvs = self.portway.uses_ipvs() && self.kube_proxy != Kind::KubeProxyNftables;
        let arguments = [
            "portway",
            "cleanup",
            "--after-kube-proxy",
            "--drain-timeout=1s",
        ];
        let cleanup = t.spawn(node, "cleanup", &arguments)?;
        cleanup.logs(&["waiting for kube-proxy"])?;
        portway.stop()?;
        if self.kube_proxy == Kind::KubeProxyIptables || on_ipvs {
            self.sh(&others)?;
        }
        self.start_kube_proxy()?;
        ensure!(cleanup.exits()?.success(), "{}", cleanup.log());

        let state = node.kernel_state()?;
        for ours in ["portway", "proto 201", "lookup 201"] {
            ensure!(!state.contains(ours), "{ours} stayed");
        }
        clients[1].still_reaches(&fronts, &[&b])?;
        check(&flows, !on_ipvs || self.kube_proxy.uses_ipvs(), &b).context("after the rollback")?;
        lost_nothing(loads)
    }

    /// Adds what the kubelet, kube-router and a balancer might have, and returns a script that
    /// checks it.
    fn install_others(&self, backend: &Backend) -> Result<String> {
        let mut install = "nft add table ip kube-other
            ipset create KUBE-ROUTER-PODS hash:ip
            iptables -N KUBE-ROUTER-INPUT; iptables -A INPUT -j KUBE-ROUTER-INPUT"
            .to_owned();
        let mut check = "nft list table ip kube-other; ipset list KUBE-ROUTER-PODS
            iptables -C INPUT -j KUBE-ROUTER-INPUT"
            .to_owned();
        if self.t.kind.uses_ipvs() {
            let (front, real) = (A.ips().v4, backend.host.ips.v4);
            install += &format!(
                "\nipvsadm -A -t {front}:30099; ipvsadm -a -t {front}:30099 -r {real}:8080 -m"
            );
            check += &format!("\nipvsadm -Ln -t {front}:30099");
        }
        self.sh(&install)?;
        Ok(check)
    }
}

fn open(clients: &[Host], fronts: &Front) -> Result<Flows> {
    let flows = in_parallel(clients, |client| client.open(fronts))?;
    Ok(Flows(flows.into_iter().flat_map(|it| it.0).collect()))
}

pub(super) fn load(clients: &[Host], fronts: &Front) -> Result<Vec<Load>> {
    clients.iter().map(|client| client.load(fronts)).collect()
}

pub(super) fn lost_nothing(loads: Vec<Load>) -> Result<()> {
    loads
        .into_iter()
        .try_for_each(|it| it.lost_nothing().map(drop))
}

/// Where connections are not `kept`, streams end and a UDP flow carries on as a new one.
fn check(flows: &Flows, kept: bool, backend: &Backend) -> Result<()> {
    if kept {
        return flows.still_reach(backend);
    }
    in_parallel(&flows.0, |flow| {
        flow.set_timeout(Duration::from_millis(1500))?;
        eventually(|| match (flow.target.protocol, flow.ask()) {
            (Udp, answer) => Ok(answer.map(drop)?),
            (_, Ok(_)) => bail!("it outlasted the drain"),
            (_, Err(_)) => Ok(()),
        })
        .with_context(|| format!("the flow to {}", flow.target))
    })?;
    Ok(())
}

/// With its ports moved, only its process gives it away.
fn a_kube_proxy_that_stays_loses_nothing(t: &Case) -> Result<()> {
    let (client, old, new) = (t.pod(A)?, t.backend(A, "old")?, t.backend(B, "new")?);
    let web = t.service("web").port(80).backed_by(&[&old])?;
    let has_table =
        || Ok::<_, anyhow::Error>(t.node(A).sh("nft list tables")?.contains("ip kube-proxy"));
    let elsewhere = [
        "--healthz-bind-address=127.0.0.1:11256",
        "--metrics-bind-address=127.0.0.1:11249",
    ];
    let kube_proxy = t
        .proxy(A)
        .kind(Kind::KubeProxyNftables)
        .flags(&elsewhere)
        .start()?;
    client.reaches(&web.cluster_ip(80), &[&old])?;
    kube_proxy.signal(Signal::SIGSTOP)?;

    // Files alone are no ground for a takeover, and neither waits nor removes.
    let manifest = t.write("demo.yaml", fs::read(checkout("examples/demo.yaml"))?)?;
    let files_only = t
        .proxy(A)
        .without("--kubeconfig")
        .flags(&["--manifests", &manifest]);
    let first = files_only.start()?;
    first.is_ready()?;
    first.stop()?;

    // Now there are rules of ours, which must not go stale.
    web.endpoints(&[&new])?;
    let portway = t.proxy(A).start()?;
    portway.logs(&["kube-proxy has not stopped"])?;
    client.reaches(&web.cluster_ip(80), &[&new])?;
    ensure!(has_table()?, "a running kube-proxy lost its table");
    portway.stop()?;
    kube_proxy.kill();

    let second = files_only.start()?;
    second.is_ready()?;
    throughout(Duration::from_secs(1), || {
        has_table()?
            .then_some(())
            .context("files alone took the node over")
    })?;
    second.stop()?;
    t.proxy(A).start()?.logs(&["took over"])?;
    ensure!(!has_table()?);
    Ok(())
}

fn a_node_changes_paths_and_keeps_nothing_of_the_other(t: &Case) -> Result<()> {
    let (node, b) = (t.node(A), t.backend(B, "b")?);
    let clients = [t.pod(A)?, t.outside()?, node.clone()];
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .affinity(60)
        .backed_by(&[&b])?;
    let fronts = web.every_front(80);
    let start = |kind| t.proxy(A).kind(kind).flags(&["--drain-timeout=3s"]).start();
    let shape = || {
        let state = node.sh(
            "nft -t list table inet portway | grep -E '^\\s(set|map|chain) ' | sort
            ip -4 route show table all proto 201; ip -6 route show table all proto 201
            ip -4 rule; ip -6 rule; ip -br link show type dummy | cut -d' ' -f1",
        )?;
        let mut servers: Vec<_> = node
            .virtual_servers()?
            .iter()
            .map(|it| it.address)
            .collect();
        servers.sort();
        Ok::<_, anyhow::Error>(format!("{state}{servers:?}"))
    };

    let first = start(Kind::PortwayNftables)?;
    let translated = open(&clients, &fronts)?;
    let (fresh, loads) = (shape()?, load(&clients, &fronts)?);
    first.stop()?;
    let second = start(Kind::Portway)?;
    second.is_ready()?;
    translated.still_reach(&b)?;
    eventually(|| {
        let state = shape()?;
        ensure!(
            !state.contains("pick") && state.contains("kube-ipvs0"),
            "{state}"
        );
        Ok(())
    })?;

    let balanced = open(&clients, &fronts)?;
    second.stop()?;
    start(Kind::PortwayNftables)?;
    eventually(|| {
        let state = shape()?;
        ensure!(
            state == fresh,
            "{state}\nshould be as on a new node:\n{fresh}"
        );
        Ok(())
    })?;
    check(&balanced, false, &b)?;
    lost_nothing(loads)
}
