//! ClusterIPs and their ports.

use std::net::UdpSocket;

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(pods_and_nodes_reach_every_backend).covers(Mechanism::VirtualServers),
        scenario(no_backends_means_refusal).covers(Mechanism::Refusal),
        scenario(no_backends_means_refusal).on_nftables(),
        scenario(a_single_stack_service_serves_only_its_family).covers(Mechanism::VirtualServers),
        scenario(each_port_has_its_own_backends),
        scenario(ports_match_by_name_and_protocol).covers(Mechanism::Sctp),
        scenario(the_slice_gives_the_port_whatever_target_port_says),
        scenario(one_host_can_be_a_backend_twice_on_different_ports),
        scenario(backends_may_use_the_host_network),
        scenario(a_daemon_of_the_node_does_not_answer_on_a_cluster_ip)
            .covers(Mechanism::LocalRoutes),
        scenario(a_host_port_does_not_capture_a_cluster_ip)
            .own_world()
            .portway_only(),
        scenario(no_frontend_becomes_an_interface_address).covers(Mechanism::LocalRoutes),
        scenario(traffic_to_an_unallocated_address_is_dropped).own_world(),
        scenario(leading_zeros_in_a_cluster_ip_are_decimal),
    ]
}

fn pods_and_nodes_reach_every_backend(t: &Case) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t.service("web").port(80).backed_by(&[&a, &b])?;
    for node in [A, B] {
        t.pod(node)?.reaches(&web.cluster_ip(80), &[&a, &b])?;
        t.node(node).reaches(&web.cluster_ip(80), &[&a, &b])?;
    }
    Ok(())
}

fn no_backends_means_refusal(t: &Case) -> Result<()> {
    let (client, a) = (t.pod(A)?, t.backend(A, "a")?);
    let web = t.service("web").port(80).apply()?;
    client.is_refused(&web.cluster_ip(80))?;
    t.node(A).is_refused(&web.cluster_ip(80))?;

    web.endpoints(&[&a])?;
    client.reaches(&web.cluster_ip(80), &[&a])?;
    web.endpoints(&[])?;
    client.is_refused(&web.cluster_ip(80))
}

fn a_single_stack_service_serves_only_its_family(t: &Case) -> Result<()> {
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let four = t
        .service("four")
        .port(80)
        .single_stack("IPv4")
        .exposed()
        .backed_by(&[&b])?;
    let six = t
        .service("six")
        .port(80)
        .single_stack("IPv6")
        .exposed()
        .backed_by(&[&b])?;
    client.reaches(
        &four
            .every_frontend(80)
            .v4()
            .and(&six.every_frontend(80).v6()),
        &[&b],
    )?;
    client.is_not_served(
        &four
            .external_frontends(80)
            .v6()
            .and(&six.external_frontends(80).v4()),
    )
}

fn each_port_has_its_own_backends(t: &Case) -> Result<()> {
    let (client, a, b) = (t.pod(A)?, t.backend(A, "a")?, t.pod(B)?.serve("b", 9090)?);
    let web = t.service("web").port(80).port(81).apply()?;
    web.endpoints_of(80, &[&a])?;
    web.endpoints_of(81, &[&b])?;
    client.reaches(&web.cluster_ip(80), &[&a])?;
    client.reaches(&web.cluster_ip(81), &[&b])?;
    Ok(())
}

fn ports_match_by_name_and_protocol(t: &Case) -> Result<()> {
    let (client, a, b) = (t.pod(A)?, t.backend(A, "a")?, t.backend(B, "b")?);
    let dns = t
        .service("dns")
        .named_port("stream", Tcp, 53)
        .named_port("datagram", Udp, 53)
        .apply()?;
    for (backend, name, protocol) in [
        (&a, "stream", "TCP"),
        (&b, "datagram", "UDP"),
        (&b, "other", "TCP"),
        (&a, "datagram", "TCP"),
    ] {
        for mut slice in dns.slices(&format!("{}-{name}", backend.name), None, &[backend]) {
            slice["ports"] = json!([{ "name": name, "protocol": protocol, "port": 8080 }]);
            t.apply(slice)?;
        }
    }
    t.settle()?;
    client.reaches(&dns.cluster_ip(53).tcp(), &[&a])?;
    client.reaches(&dns.cluster_ip(53).udp(), &[&b])?;
    Ok(())
}

fn the_slice_gives_the_port_whatever_target_port_says(t: &Case) -> Result<()> {
    let (client, pod) = (t.pod(A)?, t.pod(B)?);
    let (listed, _target) = (pod.serve("listed", 8080)?, pod.serve("target", 9090)?);
    let web = t
        .service("web")
        .set("ports", json!([{ "port": 80, "targetPort": 9090 }]))
        .backed_by(&[&listed])?;
    client.reaches(&web.cluster_ip(80), &[&listed])?;
    Ok(())
}

fn one_host_can_be_a_backend_twice_on_different_ports(t: &Case) -> Result<()> {
    let (client, pod) = (t.pod(A)?, t.pod(B)?);
    let (first, second) = (pod.serve("first", 8080)?, pod.serve("second", 9090)?);
    let web = t.service("web").port(80).backed_by(&[&first, &second])?;
    client.reaches(&web.cluster_ip(80), &[&first, &second])?;
    Ok(())
}

