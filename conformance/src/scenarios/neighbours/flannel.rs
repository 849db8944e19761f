//! A model of flannel's rules, over a real VXLAN tunnel.

use super::trial::{Trial, in_any_mode};
use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![in_any_mode(services_cross_the_overlay)]
}

fn services_cross_the_overlay(t: &Trial) -> Result<()> {
    let (client, outside) = (t.pod(A)?, t.outside()?);
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let remote = t.web("remote", &b)?;
    let local = t.twins("local", (Tcp, 80), &a, |spec| {
        spec.exposed().external_local()
    })?;
    in_parallel(Node::ALL, |node| install(t, node))?;
    t.start()?;

    client
        .reaches(&remote.internal(), &[&b])?
        .seen_from(&client)?;
    for (host, frontend) in [
        (&outside, remote.external()),
        (t.node(A), remote.internal()),
    ] {
        host.reaches(&frontend, &[&b])?
            .sources_among(&[tunnel_ips(A)])?;
    }
    outside
        .reaches(&local.external(), &[&a])?
        .seen_from(&outside)
}

fn tunnel_ips(node: Node) -> Pair {
    node.pod_cidr().nth(4000)
}

/// With the FORWARD policy that Docker leaves, which is why flannel has accepts.
fn install(t: &Trial, node: Node) -> Result<()> {
    let (host, pods, peer) = (t.node(node), node.pod_cidr(), node.other());
    host.add_tunnel("flannel.1", t.node(peer))?;
    host.add_addresses("flannel.1", tunnel_ips(node), tunnel_ips(node).range())?;
    let (their_pods, via) = (peer.pod_cidr(), tunnel_ips(peer));
    host.ip(&format!(
        "route delete {their_pods}
        route add {their_pods} via {via} dev flannel.1 onlink"
    ))?;
    host.iptables(&format!(
        "*filter
        :FORWARD DROP
        :FLANNEL-FWD -
        -A FORWARD -j FLANNEL-FWD
        -A FLANNEL-FWD -s {CLUSTER_CIDR} -j ACCEPT
        -A FLANNEL-FWD -d {CLUSTER_CIDR} -j ACCEPT
        -6 -A FORWARD -p ipv6-icmp -j ACCEPT
        COMMIT
        *nat
        :FLANNEL-POSTRTG -
        -A POSTROUTING -j FLANNEL-POSTRTG
        -A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
        -A FLANNEL-POSTRTG -s {pods} -d {CLUSTER_CIDR} -j RETURN
        -A FLANNEL-POSTRTG -s {CLUSTER_CIDR} -d {pods} -j RETURN
        -A FLANNEL-POSTRTG ! -s {CLUSTER_CIDR} -d {pods} -j RETURN
        -A FLANNEL-POSTRTG -s {CLUSTER_CIDR} -j MASQUERADE --random-fully
        -A FLANNEL-POSTRTG -d {CLUSTER_CIDR} -j MASQUERADE --random-fully
        COMMIT"
    ))
}
