//! Which source address a backend sees.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(pods_keep_their_address_on_a_cluster_ip).covers(Mechanism::Masquerade),
        scenario(other_clients_of_a_cluster_ip_are_masqueraded).covers(Mechanism::Masquerade),
        scenario(a_backend_reaches_itself_on_every_frontend).covers(Mechanism::Hairpin),
        scenario(a_backend_keeps_its_address_towards_its_peers),
        scenario(external_frontends_masquerade_every_client_under_policy_cluster)
            .covers(Mechanism::Masquerade),
        scenario(the_node_is_masqueraded_under_external_policy_local).own_world(),
        scenario(traffic_that_uses_no_service_is_untouched),
        scenario(masquerade_all_covers_pods).own_world(),
        scenario(source_ports_stay_out_of_the_node_port_range).portway_only(),
    ]
}

fn pods_keep_their_address_on_a_cluster_ip(t: &Case) -> Result<()> {
    let (client, a, b) = (t.pod(A)?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t.service("web").port(80).backed_by(&[&a, &b])?;
    client
        .reaches(&web.cluster_ip(80), &[&a, &b])?
        .seen_from(&client)
}

fn other_clients_of_a_cluster_ip_are_masqueraded(t: &Case) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t.service("web").port(80).backed_by(&[&a, &b])?;
    t.outside()?
        .reaches(&web.cluster_ip(80), &[&a, &b])?
        .masqueraded_by(A)?;
    t.node(A)
        .reaches(&web.cluster_ip(80), &[&a, &b])?
        .masqueraded_by(A)
}

fn a_backend_reaches_itself_on_every_frontend(t: &Case) -> Result<()> {
    let a = t.backend(A, "a")?;
    let cluster = t.service("cluster").port(80).exposed().backed_by(&[&a])?;
    let local = t
        .service("local")
        .port(80)
        .exposed()
        .external_local()
        .backed_by(&[&a])?;
    a.host
        .reaches(&cluster.every_frontend(80), &[&a])?
        .masqueraded_by(A)?;
    a.host
        .reaches(&local.every_frontend(80), &[&a])?
        .masqueraded_by(A)
}

fn a_backend_keeps_its_address_towards_its_peers(t: &Case) -> Result<()> {
    let (a, peer) = (t.backend(A, "a")?, t.backend(A, "peer")?);
    let web = t.service("web").port(80).backed_by(&[&a, &peer])?;
    a.host
        .reaches(&web.cluster_ip(80), &[&a, &peer])?
        .of(&peer)
        .seen_from(&a.host)
}

fn external_frontends_masquerade_every_client_under_policy_cluster(t: &Case) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t.service("web").port(80).exposed().backed_by(&[&a, &b])?;
    for client in [&t.outside()?, &t.pod(A)?, t.node(A)] {
        client
            .reaches(&web.external_frontends(80), &[&a, &b])?
            .masqueraded_by(A)?;
    }
    Ok(())
}

fn the_node_is_masqueraded_under_external_policy_local(t: &Case) -> Result<()> {
    let second = t.lan_ips();
    t.node(A).add_addresses("lo", second, second.range())?;
    t.proxy(A).start()?;
    let b = t.backend(B, "b")?;
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .backed_by(&[&b])?;
    t.node(A).reaches(&web.external_frontends(80), &[&b])?;
    for target in web.external_frontends(80).targets()? {
        // From an address other than the one that masquerading gives.
        let source_ip = Some(second.like(target.address.ip()));
        let source = t
            .node(A)
            .ask(
                target,
                Dial {
                    source_ip,
                    ..Dial::default()
                },
            )?
            .source;
        ensure!(
            A.ips().contains(source.ip()),
            "through {target} the backend saw {source}"
        );
    }
    Ok(())
}

fn traffic_that_uses_no_service_is_untouched(t: &Case) -> Result<()> {
    let (outside, pod, b) = (t.outside()?, t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web").port(8080).exposed().backed_by(&[&b])?;
    outside.reaches(&web.cluster_ip(8080), &[&b])?;
    t.route_to_pods(&outside)?;
    outside.reaches(&b.direct(), &[&b])?.seen_from(&outside)?;
    pod.reaches(&b.direct(), &[&b])?.seen_from(&pod)
}

fn masquerade_all_covers_pods(t: &Case) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .backed_by(&[&a, &b])?;
    let proxy = t.proxy(A).flags(&["--masquerade-all"]).start()?;
    // kube-proxy's IPVS mode balances before it masquerades.
    if !t.kind.is_portway() {
        proxy.has_synced()?;
    }
    t.pod(A)?
        .reaches(&web.cluster_ip(80), &[&a, &b])?
        .masqueraded_by(A)?;
    let outside = t.outside()?;
    outside
        .reaches(&web.external_frontends(80), &[&a])?
        .seen_from(&outside)
}

/// A reply to such a port would be taken for a new connection to a NodePort.
fn source_ports_stay_out_of_the_node_port_range(t: &Case) -> Result<()> {
    let (client, a, b) = (t.outside()?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t.service("web").port(80).node_port().backed_by(&[&a, &b])?;
    let frontend = web.every_frontend(80);
    client.reaches(&frontend, &[&a, &b])?;
    // Of ports picked freely, one in 23 would be in the range.
    let mut replies = client.tally(&frontend, 20)?.0;
    for (target, port) in frontend.targets()?.into_iter().zip(31_000..) {
        replies.push(a.host.ask(
            target,
            Dial {
                source_port: Some(port),
                ..Dial::default()
            },
        )?);
    }
    for reply in replies
        .iter()
        .filter(|reply| !a.host.ips.contains(reply.source.ip()))
    {
        ensure!(
            !(30_000..=32_767).contains(&reply.source.port()),
            "masqueraded to {}",
            reply.source
        );
    }
    Ok(())
}
