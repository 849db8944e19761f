//! Small sets of rules on the node: the real portmap plugin's, and models of the kubelet's and of
//! Istio's in ambient mode.

use super::trial::{Trial, in_any_mode};
use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        in_any_mode(portmap_shares_a_port_with_a_service),
        in_any_mode(an_older_kubelets_firewall_drops_no_service_traffic),
        in_any_mode(istio_takes_only_probes_for_the_kubelets),
    ]
}

/// It translates a hostPort on every local destination, which a Service's address can be.
fn portmap_shares_a_port_with_a_service(t: &Trial) -> Result<()> {
    let (node, ingress, b) = (t.node(A), t.backend(A, "ingress")?, t.backend(B, "b")?);
    let web = t.web("web", &b)?;
    t.start()?;
    let ips = ingress.host.ips;
    let addresses = [format!("{}/20", ips.v4), format!("{}/64", ips.v6)];
    let request = json!({
        "cniVersion": "1.0.0", "name": "pods", "type": "portmap",
        "runtimeConfig": {
            "portMappings": [{ "hostPort": 80, "containerPort": 8080, "protocol": "tcp" }],
        },
        "prevResult": {
            "cniVersion": "1.0.0",
            "interfaces": [{ "name": "eth0", "sandbox": "pod" }],
            "ips": addresses.map(|address| json!({ "address": address, "interface": 0 })),
        },
    });
    // It wants a namespace other than its own, and never enters it.
    node.sh(&format!(
        "CNI_COMMAND=ADD CNI_CONTAINERID=ingress CNI_NETNS=/proc/{}/ns/net CNI_IFNAME=eth0 CNI_PATH=/ \
         portmap <{}",
        std::process::id(),
        t.write("portmap.json", request.to_string())?
    ))?;

    for client in [&t.outside()?, &ingress.host, node] {
        client.reaches(&A.ips().port(80).tcp(), &[&ingress])?;
        client.reaches(&web.everywhere(), &[&b])?;
    }
    Ok(())
}

/// The mark that it drops is the one that steers packets to IPVS.
fn an_older_kubelets_firewall_drops_no_service_traffic(t: &Trial) -> Result<()> {
    let (node, b) = (t.node(A), t.backend(B, "b")?);
    let daemon = node.serve("daemon", 8080)?;
    let (remote, own) = (t.web("remote", &b)?, t.web("own", &daemon)?);
    node.iptables(
        "*filter
        :KUBE-FIREWALL -
        -I INPUT -j KUBE-FIREWALL
        -I OUTPUT -j KUBE-FIREWALL
        -A KUBE-FIREWALL -m mark --mark 0x8000/0x8000 -j DROP
        -4 -A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
        COMMIT",
    )?;
    t.start()?;
    for client in [&t.outside()?, node] {
        client.reaches(&remote.external(), &[&b])?;
        client.reaches(&own.external(), &[&daemon])?;
    }
    node.sh("iptables -C INPUT -j KUBE-FIREWALL
        ip6tables -C KUBE-FIREWALL -m mark --mark 0x8000/0x8000 -j DROP")
        .map(drop)
}

/// A meshed pod lets the probes' address past its policies, so no other client may arrive with it.
fn istio_takes_only_probes_for_the_kubelets(t: &Trial) -> Result<()> {
    let (node, client, meshed) = (t.node(A), t.pod(A)?, t.backend(A, "meshed")?);
    let web = t.web("web", &meshed)?;
    let probes = Pair {
        v4: "169.254.7.127".parse()?,
        v6: "fd16:9254:7127:1337:ffff:ffff:ffff:ffff".parse()?,
    };
    t.start()?;
    node.iptables(&format!(
        "*nat
        :ISTIO_POSTRT -
        -A POSTROUTING -j ISTIO_POSTRT
        -A ISTIO_POSTRT -d {} -p tcp -m owner --socket-exists -j SNAT --to-source {probes}
        COMMIT",
        meshed.host.ips
    ))?;

    node.reaches(&meshed.direct().tcp(), &[&meshed])?
        .sources_among(&[probes])?;
    client
        .reaches(&web.internal(), &[&meshed])?
        .seen_from(&client)?;
    t.outside()?
        .reaches(&web.external(), &[&meshed])?
        .masqueraded_by(A)?;
    node.reaches(&web.internal(), &[&meshed]).map(drop)
}
