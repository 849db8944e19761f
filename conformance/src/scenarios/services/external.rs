//! externalIPs and load balancer IPs: addresses that belong to someone else.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(every_kind_of_client_reaches_them).covers(Mechanism::FwmarkRouting),
        scenario(every_kind_of_client_reaches_them)
            .on_nftables()
            .covers(Mechanism::Sctp),
        scenario(no_backends_means_refusal_on_every_frontend).covers(Mechanism::Refusal),
        scenario(other_ports_still_reach_the_addresses_owner).covers(Mechanism::FwmarkRouting),
        scenario(ip_mode_proxy_and_host_names_are_not_captured),
        scenario(the_owner_gets_new_connections_while_ours_drain).portway_only(),
        scenario(the_frontend_follows_the_status),
        scenario(a_nodes_address_is_captured_on_the_declared_port_only).own_world(),
        scenario(a_backend_may_listen_on_its_own_frontend).own_world(),
        scenario(the_api_servers_address_is_captured_on_the_declared_port_only).own_world(),
        scenario(no_service_can_capture_the_path_to_the_api_server)
            .own_world()
            .portway_only(),
        scenario(a_node_routes_by_fwmark_only_while_it_has_such_an_address)
            .covers(Mechanism::FwmarkRouting)
            .own_world()
            .portway_only()
            .ipvs_only(),
        scenario(of_two_services_on_one_frontend_the_older_wins).portway_only(),
    ]
}

/// A routed address that no interface holds.
fn every_kind_of_client_reaches_them(t: &Case) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .set("allocateLoadBalancerNodePorts", false)
        .backed_by(&[&a, &b])?;
    for client in [&t.outside()?, &t.pod(B)?, t.node(B)] {
        client.reaches(
            &web.external_ip(80).and(&web.load_balancer_ip(80)),
            &[&a, &b],
        )?;
    }
    Ok(())
}

fn no_backends_means_refusal_on_every_frontend(t: &Case) -> Result<()> {
    let web = t.service("web").port(80).exposed().apply()?;
    for client in [&t.outside()?, &t.pod(A)?, t.node(A)] {
        client.is_refused(&web.external_frontends(80))?;
    }
    Ok(())
}

/// A routing rule slows every route look-up on the node.
fn a_node_routes_by_fwmark_only_while_it_has_such_an_address(t: &Case) -> Result<()> {
    let routes_by_fwmark = |expected: bool| {
        let found = t.node(A).sh("ip rule; nft list table inet portway")?;
        let parts =
            ["lookup 201", "meta mark set meta mark | 0x00008000"].map(|part| found.contains(part));
        ensure!(parts == [expected; 2], "{found}");
        Ok(())
    };
    let proxy = t.proxy(A).start()?;
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let plain = t.service("plain").port(80).node_port().backed_by(&[&b])?;
    let frontends = plain.cluster_ip(80).and(&plain.node_port(A, 80));
    let flows = client.open(&frontends)?;
    proxy.is_ready()?;
    routes_by_fwmark(false)?;

    let load = client.load(&frontends)?;
    let web = t.service("web").port(80).exposed().backed_by(&[&b])?;
    client.reaches(&web.external_ip(80), &[&b])?;
    routes_by_fwmark(true)?;
    web.delete()?;
    eventually(|| routes_by_fwmark(false))?;
    load.lost_nothing()?;
    flows.still_reach(&b)
}

fn other_ports_still_reach_the_addresses_owner(t: &Case) -> Result<()> {
    let (pod, owner, b) = (t.pod(A)?, t.outside()?, t.backend(B, "b")?);
    t.route_to_pods(&owner)?;
    let (_shadowed, other) = (owner.serve("shadowed", 80)?, owner.serve("other", 22)?);
    let web = t
        .service("web")
        .port(80)
        .load_balancer(owner.ips)
        .backed_by(&[&b])?;
    for client in [&pod, t.node(A)] {
        client.reaches(&web.load_balancer_ip(80), &[&b])?;
        client.still_reaches(&other.direct(), &[&other])?;
    }
    // A balancer probes the node from that same address.
    owner.reaches(&web.node_port(A, 80), &[&b])?;
    Ok(())
}

fn ip_mode_proxy_and_host_names_are_not_captured(t: &Case) -> Result<()> {
    let (client, balancer, b) = (
        t.pod(A)?,
        t.outside()?.serve("balancer", 80)?,
        t.backend(B, "b")?,
    );
    t.route_to_pods(&balancer.host)?;
    let [v4, v6] = balancer
        .host
        .ips
        .both()
        .map(|ip| json!({ "ip": ip, "ipMode": "Proxy" }));
    let web = t
        .service("web")
        .port(80)
        .ingress(json!([v4, v6, { "hostname": "balancer.example" }]))
        .backed_by(&[&b])?;
    client.reaches(&web.node_port(A, 80), &[&b])?;
    t.settle()?;
    let frontend = web.load_balancer_ip(80);
    client.still_reaches(&frontend, &[&balancer])?;

    // What was captured under the other mode is let go.
    web.edit().load_balancer(balancer.host.ips).apply()?;
    client.reaches(&frontend, &[&b])?;
    web.edit().apply()?;
    client.reaches(&frontend, &[&balancer]).map(drop)
}

