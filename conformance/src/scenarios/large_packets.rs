//! Payloads beyond one packet, narrow paths, overlays and stray segments.

use super::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(streams_pass_on_every_front),
        scenario(fragmented_ipv4_datagrams_pass_on_every_front),
        scenario(fragmented_ipv6_datagrams_pass_on_every_front),
        scenario(ipv6_packets_that_the_node_or_its_pods_must_fragment_pass)
            .differs("IPVS sees them whole, before fragmenting or after br_netfilter has joined them, and finds them too big"),
        scenario(requests_pass_a_narrow_path_to_the_backend),
        scenario(sctp_passes_a_narrow_path).ipvs_only().differs("over IPv6 as above; over IPv4 an association is sometimes reset"),
        scenario(replies_pass_a_narrow_path_to_the_client),
        scenario(a_vxlan_overlay_carries_them_with_one_translation).own_world(),
        scenario(a_segment_outside_the_window_does_not_break_a_stream),
    ]
}

/// Fits the LAN's MTU, but not the narrow paths'.
const FULL_DATAGRAM: usize = 1440;
const FRAGMENTED_DATAGRAM: usize = 4000;
const STREAM: usize = 40_000;

fn streams_pass_on_every_front(t: &Case) -> Result<()> {
    on_every_path(t, |client, front| {
        carries(
            t,
            client,
            &front.filter(|target| target.protocol != Udp),
            STREAM,
        )
    })
}

fn fragmented_ipv4_datagrams_pass_on_every_front(t: &Case) -> Result<()> {
    on_every_path(t, |client, front| {
        carries(t, client, &front.udp().v4(), FRAGMENTED_DATAGRAM)
    })
}

fn fragmented_ipv6_datagrams_pass_on_every_front(t: &Case) -> Result<()> {
    on_every_path(t, |client, front| {
        carries(t, client, &front.udp().v6(), FRAGMENTED_DATAGRAM)
    })
}

fn ipv6_packets_that_the_node_or_its_pods_must_fragment_pass(t: &Case) -> Result<()> {
    let b = t.backend(B, "b")?;
    let web = t.service("web").port(80).backed_by(&[&b])?;
    let front = web.cluster_ip(80).udp().v6();
    in_parallel([&t.pod(A)?, t.node(A)], |client| {
        carries_all(client, &front, FRAGMENTED_DATAGRAM)
    })
    .map(drop)
}

fn requests_pass_a_narrow_path_to_the_backend(t: &Case) -> Result<()> {
    let b = t.backend(B, "b")?;
    narrow(t, b.host.ips, |ip| format!("via {}", B.ips().like(ip)))?;
    let web = t.service("web").port(80).exposed().backed_by(&[&b])?;
    in_parallel([&t.outside()?, &t.pod(A)?, t.node(A)], |client| {
        full_packets_pass(t, client, &web.every_front(80))
    })?;
    Ok(())
}

fn sctp_passes_a_narrow_path(t: &Case) -> Result<()> {
    let b = t.backend(B, "b")?;
    narrow(t, b.host.ips, |ip| format!("via {}", B.ips().like(ip)))?;
    let web = t
        .service("web")
        .named_port("", Sctp, 80)
        .exposed()
        .backed_by(&[&b])?;
    in_parallel([&t.outside()?, &t.pod(A)?], |client| {
        carries_all(client, &web.every_front(80), STREAM)
    })
    .map(drop)
}

fn replies_pass_a_narrow_path_to_the_client(t: &Case) -> Result<()> {
    let client = t.outside()?;
    narrow(t, client.ips, |_| "dev eth0".to_owned())?;
    // A backend remembers a path's MTU, so each policy gets its own. The remote one is no pod:
    // br_netfilter on its node would join IPv6 fragments again, with or without a proxy.
    let (a, b) = (t.backend(A, "a")?, t.outside()?.serve("b", 8080)?);
    let cluster = t.service("cluster").port(80).exposed().backed_by(&[&b])?;
    let local = t
        .service("local")
        .port(80)
        .exposed()
        .external_local()
        .backed_by(&[&a])?;
    full_packets_pass(
        t,
        &client,
        &cluster.every_front(80).and(&local.external_fronts(80)),
    )
}

