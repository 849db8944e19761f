//! In mode `iptables`, portway keeps annotated Services off IPVS beside programs that it recognises.
//! Each neighbour's own scenario shows why; these show the other signs, and the move itself.

use super::trial::{Trial, in_mode_iptables};
use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        in_mode_iptables(a_late_neighbour_costs_no_connection).covers(Mechanism::Recognition),
        in_mode_iptables(every_variant_is_known_by_name),
        in_mode_iptables(calico_finds_its_link_before_any_service_needs_it),
    ];
    all.map(|scenario| scenario.portway_only().ipvs_only())
        .into()
}

fn a_late_neighbour_costs_no_connection(t: &Trial) -> Result<()> {
    let (clients, b) = ([t.pod(A)?, t.outside()?], t.backend(B, "b")?);
    let web = t.web("web", &b)?;
    t.start()?;
    t.is_on("nftables", &web.ordinary)?;
    t.is_on("ipvs", &web.annotated)?;
    let frontends = web.everywhere();
    let traffic = in_parallel(&clients, |client| {
        Ok((client.open(&frontends)?, client.load(&frontends)?))
    })?;

    t.node(A).add_idle_link("cilium_host")?;
    t.makes_way_for("Cilium", &web.annotated)?;
    for (client, (flows, load)) in clients.iter().zip(traffic) {
        client.still_reaches(&frontends, &[&b])?;
        flows.still_reach(&b)?;
        load.lost_nothing()?;
    }
    Ok(())
}

fn every_variant_is_known_by_name(t: &Trial) -> Result<()> {
    let (node, b) = (t.node(A), t.backend(B, "b")?);
    let web = t.twins("web", (Tcp, 80), &b, |spec| spec)?;
    let firewall = "nft 'table inet filter { chain input { \
        type filter hook input priority 0; policy drop; accept; }; }'";
    for (name, add, remove) in [
        (
            "kube-network-policies",
            "nft add table inet kindnet-network-policies",
            "nft delete table inet kindnet-network-policies",
        ),
        (
            "firewalld",
            "iptables -N INPUT_ZONES",
            "iptables -X INPUT_ZONES",
        ),
        (
            "Cilium",
            "iptables-legacy --wait -N CILIUM_OUTPUT",
            "iptables-legacy --wait -X CILIUM_OUTPUT",
        ),
        ("input", firewall, "nft delete table inet filter"),
    ] {
        let proxy = t.start()?;
        t.is_on("ipvs", &web.annotated)?;
        node.sh(add)?;
        t.makes_way_for(name, &web.annotated).context(add)?;
        proxy.stop()?;
        node.sh(remove)?;
    }
    Ok(())
}

/// Felix restarts when the link comes or goes, and until then applies no policy to IPVS traffic.
fn calico_finds_its_link_before_any_service_needs_it(t: &Trial) -> Result<()> {
    let node = t.node(A);
    let has_link = || anyhow::Ok(node.run(&["ip", "-brief", "link"])?.contains("kube-ipvs0"));
    t.start()?;
    ensure!(
        !has_link()?,
        "there is a link kube-ipvs0 that nothing needs"
    );
    node.sh("nft add table ip calico")?;
    eventually(|| {
        ensure!(has_link()?, "there is no link kube-ipvs0");
        Ok(())
    })
}
