//! A model of Cilium without its kube-proxy replacement. It balances pods' connections to ClusterIPs
//! itself, so the proxy's clients are outside hosts and the node.

use super::trial::{ProxyMode, Trial, except_in};
use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![except_in(
        ProxyMode::Ipvs,
        outside_clients_are_not_taken_for_the_host,
    )]
}

fn outside_clients_are_not_taken_for_the_host(t: &Trial) -> Result<()> {
    let (node, outside) = (t.node(A), t.outside()?);
    let open = t.routed_pod("lxcopen")?.serve("open", 8080)?;
    let closed = t.routed_pod("lxcclosed")?.serve("closed", 8080)?;
    let (public, private) = (t.web("public", &open)?, t.web("private", &closed)?);
    node.add_idle_link("cilium_host")?;
    node.ip(
        "rule add priority 9 fwmark 0x200/0xf00 lookup 2004 protocol kernel
        rule add priority 100 lookup local protocol kernel
        rule delete priority 0",
    )?;
    node.iptables(
        "*filter
        :CILIUM_OUTPUT -
        -I OUTPUT -j CILIUM_OUTPUT
        -A CILIUM_OUTPUT -m mark ! --mark 0x800/0xe00 -j MARK --set-xmark 0xc00/0xf00
        COMMIT",
    )?;
    // The program on a pod's link, under a policy that admits nobody. The host is always let in.
    node.nft(
        "table inet bpf {
            chain to_pod {
                type filter hook postrouting priority 300
                oifname lxcclosed ct state new meta mark & 0xf00 != 0xc00 drop
            }
        }",
    )?;
    t.start()?;

    outside.reaches(&public.external(), &[&open])?;
    node.reaches(&private.internal(), &[&closed])?;
    outside.is_already_dropped(&private.everywhere())?;
    t.makes_way_for("Cilium", &private.annotated)
}
