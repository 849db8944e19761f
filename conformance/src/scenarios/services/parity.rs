//! Small things that work under kube-proxy, and that a takeover must not change.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(a_segment_outside_the_window_resets_nothing),
        scenario(a_reserved_source_port_stays_reserved),
        scenario(a_new_external_ip_spares_open_connections_to_its_owner),
        scenario(tcp_node_ports_answer_on_localhost_in_mode_iptables).own_world(),
        scenario(the_feature_gate_turns_external_ips_off)
            .own_world()
            .portway_only(),
        scenario(primary_mixes_with_cidrs_and_leaves_an_unlisted_family_open)
            .own_world()
            .portway_only(),
    ]
}

fn a_segment_outside_the_window_resets_nothing(t: &Case) -> Result<()> {
    let (b, clients) = (t.backend(B, "b")?, [t.pod(A)?, t.outside()?]);
    let web = t.service("web").named_port("", Tcp, 80).node_port();
    let web = web.backed_by(&[&b])?;
    for client in &clients {
        client.reaches(&web.every_frontend(80), &[&b])?;
        for target in web.every_frontend(80).targets()? {
            let flow = client.connect(target, Dial::default())?;
            flow.ask()?;
            for sender in [&b.host, client] {
                // One segment with data goes far astray, and is sent again.
                sender.run(&["nft", "table inet stray { chain output {
                    type filter hook output priority 0
                    tcp flags & psh == psh limit rate 1/day burst 1 packets counter tcp sequence set tcp sequence ^ 0x80000000
                }; }"])?;
                flow.ask()
                    .with_context(|| format!("{target}, after a segment of {}", sender.name))?;
                let rules = sender.sh("nft list table inet stray; nft delete table inet stray")?;
                ensure!(
                    rules.contains("counter packets 1 "),
                    "nothing went astray: {rules}"
                );
            }
        }
    }
    Ok(())
}

/// An NFS server refuses any other by default.
fn a_reserved_source_port_stays_reserved(t: &Case) -> Result<()> {
    let (client, b) = (t.outside()?, t.backend(B, "b")?);
    let nfs = t.service("nfs").port(2049).node_port().backed_by(&[&b])?;
    client.reaches(&nfs.node_port(A, 2049), &[&b])?;
    for target in nfs.node_port(A, 2049).targets()? {
        for port in [100, 700, 1024] {
            let dial = Dial {
                source_port: Some(port),
                ..Dial::default()
            };
            let seen = client.ask(target, dial)?.source;
            ensure!(
                A.ips().contains(seen.ip()) && (seen.port() < 1024) == (port < 1024),
                "{target} from port {port} arrived from {seen}"
            );
        }
    }
    Ok(())
}

fn a_new_external_ip_spares_open_connections_to_its_owner(t: &Case) -> Result<()> {
    let (client, b, owner) = (
        t.pod(A)?,
        t.backend(B, "b")?,
        t.outside()?.serve("owner", 80)?,
    );
    t.route_to_pods(&owner.host)?;
    let streams = client.open(&owner.direct().tcp())?;
    let web = t.service("web").port(80).external_ips(owner.host.ips);
    client.reaches(&web.backed_by(&[&b])?.external_ip(80), &[&b])?;
    streams.still_reach(&owner)
}

fn tcp_node_ports_answer_on_localhost_in_mode_iptables(t: &Case) -> Result<()> {
    let (node, b) = (t.node(A), t.backend(B, "b")?);
    let web = t.service("web").port(80).node_port().backed_by(&[&b])?;
    let localhost = web.node_port_at(Pair::LOOPBACK, 80).tcp();
    let spec = t.proxy(A).flags(&["--proxy-mode=iptables"]);
    let proxy = spec.start()?;
    node.reaches(&localhost.v4(), &[&b])?;
    node.open(&localhost.v4())?.carry(100_000, 100_000)?;
    if t.kind.is_portway() {
        ensure!(node.sysctl("net.ipv4.conf.all.route_localnet")? == "0");
        node.is_refused(&localhost.v6())?;
    }
    web.endpoints(&[])?;
    node.is_refused(&localhost.v4())?;

    proxy.stop()?;
    web.endpoints(&[&b])?;
    spec.flags(&["--iptables-localhost-nodeports=false"])
        .start()?;
    node.reaches(&web.node_port(A, 80), &[&b])?;
    t.settle()?;
    node.is_refused(&localhost.v4())
}

fn the_feature_gate_turns_external_ips_off(t: &Case) -> Result<()> {
    let (client, b) = (t.outside()?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .annotate("enabled", true);
    let web = web.backed_by(&[&b])?;
    for role in ["--companion=false", "--companion=true"] {
        let flags = [role, "--feature-gates=AllowServiceExternalIPs=false"];
        let proxy = t.proxy(A).flags(&flags).start()?;
        proxy.logs(&["first full sync"])?;
        client.reaches(&web.load_balancer_ip(80), &[&b])?;
        client.is_not_served(&web.external_ip(80))?;
        web.is_warned(&["AllowServiceExternalIPs"])?;
        proxy.stop()?;
    }
    Ok(())
}

fn primary_mixes_with_cidrs_and_leaves_an_unlisted_family_open(t: &Case) -> Result<()> {
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let (listed, unlisted) = (t.lan_ips(), t.lan_ips());
    for ips in [listed, unlisted] {
        t.node(A).add_addresses("eth0", ips, LAN)?;
    }
    let only_ipv4 = json!({ "addresses": [{ "type": "InternalIP", "address": A.ips().v4 }] });
    t.api.set_status(&A.object(), only_ipv4)?;
    let web = t.service("web").port(80).node_port().backed_by(&[&b])?;
    let addresses = format!("--nodeport-addresses=primary,{}/32", listed.v4);
    t.proxy(A).flags(&[&addresses]).start()?;
    let at = |ips| web.node_port_at(ips, 80);
    client.reaches(&at(A.ips()).and(&at(listed)).and(&at(unlisted).v6()), &[&b])?;
    client.is_refused(&at(unlisted).v4())
}
