//! A model of NodeLocal DNSCache, which answers on a link of its own and bypasses conntrack.

use std::fmt::Write;

use super::trial::{ProxyMode, Trial, except_in, in_any_mode};
use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        in_any_mode(it_answers_on_its_own_address),
        except_in(ProxyMode::Ipvs, it_answers_on_the_dns_cluster_ip),
        in_any_mode(it_answers_on_the_dns_cluster_ip_in_mode_ipvs)
            .portway_only()
            .ipvs_only()
            .covers(Mechanism::HeldAddresses),
    ]
}

const LINK_LOCAL: Range = Range::new([169, 254, 20, 0], 24, [0xfd00, 0x169, 0], 64);

fn it_answers_on_its_own_address(t: &Trial) -> Result<()> {
    let (node, pod, coredns) = (t.node(A), t.pod(A)?, t.pod(B)?.serve("coredns", 53)?);
    let dns = dns_service(t, "dns").backed_by(&[&coredns])?;
    t.start()?;
    let (ips, upstream) = (LINK_LOCAL.nth(10), dns.cluster_ip(53));
    let cache = start_cache(node, ips)?;
    pod.reaches(&dns.at(ips, 53), &[&cache])?.seen_from(&pod)?;
    node.reaches(&upstream, &[&coredns]).map(drop)
}

fn it_answers_on_the_dns_cluster_ip(t: &Trial) -> Result<()> {
    let (node, pod, coredns) = (t.node(A), t.pod(A)?, t.pod(B)?.serve("coredns", 53)?);
    let ips = t.cluster_ips();
    let dns = dns_service(t, "dns").cluster_ips(ips);
    let dns = dns.backed_by(&[&coredns])?.cluster_ip(53);
    let upstream = dns_service(t, "upstream").backed_by(&[&coredns])?;
    t.start()?;
    pod.reaches(&dns, &[&coredns])?;

    let cache = start_cache(node, ips)?;
    pod.reaches(&dns, &[&cache])?.seen_from(&pod)?;
    node.reaches(&dns, &[&cache])?;
    node.reaches(&upstream.cluster_ip(53), &[&coredns])?;

    cache.stop();
    node.iptables("*raw\n-F\nCOMMIT")?;
    node.sh("ip link delete nodelocaldns")?;
    in_parallel([&pod, node], |client| client.reaches(&dns, &[&coredns])).map(drop)
}

/// kube-proxy's mode `ipvs` cannot do this.
fn it_answers_on_the_dns_cluster_ip_in_mode_ipvs(t: &Trial) -> Result<()> {
    it_answers_on_the_dns_cluster_ip(t)
}

fn dns_service<'a>(t: &'a Case, name: &str) -> ServiceSpec<'a> {
    (t.service(name).named_port("udp", Udp, 53)).named_port("tcp", Tcp, 53)
}

fn start_cache(node: &Host, ips: Pair) -> Result<Backend> {
    node.add_idle_link("nodelocaldns")?;
    node.add_addresses("nodelocaldns", ips, ips.range())?;
    let mut rules = "*raw\n".to_owned();
    for protocol in ["tcp", "udp"] {
        writeln!(
            rules,
            "-A PREROUTING -d {ips} -p {protocol} --dport 53 -j NOTRACK
            -A OUTPUT -d {ips} -p {protocol} --dport 53 -j NOTRACK
            -A OUTPUT -s {ips} -p {protocol} --sport 53 -j NOTRACK"
        )?;
    }
    node.iptables(&(rules + "COMMIT"))?;
    node.serve_on("cache", ips, 53)
}
