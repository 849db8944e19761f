//! NodePorts, and the addresses they open on.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(every_node_serves_every_kind_of_client).covers(Mechanism::NodePorts),
        scenario(localhost_is_refused_at_once).covers(Mechanism::NodePorts),
        scenario(a_node_port_is_not_open_on_a_cluster_ip),
        scenario(the_number_can_change),
        scenario(primary_means_the_node_objects_addresses).own_world(),
        scenario(cidrs_choose_the_addresses_of_their_own_family).own_world(),
        scenario(addresses_may_come_and_go).own_world(),
    ]
}

fn every_node_serves_every_kind_of_client(t: &Case) -> Result<()> {
    let b = t.backend(B, "b")?;
    let web = t.service("web").port(80).node_port().backed_by(&[&b])?;
    for client in [&t.outside()?, &t.pod(A)?, t.node(A)] {
        client.reaches(&web.node_port(A, 80).and(&web.node_port(B, 80)), &[&b])?;
    }
    Ok(())
}

fn localhost_is_refused_at_once(t: &Case) -> Result<()> {
    let b = t.backend(B, "b")?;
    let web = t.service("web").port(80).node_port().backed_by(&[&b])?;
    t.node(A).reaches(&web.node_port(A, 80), &[&b])?;
    t.node(A).is_refused(&web.node_port_at(Pair::LOOPBACK, 80))
}

fn a_node_port_is_not_open_on_a_cluster_ip(t: &Case) -> Result<()> {
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web").port(80).node_port().backed_by(&[&b])?;
    client.reaches(&web.node_port(A, 80), &[&b])?;
    client.is_refused(&Frontend::new(
        web.cluster_ips(),
        web.node_port(A, 80).targets()?[0].address.port(),
    ))
}

fn the_number_can_change(t: &Case) -> Result<()> {
    let (client, b) = (t.outside()?, t.backend(B, "b")?);
    // The API server allocates from the bottom of the range last.
    let ports = |number| json!([{ "name": "http", "port": 80, "nodePort": number }]);
    let before = t
        .service("web")
        .node_port()
        .set("ports", ports(30_001))
        .backed_by(&[&b])?;
    client.reaches(&before.node_port(A, 80), &[&b])?;
    let after = before.edit().set("ports", ports(30_002)).apply()?;
    client.reaches(&after.node_port(A, 80), &[&b])?;
    client.is_refused(&before.node_port(A, 80))
}

fn primary_means_the_node_objects_addresses(t: &Case) -> Result<()> {
    t.proxy(A)
        .flags(&["--nodeport-addresses=primary"])
        .start()?;
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web").port(80).node_port().backed_by(&[&b])?;
    client.reaches(&web.node_port(A, 80), &[&b])?;
    client.is_refused(&web.node_port_at(A.bridge_ips(), 80))
}

fn cidrs_choose_the_addresses_of_their_own_family(t: &Case) -> Result<()> {
    t.proxy(A)
        .flags(&[&format!("--nodeport-addresses={}", CLUSTER_CIDR.v4)])
        .start()?;
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web").port(80).node_port().backed_by(&[&b])?;
    client.reaches(
        &web.node_port_at(A.bridge_ips(), 80)
            .and(&web.node_port(A, 80).v6()),
        &[&b],
    )?;
    client.is_refused(&web.node_port(A, 80).v4())
}

fn addresses_may_come_and_go(t: &Case) -> Result<()> {
    // kube-proxy looks at addresses only when an object changes.
    let nudge = || {
        if t.kind.is_portway() {
            Ok(())
        } else {
            t.settle()
        }
    };
    t.proxy(A)
        .flags(&[&format!("--nodeport-addresses={LAN}")])
        .start()?;
    let (client, b, floating) = (t.pod(A)?, t.backend(B, "b")?, t.lan_ips());
    let web = t.service("web").port(80).node_port().backed_by(&[&b])?;
    client.reaches(&web.node_port(A, 80), &[&b])?;
    t.node(A)
        .add_addresses("eth0", floating, floating.range())?;
    nudge()?;
    let frontend = web.node_port_at(floating, 80);
    client.reaches(&frontend, &[&b])?;

    // The address moves to a host that has its own use for the port.
    t.node(A).sh(&format!(
        "ip address del {} dev eth0; ip address del {} dev eth0",
        floating.range().v4,
        floating.range().v6
    ))?;
    nudge()?;
    let heir = t.outside()?;
    heir.add_addresses("eth0", floating, floating.range())?;
    t.route_to_pods(&heir)?;
    let server = heir.serve_on(
        "heir",
        floating,
        frontend.tcp().targets()?[0].address.port(),
    )?;
    client.reaches(&frontend.tcp(), &[&server])?;
    Ok(())
}
