//! A model of kube-router's policy controller, which k3s embeds.

use std::fmt::Write;

use super::tenants::Tenants;
use super::trial::{ProxyMode, Trial, except_in, in_any_mode};
use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        except_in(ProxyMode::Ipvs, policies_hold_as_k3s_sets_it_up),
        in_any_mode(policies_hold_once_it_knows_every_range).ipvs_only(),
    ]
}

fn policies_hold_as_k3s_sets_it_up(t: &Trial) -> Result<()> {
    policies_hold(t, &[SERVICE_CIDR])
}

fn policies_hold_once_it_knows_every_range(t: &Trial) -> Result<()> {
    policies_hold(t, &[SERVICE_CIDR, VIP_CIDR, A.routed_cidr()])
}

/// In INPUT it judges a pod's packet by the address as it is, unless that is in `service_ranges`.
fn policies_hold(t: &Trial, service_ranges: &[Range]) -> Result<()> {
    let tenants = Tenants::new(t, "pod")?;
    let (client, server) = (tenants.client.ips, tenants.server.host.ips);
    let (confined, dns) = (tenants.confined.ips, tenants.dns.host.ips);
    let mut rules = format!(
        "*filter
        :KUBE-ROUTER-INPUT -
        :KUBE-ROUTER-FORWARD -
        :KUBE-ROUTER-OUTPUT -
        :KUBE-POD-FW -
        -A KUBE-POD-FW -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
        -A KUBE-POD-FW -p ipv6-icmp -j ACCEPT
        -A KUBE-POD-FW -m conntrack --ctstate INVALID -j DROP
        -A KUBE-POD-FW -d {server} -m addrtype --src-type LOCAL -j ACCEPT
        -A KUBE-POD-FW -s {client} -d {server} -j MARK --or-mark 0x10000
        -A KUBE-POD-FW -s {confined} -d {dns} -j MARK --or-mark 0x10000
        -A KUBE-POD-FW -m mark ! --mark 0x10000/0x10000 -j REJECT
        -A KUBE-POD-FW -j MARK --set-xmark 0x20000/0x30000
        -A KUBE-ROUTER-INPUT -p tcp --dport 30000:32767 -m addrtype --dst-type LOCAL -j RETURN
        -A KUBE-ROUTER-INPUT -p udp --dport 30000:32767 -m addrtype --dst-type LOCAL -j RETURN\n"
    );
    for range in service_ranges {
        writeln!(rules, "-A KUBE-ROUTER-INPUT -d {range} -j RETURN")?;
    }
    for hook in ["INPUT", "FORWARD", "OUTPUT"] {
        writeln!(
            rules,
            "-I {hook} -j KUBE-ROUTER-{hook}
            -A KUBE-ROUTER-{hook} -s {confined} -j KUBE-POD-FW
            -A KUBE-ROUTER-{hook} -d {server} -j KUBE-POD-FW
            -A KUBE-ROUTER-{hook} -m mark --mark 0x20000/0x20000 -j ACCEPT"
        )?;
    }
    // It keeps its jumps ahead of kube-proxy's, and portway must find it whenever it starts.
    t.start()?;
    t.node(A).iptables(&(rules + "COMMIT"))?;
    tenants.policies_hold(Host::is_refused)?;
    t.makes_way_for("kube-router", &tenants.guarded.annotated)
}