fn a_vxlan_overlay_carries_them_with_one_translation(t: &Case) -> Result<()> {
    let tunnel = Range::new([10, 244, 0, 0], 24, [0xfd00, 0x244, 0], 64);
    let end = |node| tunnel.nth(node as u32 + 1);
    for node in [A, B] {
        let host = t.node(node);
        host.sh(&format!(
            "ip link add overlay up type vxlan id 1 dstport 4789 dev eth0 remote {}",
            node.other().ips().v4
        ))?;
        host.add_addresses("overlay", end(node), tunnel)?;
        host.route(node.other().pod_cidr(), end(node.other()))?;
    }
    t.start_proxies(&[])?;
    let b = t.backend(B, "b")?;
    let web = t.service("web").port(80).exposed().backed_by(&[&b])?;
    for client in [&t.outside()?, &t.pod(A)?, t.node(A)] {
        client
            .reaches(&web.external_fronts(80), &[&b])?
            .sources_among(&[end(A)])?;
        full_packets_pass(t, client, &web.every_front(80))?;
    }
    let tunnels = |filter| {
        t.node(A)
            .sh(&format!("conntrack -L -p udp --dport 4789 {filter}"))
    };
    ensure!(!tunnels("")?.is_empty(), "nothing went through the tunnel");
    let translated = tunnels("--any-nat")?;
    ensure!(
        translated.is_empty(),
        "the tunnel's own packets were translated: {translated:.400}"
    );
    Ok(())
}

/// Were conntrack to call it invalid, it would reach the client untranslated and draw a reset.
fn a_segment_outside_the_window_does_not_break_a_stream(t: &Case) -> Result<()> {
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .named_port("http", Tcp, 80)
        .node_port()
        .backed_by(&[&b])?;
    let streams = client.open(&web.every_front(80))?;
    // Every other segment with data gets an old sequence number, as if long delayed.
    let rule = "tcp flags & psh == psh numgen inc mod 2 0 counter tcp sequence set tcp sequence & 0xff800000";
    b.host.run(&[
        "nft",
        &format!(
            "table inet delay {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}"
        ),
    ])?;
    for _ in 0..2 {
        streams.still_reach(&b)?;
    }
    ensure!(
        !b.host
            .run(&["nft", "list", "ruleset"])?
            .contains("packets 0 "),
        "no segment was altered"
    );
    Ok(())
}

/// Every kind of client, front and external policy, to a local and to a remote backend.
fn on_every_path(t: &Case, check: impl Fn(&Host, &Front) -> Result<()> + Sync) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let cluster = t.service("cluster").port(80).exposed().backed_by(&[&b])?;
    let local = t
        .service("local")
        .port(80)
        .exposed()
        .external_local()
        .backed_by(&[&a])?;
    let fronts = cluster.every_front(80).and(&local.every_front(80));
    in_parallel([&t.outside()?, &t.pod(A)?, t.node(A)], |client| {
        check(client, &fronts)
    })?;
    Ok(())
}

/// Lowers the MTU of node A's route to one host.
fn narrow(t: &Case, to: Pair, next_hop: impl Fn(std::net::IpAddr) -> String) -> Result<()> {
    t.node(A)
        .sh(&to
            .both()
            .map(|ip| format!("ip route add {ip} {} mtu lock 1300", next_hop(ip)))
            .join(";"))
        .map(drop)
}

/// SCTP on IPVS is left to [`sctp_passes_a_narrow_path`].
fn full_packets_pass(t: &Case, client: &Host, front: &Front) -> Result<()> {
    // Streams first: they would profit from a path MTU that datagrams had taught the sender.
    carries(
        t,
        client,
        &front.filter(|target| {
            target.protocol == Tcp || (target.protocol == Sctp && !t.kind.uses_ipvs())
        }),
        STREAM,
    )?;
    carries(t, client, &front.udp(), FULL_DATAGRAM)
}

/// Leaves out what [`ipv6_packets_that_the_node_or_its_pods_must_fragment_pass`] is about.
fn carries(t: &Case, client: &Host, front: &Front, size: usize) -> Result<()> {
    let is_limited = t.kind.uses_ipvs() && client.node.is_some();
    let front = front.filter(|it| !is_limited || it.address.is_ipv4() || it.protocol == Tcp);
    if front.0.is_empty() && is_limited {
        return Ok(());
    }
    carries_all(client, &front, size)
}

/// Retries, since learning a path's MTU costs a datagram.
fn carries_all(client: &Host, front: &Front, size: usize) -> Result<()> {
    let flows = client.open(front)?;
    in_parallel(&flows.0, |flow| {
        let passes = |up, down| {
            if flow.target.protocol == Udp {
                eventually(|| {
                    Ok(client
                        .connect(flow.target, Dial::within(Duration::from_secs(1)))?
                        .exchange(up, down)?)
                })
            } else {
                flow.set_timeout(crate::wait::patience())?;
                Ok(flow.exchange(up, down)?)
            }
        };
        passes(size, 0)
            .with_context(|| format!("{size} bytes from {} to {}", client.name, flow.target))?;
        passes(0, size)
            .with_context(|| format!("{size} bytes from {} to {}", flow.target, client.name))
    })?;
    Ok(())
}
