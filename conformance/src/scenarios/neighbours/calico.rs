//! A model of Calico's Felix, which knows IPVS traffic by a link's name and the node's local routes.

use std::fmt::Write;

use super::tenants::Tenants;
use super::trial::{Trial, in_any_mode, on_both_paths};
use crate::scenarios::prelude::*;
use crate::world::items;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        in_any_mode(policies_hold),
        on_both_paths(policies_hold).covers(Mechanism::NetworkPolicy),
    ]
}

fn policies_hold(t: &Trial) -> Result<()> {
    let (node, tenants) = (t.node(A), Tenants::new(t, "cali")?);
    node.iptables(&chains(&tenants))?;
    t.start()?;
    // Felix keeps its jumps ahead of kube-proxy's.
    let jumps = ["INPUT", "FORWARD", "OUTPUT"].map(|hook| format!("-I {hook} -j cali-{hook}\n"));
    node.iptables(&format!("*filter\n{}COMMIT", jumps.concat()))?;
    follow_the_node(node)?;
    tenants.policies_hold(Host::is_already_dropped)?;
    if t.chooses_paths() {
        t.is_on("nftables", &tenants.guarded.ordinary)?;
        t.is_on("ipvs", &tenants.guarded.annotated)?;
    }
    Ok(())
}

/// A pod's chain returns what its policy allows. The mark's top bits say where a packet came in.
fn chains(tenants: &Tenants) -> String {
    let (client, dns) = (tenants.client.ips, tenants.dns.host.ips);
    format!(
        "*filter
        :cali-INPUT -
        :cali-FORWARD -
        :cali-OUTPUT -
        :cali-forward-check -
        :cali-set-endpoint-mark -
        :cali-forward-endpoint-mark -
        :cali-conntrack -
        :cali-from-confined -
        :cali-to-server -

        -A cali-INPUT -j MARK --set-xmark 0/0xfff00000
        -A cali-INPUT -j cali-forward-check
        -A cali-INPUT -m mark ! --mark 0/0xfff00000 -j RETURN
        -A cali-INPUT -i cali+ -p ipv6-icmp -j ACCEPT
        -A cali-INPUT -i caliconfined -j cali-from-confined
        -A cali-INPUT -i cali+ -j ACCEPT
        -A cali-set-endpoint-mark -j MARK --set-xmark 0x100000/0xfff00000
        -A cali-set-endpoint-mark -i caliconfined -j MARK --set-xmark 0x200000/0xfff00000

        -A cali-FORWARD -i cali+ -j cali-conntrack
        -A cali-FORWARD -i caliconfined -j cali-from-confined
        -A cali-FORWARD -o caliserver -j cali-to-server

        -A cali-OUTPUT -m mark ! --mark 0/0xfff00000 -g cali-forward-endpoint-mark
        -A cali-forward-endpoint-mark -m mark --mark 0x200000/0xfff00000 -j cali-from-confined
        -A cali-forward-endpoint-mark -o caliserver -j cali-to-server
        -A cali-forward-endpoint-mark -j MARK --set-xmark 0/0xfff00000

        -A cali-conntrack -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
        -A cali-conntrack -m conntrack --ctstate INVALID -j DROP
        -A cali-from-confined -j cali-conntrack
        -A cali-from-confined -d {dns} -p udp --dport 53 -j RETURN
        -A cali-from-confined -j DROP
        -A cali-to-server -p ipv6-icmp -j RETURN
        -A cali-to-server -j cali-conntrack
        -A cali-to-server -s {client} -j RETURN
        -A cali-to-server -j DROP
        COMMIT"
    )
}

/// If there is a link `kube-ipvs0`, Felix takes a new connection to be passing through unless it
/// goes to an address of the host. Those are the local routes, in any table, of all other links.
fn follow_the_node(node: &Host) -> Result<()> {
    if !node.run(&["ip", "-brief", "link"])?.contains("kube-ipvs0") {
        return Ok(());
    }
    let mut this_host = String::new();
    for family in ["-4", "-6"] {
        let routes = node.sh(&format!(
            "ip -json {family} route show table all type local"
        ))?;
        for route in items(&serde_json::from_str(&routes)?) {
            let link = route["dev"].as_str().context("a route without a link")?;
            if link != "kube-ipvs0" && !link.starts_with("cali") {
                let to = route["dst"].as_str().context("a route to nowhere")?;
                ensure!(to != "default", "Felix would take {route} for an address");
                writeln!(
                    this_host,
                    "{family} -A cali-forward-check -d {to} -j RETURN"
                )?;
            }
        }
    }
    node.iptables(&format!(
        "*filter
        -A cali-forward-check -m conntrack --ctstate RELATED,ESTABLISHED -j RETURN
        -A cali-forward-check -p tcp --dport 30000:32767 -g cali-set-endpoint-mark
        -A cali-forward-check -p udp --dport 30000:32767 -g cali-set-endpoint-mark
        {this_host}
        -A cali-forward-check -j cali-set-endpoint-mark
        COMMIT"
    ))
}
