//! A model of the AWS VPC CNI, with a pod on the node's second interface. Only IPv4 has those.

use super::plumbing::link_range;
use super::trial::{ProxyMode, Trial, except_in, in_any_mode, on_both_paths};
use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        in_any_mode(packets_leave_by_the_interface_that_has_their_address),
        on_both_paths(packets_leave_by_the_interface_that_has_their_address),
        except_in(ProxyMode::Ipvs, a_pod_with_security_groups_reaches_services),
    ]
}

fn packets_leave_by_the_interface_that_has_their_address(t: &Trial) -> Result<()> {
    let (outside, b) = (t.outside()?, t.backend(B, "b")?);
    let pod = t.routed_pod("enipod")?.serve("pod", 8080)?;
    let remote = t.twins("remote", (Tcp, 80), &b, |spec| spec)?;
    let cluster = t.twins("cluster", (Tcp, 80), &pod, ServiceSpec::node_port)?;
    let local = t.twins("local", (Tcp, 80), &pod, |spec| {
        spec.node_port().external_local()
    })?;
    install(t, &pod.host)?;
    t.start()?;

    pod.host.reaches(&b.direct().tcp().v4(), &[&b])?;
    outside.reaches(&cluster.node_ports().v4(), &[&pod])?;
    outside
        .reaches(&local.node_ports().v4(), &[&pod])?
        .seen_from(&outside)?;
    pod.host
        .reaches(&remote.internal().v4(), &[&b])?
        .seen_from(&pod.host)
}

/// All that it sends is routed to its own interface before the node's local routes are consulted.
fn a_pod_with_security_groups_reaches_services(t: &Trial) -> Result<()> {
    let (node, pod, b) = (t.node(A), t.routed_pod("vlanpod")?, t.backend(B, "b")?);
    let web = t.twins("web", (Tcp, 80), &b, |spec| spec)?;
    pod.pin_neighbour(link_range(pod.ips)?.nth(1), node, "vlanpod")?;
    let (their_pods, peer, gateway) = (B.pod_cidr().v4, B.ips().v4, t.gateway.ips.v4);
    node.sh(&format!(
        "ip -batch - <<END
        route add {their_pods} via {peer} table 101
        route add default via {gateway} table 101
        rule add priority 10 iif vlanpod lookup 101
        rule add priority 20 lookup local
        rule delete priority 0\nEND"
    ))?;
    t.start()?;
    pod.reaches(&web.internal().v4(), &[&b])?.seen_from(&pod)
}

fn install(t: &Trial, pod: &Host) -> Result<()> {
    let (node, pod, second) = (t.node(A), pod.ips.v4, t.lan_ips().v4);
    let (first, lan, pods) = (A.ips().v4, LAN.v4, CLUSTER_CIDR.v4);
    let (their_pods, peer, gateway) = (B.pod_cidr().v4, B.ips().v4, t.gateway.ips.v4);
    node.sysctls(&[
        ("net.ipv4.conf.eth0.rp_filter", "2"),
        ("net.ipv4.conf.all.arp_ignore", "1"),
        ("net.ipv4.conf.all.arp_announce", "2"),
    ])?;
    node.sh(&format!(
        "ip -batch - <<END
        link add eth1 link eth0 up type macvlan
        address add {second}/32 dev eth1
        route add {lan} dev eth1 table 2
        route add {their_pods} via {peer} dev eth1 onlink table 2
        route add default via {gateway} dev eth1 onlink table 2
        rule add priority 512 to {pod} lookup main
        rule add priority 1024 fwmark 0x80/0x80 lookup main
        rule add priority 1536 from {pod} lookup 2
        rule add priority 1536 from {second} lookup 2\nEND"
    ))?;
    t.node(B).sh(&format!("ip route add {pod} via {second}"))?;
    node.iptables(&format!(
        "*mangle
        -4 -A PREROUTING -i eth0 -m addrtype --dst-type LOCAL --limit-iface-in -j CONNMARK --set-xmark 0x80/0x80
        -4 -A PREROUTING -i eni+ -j CONNMARK --restore-mark --mask 0x80
        COMMIT
        *nat
        :AWS-CONNMARK-CHAIN-0 -
        :AWS-SNAT-CHAIN-0 -
        -4 -A PREROUTING -i eni+ -j AWS-CONNMARK-CHAIN-0
        -4 -A PREROUTING -j CONNMARK --restore-mark --mask 0x80
        -4 -A AWS-CONNMARK-CHAIN-0 -d {lan} -j RETURN
        -4 -A AWS-CONNMARK-CHAIN-0 -d {pods} -j RETURN
        -4 -A AWS-CONNMARK-CHAIN-0 -j CONNMARK --set-xmark 0x80/0x80
        -4 -A POSTROUTING -j AWS-SNAT-CHAIN-0
        -4 -A AWS-SNAT-CHAIN-0 -d {lan} -j RETURN
        -4 -A AWS-SNAT-CHAIN-0 -d {pods} -j RETURN
        -4 -A AWS-SNAT-CHAIN-0 -m addrtype ! --dst-type LOCAL -j SNAT --to-source {first}
        COMMIT"
    ))?;
    // The VPC's check of source addresses.
    node.nft(&format!(
        "table inet vpc {{
            chain leave {{
                type filter hook postrouting priority 300
                oifname eth0 ip saddr {pod} drop
                oifname eth1 ip saddr {first} drop
            }}
        }}"
    ))
}