fn backends_may_use_the_host_network(t: &Case) -> Result<()> {
    let port = t.free_port();
    let (a, b) = (t.node(A).serve("a", port)?, t.node(B).serve("b", port)?);
    let web = t.service("web").port(80).exposed().backed_by(&[&a, &b])?;
    for client in [&t.pod(A)?, t.node(A), &t.outside()?] {
        client.reaches(&web.every_frontend(80), &[&a, &b])?;
    }
    Ok(())
}

fn a_daemon_of_the_node_does_not_answer_on_a_cluster_ip(t: &Case) -> Result<()> {
    let (client, b, port) = (t.pod(A)?, t.backend(B, "b")?, t.free_port());
    let daemon = t.node(A).serve_everywhere("daemon", port)?;
    let web = t.service("web").port(80).backed_by(&[&b])?;
    client.reaches(&web.cluster_ip(80), &[&b])?;
    client.reaches(&daemon.direct().tcp(), &[&daemon])?;

    let undeclared = Frontend::new(web.cluster_ips(), port);
    client.is_refused(&undeclared)?;
    t.node(A).is_refused(&undeclared)
}

fn a_host_port_does_not_capture_a_cluster_ip(t: &Case) -> Result<()> {
    let (client, ingress, b) = (t.pod(A)?, t.backend(A, "ingress")?, t.backend(B, "b")?);
    // What the portmap plugin writes: any local address, on these ports.
    let Pair { v4, v6 } = ingress.host.ips;
    let rules = format!(
        "fib daddr type local meta nfproto ipv4 tcp dport 80-81 dnat ip to {v4}:8080; \
         fib daddr type local meta nfproto ipv6 tcp dport 80-81 dnat ip6 to [{v6}]:8080;"
    );
    let chains = ["prerouting", "output"]
        .map(|hook| format!("chain {hook} {{ type nat hook {hook} priority -100; {rules} }};"));
    t.node(A).run(&[
        "nft",
        &format!("table inet hostports {{ {} }}", chains.join(" ")),
    ])?;
    t.proxy(A).start()?;

    let web = t.service("web").port(80).exposed().backed_by(&[&b])?;
    for client in [&client, t.node(A)] {
        client.reaches(&A.ips().port(81).tcp(), &[&ingress])?;
        client.reaches(&web.cluster_ip(80), &[&b])?;
        client.is_refused(&Frontend::new(web.cluster_ips(), 81))?;
        client.reaches(&web.load_balancer_ip(80), &[&b])?;
    }
    Ok(())
}

fn no_frontend_becomes_an_interface_address(t: &Case) -> Result<()> {
    let b = t.backend(B, "b")?;
    let web = t.service("web").port(80).exposed().backed_by(&[&b])?;
    let frontends = web
        .cluster_ip(80)
        .and(&web.external_ip(80))
        .and(&web.load_balancer_ip(80))
        .tcp();
    t.pod(A)?.reaches(&frontends, &[&b])?;
    let addresses = t.node(A).run(&["ip", "-brief", "address"])?;
    for target in frontends.targets()? {
        ensure!(
            !addresses.contains(&format!(" {}/", target.address.ip())),
            "a link holds {}",
            target.address.ip()
        );
    }
    Ok(())
}

fn traffic_to_an_unallocated_address_is_dropped(t: &Case) -> Result<()> {
    // A stranger stands where the packets would otherwise go.
    let (client, stranger, ips) = (t.pod(A)?, t.outside()?, t.cluster_ips());
    stranger.add_addresses("eth0", ips, ips.range())?;
    t.route_to_pods(&stranger)?;
    t.node(A).route(SERVICE_CIDR, stranger.ips)?;
    let server = stranger.serve_on("stranger", ips, 80)?;
    client.reaches(&ips.port(80), &[&server])?;
    // As on a real node, something else has turned on conntrack and NAT.
    let cni = "table ip cni { chain c { type nat hook postrouting priority 100; ip saddr 192.0.2.1 masquerade; }; }";
    t.node(A).run(&["nft", cni])?;
    let sink = stranger.enter(|| UdpSocket::bind((ips.v4, 514)))?;
    let sender = client.enter(|| UdpSocket::bind((client.ips.v4, 0)))?;
    let one_way = |timeout| {
        sink.set_read_timeout(Some(timeout))?;
        sender.send_to(b"?", (ips.v4, 514))?;
        anyhow::Ok(sink.recv(&mut [0]).is_ok())
    };
    ensure!(one_way(Dial::default().timeout)?, "no datagram arrives");

    t.proxy(A).start()?;
    client.is_dropped(&ips.port(80))?;
    t.node(A).is_dropped(&ips.port(80))?;
    eventually(|| {
        ensure!(
            !one_way(Duration::from_secs(1))?,
            "an older flow still leaks"
        );
        Ok(())
    })
}

fn leading_zeros_in_a_cluster_ip_are_decimal(t: &Case) -> Result<()> {
    let b = t.backend(B, "b")?;
    let web = t
        .service("web")
        .port(80)
        .single_stack("IPv4")
        .set("clusterIP", "10.96.000.077")
        .backed_by(&[&b])?;
    t.pod(A)?
        .reaches(&web.at(SERVICE_CIDR.nth(77), 80).v4(), &[&b])?;
    Ok(())
}