/// The backend's own address is given up too, as a node's is under an ingress on the host network.
fn the_owner_gets_new_connections_while_ours_drain(t: &Case) -> Result<()> {
    let (owner, b) = (
        t.outside()?.serve("owner", 80)?,
        t.outside()?.serve("b", 80)?,
    );
    for server in [&owner, &b] {
        t.route_to_pods(&server.host)?;
    }
    let addresses = [owner.host.ips.both(), b.host.ips.both()].concat();
    let web = t
        .service("web")
        .port(80)
        .set("externalIPs", json!(addresses));
    let web = web.apply()?;
    web.endpoints(&[&b])?;
    let (frontend, pod) = (owner.direct(), t.pod(A)?);
    let streams = in_parallel([&pod, t.node(A)], |client| {
        client.reaches(&frontend, &[&b])?;
        client.open(
            &frontend
                .and(&b.direct())
                .filter(|target| target.protocol != Udp),
        )
    })?;
    web.delete()?;
    pod.reaches(&frontend, &[&owner])?;
    streams.iter().try_for_each(|flows| flows.still_reach(&b))?;
    // IPVS takes the node's own packets for as long as it has the virtual server.
    drop(streams);
    t.node(A).reaches(&frontend, &[&owner]).map(drop)
}

fn the_frontend_follows_the_status(t: &Case) -> Result<()> {
    let (client, b) = (t.outside()?, t.backend(B, "b")?);
    let before = t
        .service("web")
        .port(80)
        .load_balancer(t.routed_ips(A))
        .backed_by(&[&b])?;
    client.reaches(&before.load_balancer_ip(80), &[&b])?;
    let after = before.edit().load_balancer(t.routed_ips(B)).apply()?;
    client.reaches(&after.load_balancer_ip(80), &[&b])?;
    client.is_not_served(&before.load_balancer_ip(80))
}

/// A cloud that translates a floating IP to one node's address, and reports both.
fn a_nodes_address_is_captured_on_the_declared_port_only(t: &Case) -> Result<()> {
    t.start_proxies(&[])?;
    let (b, kubelet) = (t.backend(B, "b")?, t.node(A).serve("kubelet", 10_250)?);
    let [v4, v6] = A.ips().both().map(|ip| json!({ "ip": ip }));
    let floating = json!({ "ip": t.routed_ips(A).v4, "ipMode": "Proxy" });
    let web = t
        .service("web")
        .port(80)
        .ingress(json!([floating, v4, v6]))
        .backed_by(&[&b])?;
    // To node B and its pods, the address is a peer's.
    for client in [&t.outside()?, &t.pod(A)?, t.node(A), &t.pod(B)?, t.node(B)] {
        client.reaches(&web.at(A.ips(), 80).and(&web.node_port(A, 80)), &[&b])?;
        client.still_reaches(&kubelet.direct(), &[&kubelet])?;
    }

    web.delete()?;
    t.node(B).is_refused(&web.at(A.ips(), 80))?;
    t.node(B).still_reaches(&kubelet.direct(), &[&kubelet])?;
    Ok(())
}

/// An ingress on the host network, behind the nodes' own addresses.
fn a_backend_may_listen_on_its_own_frontend(t: &Case) -> Result<()> {
    t.start_proxies(&[])?;
    let ingress = t.node(B).serve("ingress", 80)?;
    let addresses = [A.ips().both(), B.ips().both()].concat();
    let web = t
        .service("web")
        .port(80)
        .set("externalIPs", json!(addresses));
    let web = web.backed_by(&[&ingress])?;
    let frontends = (web.cluster_ip(80).and(&A.ips().port(80))).and(&B.ips().port(80));
    for client in [&t.pod(A)?, t.node(A), &t.pod(B)?, t.node(B), &t.outside()?] {
        client.reaches(&frontends, &[&ingress])?;
    }
    Ok(())
}

fn the_api_servers_address_is_captured_on_the_declared_port_only(t: &Case) -> Result<()> {
    t.proxy(A).start()?;
    let b = t.backend(B, "b")?;
    let web = t
        .service("web")
        .port(80)
        .external_ips(World::api_ips())
        .backed_by(&[&b])?;
    t.pod(A)?.reaches(&web.external_ip(80), &[&b])?;
    reconnects(t)
}

fn no_service_can_capture_the_path_to_the_api_server(t: &Case) -> Result<()> {
    let proxy = t.proxy(A).start()?;
    let (b, port) = (t.backend(B, "b")?, World::api_address().port());
    t.service("external")
        .port(port)
        .external_ips(World::api_ips())
        .backed_by(&[&b])?;
    t.service("balanced")
        .port(port)
        .load_balancer(World::api_ips())
        .backed_by(&[&b])?;
    t.settle()?;
    reconnects(t)?;
    proxy.stop()?;
    t.proxy(A).start()?;
    t.settle()
}

/// Shows that the proxies can still open a new connection to the API server.
fn reconnects(t: &Case) -> Result<()> {
    t.cut_api();
    t.restore_api()?;
    t.settle()
}

fn of_two_services_on_one_frontend_the_older_wins(t: &Case) -> Result<()> {
    let (client, a, b, ips) = (
        t.outside()?,
        t.backend(A, "a")?,
        t.backend(B, "b")?,
        t.routed_ips(A),
    );
    // Ages are in whole seconds; on a tie, the names give the same order.
    let older = t
        .service("first")
        .port(80)
        .external_ips(ips)
        .backed_by(&[&a])?;
    let newer = t
        .service("second")
        .port(80)
        .port(81)
        .load_balancer(ips)
        .backed_by(&[&b])?;
    newer.is_warned(&["first"])?;
    client.reaches(&ips.port(81), &[&b])?;
    client.reaches(&ips.port(80), &[&a])?;
    older.delete()?;
    client.reaches(&ips.port(80), &[&b])?;
    Ok(())
}
