//! Programs that draw an address of the LAN to one node: the real keepalived, and models of MetalLB
//! and kube-vip.

use std::net::SocketAddr;

use super::trial::{ProxyMode, Trial, in_any_mode, on_both_paths};
use crate::scenarios::prelude::*;
use crate::support::process::Process;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        in_any_mode(only_metallb_answers_for_a_load_balancer_ip),
        in_any_mode(kube_vip_shares_its_address_with_the_api_server),
        in_any_mode(an_external_ip_follows_keepalived),
        in_any_mode(a_vip_follows_keepalived).portway_only(),
        on_both_paths(a_vip_follows_keepalived),
    ]
}

/// Only kube-proxy needs to be told not to answer ARP.
fn start_proxies(t: &Trial) -> Result<()> {
    let flag = match t.kind.is_portway() {
        true => format!("--vip-cidrs={LAN}"),
        false => format!("--ipvs-strict-arp={}", t.mode == ProxyMode::Ipvs),
    };
    in_parallel(Node::ALL, |node| t.start_as(&t.proxy(node).flags(&[&flag]))).map(drop)
}

/// A backend on each node. Under the policy Local, an answer tells which node took the connection.
fn backends(t: &Trial) -> Result<[Backend; 2]> {
    Ok([t.backend(A, "a")?, t.backend(B, "b")?])
}

/// An outside host that soon gives up on ARP.
fn impatient_client(t: &Trial) -> Result<Host> {
    let client = t.outside()?;
    client.sysctls(&[
        ("net.ipv4.neigh.eth0.retrans_time_ms", "200"),
        ("net.ipv6.neigh.eth0.retrans_time_ms", "200"),
    ])?;
    Ok(client)
}

/// Its speaker puts the address on no link. The client's neighbour entry stands in for its answer.
fn only_metallb_answers_for_a_load_balancer_ip(t: &Trial) -> Result<()> {
    let (client, ips, [a, b]) = (impatient_client(t)?, t.lan_ips(), backends(t)?);
    let spec = t.service("web").named_port("", Tcp, 80).external_local();
    let web = spec.load_balancer(ips).backed_by(&[&a, &b])?;
    start_proxies(t)?;
    client.finds_no_way_to(&web.load_balancer_ip(80))?;
    for (node, backend) in [(A, &a), (B, &b)] {
        client.pin_neighbour(ips, t.node(node), "eth0")?;
        client
            .reaches(&web.load_balancer_ip(80), &[backend])?
            .seen_from(&client)?;
    }
    Ok(())
}

fn kube_vip_shares_its_address_with_the_api_server(t: &Trial) -> Result<()> {
    let (node, ips, b) = (t.node(A), t.lan_ips(), t.backend(B, "b")?);
    let api_server = node.serve_everywhere("api-server", 6443)?;
    node.ip(&format!("address add {ips} dev eth0 preferred_lft 0"))?;
    // It can balance the API servers with a virtual server, which kube-proxy would delete.
    let balanced = Target {
        protocol: Tcp,
        address: SocketAddr::new(ips.v4, 6443),
    };
    if t.kind == Kind::Portway {
        let (front, real) = (balanced.address, A.ips().v4);
        node.sh(&format!(
            "ipvsadm -A -t {front} -s rr; ipvsadm -a -t {front} -r {real}:6443 -m"
        ))?;
    }
    let spec = t.service("web").named_port("", Tcp, 80);
    let web = spec.load_balancer(ips).backed_by(&[&b])?;
    t.start()?;

    for client in [&t.outside()?, &t.pod(A)?, node] {
        client.reaches(&web.load_balancer_ip(80), &[&b])?;
        client.still_reaches(&ips.port(6443).tcp(), &[&api_server])?;
    }
    if t.kind == Kind::Portway {
        ensure!(node.has_virtual_server(balanced)?, "kube-vip's is gone");
    }
    Ok(())
}

fn an_external_ip_follows_keepalived(t: &Trial) -> Result<()> {
    let (ips, spec) = (t.lan_ips(), t.service("web").named_port("", Tcp, 80));
    follows_keepalived(t, spec.external_ips(ips).external_local(), ips).map(drop)
}

fn a_vip_follows_keepalived(t: &Trial) -> Result<()> {
    let (ips, spec) = (t.lan_ips(), t.service("web").named_port("", Tcp, 80));
    let _keepalived = follows_keepalived(t, spec.annotate("vip", ips).internal_local(), ips)?;
    // The address is the holder's own, for any other port and from any node.
    let sshd = t.node(B).serve_everywhere("sshd", 22)?;
    let clients = [&t.outside()?, t.node(A)];
    in_parallel(clients, |client| {
        client.reaches(&ips.port(22).tcp(), &[&sshd])
    })
    .map(drop)
}

/// Returns node B's keepalived, which holds the address in the end.
fn follows_keepalived(t: &Trial, spec: ServiceSpec, ips: Pair) -> Result<Process> {
    let (client, [a, b]) = (impatient_client(t)?, backends(t)?);
    let frontend = spec.backed_by(&[&a, &b])?.at(ips, 80);
    start_proxies(t)?;
    client.finds_no_way_to(&frontend)?;

    let master = start_keepalived(t, A, 255, ips)?;
    master.logs(&["Entering MASTER STATE"])?;
    let backup = start_keepalived(t, B, 100, ips)?;
    backup.logs(&["Entering BACKUP STATE"])?;
    client.reaches(&frontend, &[&a])?;
    master.stop()?;
    client.reaches(&frontend, &[&b])?;
    Ok(backup)
}

fn start_keepalived(t: &Trial, node: Node, priority: u8, ips: Pair) -> Result<Process> {
    let Pair { v4, v6 } = ips;
    let state = if priority == 255 { "MASTER" } else { "BACKUP" };
    let configuration = format!(
        "vrrp_instance web {{
            interface eth0
            virtual_router_id 1
            state {state}
            priority {priority}
            virtual_ipaddress {{
                {v4}
            }}
            virtual_ipaddress_excluded {{
                {v6}
            }}
        }}\n"
    );
    let file = t.write(&format!("{}.conf", node.name()), configuration)?;
    let line = format!(
        "keepalived --vrrp --dont-fork --log-console --no-syslog --use-file={file} \
         --pid={file}.pid --vrrp_pid={file}.vrrp.pid"
    );
    let arguments = Vec::from_iter(line.split_whitespace());
    t.spawn(t.node(node), "keepalived", &arguments)
}
