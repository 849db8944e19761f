//! The clients that session affinity remembers on the nftables path, when their backend goes.

use std::fmt::Write;
use std::net::Ipv4Addr;

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    let own = |scenario: Scenario| Scenario {
        kind: Some(Kind::PortwayNftables),
        ..scenario.own_world().portway_only()
    };
    vec![
        own(scenario(a_backend_that_is_no_member_is_never_used)),
        own(scenario(clients_that_expire_meanwhile_hold_up_nothing).whatever_the_path()),
    ]
}

/// As a kill just after the backend's removal would leave the node.
fn a_backend_that_is_no_member_is_never_used(t: &Case) -> Result<()> {
    let (node, client) = (t.node(A), t.pod(A)?);
    let (gone, member) = (t.backend(B, "gone")?, t.backend(B, "member")?);
    let on_node = node.serve("on-node", 8080)?;
    let spec = t.service("web").named_port("", Tcp, 80).affinity(600);
    let web = spec.backed_by(&[&member])?;
    let proxy = t.proxy(A).start()?;
    client.reaches(&web.cluster_ip(80), &[&member])?;
    proxy.kill();

    for removed in [&gone, &on_node] {
        for target in web.cluster_ip(80).targets()? {
            let ip = target.address.ip();
            let map = format!("inet portway affinity{}", if ip.is_ipv4() { 4 } else { 6 });
            let (from, to) = (client.ips.like(ip), removed.host.ips.like(ip));
            let element = format!("{ip} . tcp . 80 . {from} : {to} . {}", removed.port);
            node.run(&[
                "nft",
                &format!("flush map {map}; add element {map} {{ {element} }}"),
            ])?;
        }
        client.still_reaches(&web.cluster_ip(80), &[&member])?;
    }
    Ok(())
}

fn clients_that_expire_meanwhile_hold_up_nothing(t: &Case) -> Result<()> {
    let (node, client) = (t.node(A), t.pod(A)?);
    let (old, new) = (t.backend(B, "old")?, t.backend(B, "new")?);
    let spec = t
        .service("web")
        .single_stack("IPv4")
        .named_port("", Tcp, 80);
    let web = spec.affinity(600).backed_by(&[&old])?;
    let proxy = t.proxy(A).start()?;
    client.reaches(&web.cluster_ip(80), &[&old])?;

    // Several hundred expire in each second, for longer than this waits.
    let (ip, backend) = (web.cluster_ips()[0], old.host.ips.v4);
    let mut script = String::from("add element inet portway affinity4 {\n");
    for number in 0..50_000 {
        let (from, lifetime) = (Ipv4Addr::from(0x6440_0000 + number), 500 + 4 * number);
        writeln!(
            script,
            "{ip} . tcp . 80 . {from} timeout {lifetime}ms : {backend} . {},",
            old.port
        )?;
    }
    node.run(&["nft", "-f", &t.write("clients.nft", script + "}\n")?])?;
    web.endpoints(&[&new])?;
    client.reaches(&web.cluster_ip(80), &[&new])?;
    eventually(|| {
        let map = node.run(&["nft", "list map inet portway affinity4"])?;
        let left = map.matches(&format!(": {backend} ")).count();
        ensure!(left == 0, "{left} clients are still remembered");
        Ok(())
    })?;
    ensure!(node.metric("portway_kernel_failures_total")? == 0.0);
    ensure!(
        !proxy.log().contains("repairing"),
        "it took its own work for damage"
    );
    Ok(())
}
