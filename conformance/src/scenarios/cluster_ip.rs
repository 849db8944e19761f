//! ClusterIPs and their ports.

use super::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(pods_and_nodes_reach_every_backend),
        scenario(no_backends_means_refusal),
        scenario(rules_outlive_the_proxy).own_world(),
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

fn rules_outlive_the_proxy(t: &Case) -> Result<()> {
    let proxy = t.proxy(A).start()?;
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web").port(80).backed_by(&[&b])?;
    client.reaches(&web.cluster_ip(80), &[&b])?;
    proxy.stop()?;
    client
        .still_reaches(&web.cluster_ip(80), &[&b])?
        .seen_from(&client)
}
