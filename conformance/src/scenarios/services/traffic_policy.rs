//! Internal and external traffic policy.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(internal_local_uses_this_nodes_backends),
        scenario(internal_local_drops_with_no_local_backend).covers(Mechanism::LocalPolicy),
        scenario(external_local_gives_outside_clients_local_backends_and_keeps_their_address)
            .covers(Mechanism::LocalPolicy),
        scenario(external_local_drops_outside_clients_with_no_local_backend),
        scenario(external_local_gives_pods_and_the_node_every_backend).covers(Mechanism::Dnat),
        scenario(external_local_gives_pods_and_the_node_every_backend).on_nftables(),
        scenario(external_local_serves_pods_and_the_node_with_no_local_backend),
        scenario(with_both_policies_local_pods_get_every_backend_on_external_frontends)
            .covers(Mechanism::Dnat),
        scenario(local_terminating_endpoints_serve_though_remote_ones_are_ready),
        scenario(local_policies_refuse_when_no_node_has_a_backend),
        scenario(the_external_policy_can_be_switched),
    ]
}

fn internal_local_uses_this_nodes_backends(t: &Case) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .internal_local()
        .backed_by(&[&a, &b])?;
    for (node, local) in [(A, &a), (B, &b)] {
        t.pod(node)?.reaches(&web.cluster_ip(80), &[local])?;
        t.node(node).reaches(&web.cluster_ip(80), &[local])?;
    }
    Ok(())
}

fn internal_local_drops_with_no_local_backend(t: &Case) -> Result<()> {
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .internal_local()
        .backed_by(&[&b])?;
    // The policy is the ClusterIP's alone.
    client.reaches(&web.external_frontends(80), &[&b])?;
    client.is_dropped(&web.cluster_ip(80))?;
    t.node(A).is_dropped(&web.cluster_ip(80))
}

fn external_local_gives_outside_clients_local_backends_and_keeps_their_address(
    t: &Case,
) -> Result<()> {
    let (client, a, b) = (t.outside()?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .backed_by(&[&a, &b])?;
    client
        .reaches(&web.external_frontends(80), &[&a])?
        .seen_from(&client)?;
    client
        .reaches(&web.node_port(B, 80), &[&b])?
        .seen_from(&client)?;
    client.reaches(&web.cluster_ip(80), &[&a, &b])?;
    Ok(())
}

fn external_local_drops_outside_clients_with_no_local_backend(t: &Case) -> Result<()> {
    let (client, b) = (t.outside()?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .backed_by(&[&b])?;
    client.reaches(&web.node_port(B, 80).and(&web.cluster_ip(80)), &[&b])?;
    // Were its packets sent on to the other node, they would be answered directly.
    client.is_dropped(&web.external_frontends(80))
}

fn external_local_gives_pods_and_the_node_every_backend(t: &Case) -> Result<()> {
    let (pod, a, b) = (t.pod(A)?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .backed_by(&[&a, &b])?;
    pod.reaches(&web.external_frontends(80), &[&a, &b])?
        .seen_from(&pod)?;
    t.node(A).reaches(&web.external_frontends(80), &[&a, &b])?;
    Ok(())
}

fn external_local_serves_pods_and_the_node_with_no_local_backend(t: &Case) -> Result<()> {
    let (pod, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .backed_by(&[&b])?;
    pod.reaches(&web.external_frontends(80), &[&b])?;
    t.node(A).reaches(&web.external_frontends(80), &[&b])?;
    Ok(())
}

fn with_both_policies_local_pods_get_every_backend_on_external_frontends(t: &Case) -> Result<()> {
    let (pod, a, b) = (t.pod(A)?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .internal_local()
        .backed_by(&[&a, &b])?;
    for client in [&pod, t.node(A)] {
        client.reaches(&web.external_frontends(80), &[&a, &b])?;
        client.reaches(&web.cluster_ip(80), &[&a])?;
    }
    t.outside()?.reaches(&web.external_frontends(80), &[&a])?;
    Ok(())
}

fn local_terminating_endpoints_serve_though_remote_ones_are_ready(t: &Case) -> Result<()> {
    let (outside, pod, a, b) = (
        t.outside()?,
        t.pod(A)?,
        t.backend(A, "a")?,
        t.backend(B, "b")?,
    );
    let external = t
        .service("external")
        .port(80)
        .node_port()
        .external_local()
        .backed_by(&[&a.terminating(), &b])?;
    let internal = t
        .service("internal")
        .port(80)
        .internal_local()
        .backed_by(&[&a.terminating(), &b])?;
    outside.reaches(&external.node_port(A, 80), &[&a])?;
    pod.reaches(&external.every_frontend(80), &[&b])?;
    pod.reaches(&internal.cluster_ip(80), &[&a])?;
    Ok(())
}

fn local_policies_refuse_when_no_node_has_a_backend(t: &Case) -> Result<()> {
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .internal_local()
        .apply()?;
    for client in [&t.outside()?, &t.pod(A)?, t.node(A)] {
        client.is_refused(&web.every_frontend(80))?;
    }
    Ok(())
}

fn the_external_policy_can_be_switched(t: &Case) -> Result<()> {
    let (client, a, b) = (t.outside()?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t.service("web").port(80).exposed().backed_by(&[&a, &b])?;
    client.reaches(&web.external_frontends(80), &[&a, &b])?;
    web.edit().external_local().apply()?;
    eventually(|| {
        client
            .reaches(&web.external_frontends(80), &[&a])?
            .seen_from(&client)
    })?;
    web.edit().set("externalTrafficPolicy", "Cluster").apply()?;
    eventually(|| {
        client
            .reaches(&web.external_frontends(80), &[&a, &b])?
            .masqueraded_by(A)
    })
}
