//! A model of kube-network-policies, which kindnet embeds. A chain stands in for its queue.

use super::tenants::Tenants;
use super::trial::{ProxyMode, Trial, except_in};
use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![except_in(ProxyMode::Ipvs, policies_hold)]
}

/// It judges DNS right after DNAT, where a packet for IPVS still has the Service's address.
fn policies_hold(t: &Trial) -> Result<()> {
    let tenants = Tenants::new(t, "pod")?;
    let (client, server) = (tenants.client.ips, tenants.server.host.ips);
    let (confined, dns) = (tenants.confined.ips, tenants.dns.host.ips);
    t.node(A).nft(&format!(
        "table inet kube-network-policies {{
            chain judge {{
                meta l4proto ipv6-icmp accept
                ct state established,related accept
                ip saddr {confined} ip daddr != {dns} drop
                ip daddr {server} ip saddr != {client} drop
            }}
            chain prerouting {{
                type filter hook prerouting priority -95
                udp dport 53 jump judge
            }}
            chain input {{
                type filter hook input priority 101
                iif != lo jump judge
            }}
            chain postrouting {{
                type filter hook postrouting priority 95
                udp dport 53 accept
                meta skuid 0 accept
                jump judge
            }}
        }}"
    ))?;
    t.start()?;
    tenants.policies_hold(Host::is_already_dropped)?;
    t.makes_way_for("kube-network-policies", &tenants.guarded.annotated)
}
