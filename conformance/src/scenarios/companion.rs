//! `--companion`, beside the real kube-proxy in nftables mode.

use super::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(it_serves_what_is_annotated_and_leaves_the_rest)
            .own_world()
            .portway_only(),
        scenario(it_serves_services_that_kube_proxy_would_turn_away)
            .own_world()
            .portway_only(),
    ]
}

fn it_serves_what_is_annotated_and_leaves_the_rest(t: &Case) -> Result<()> {
    let (client, pod) = (t.pod(A)?, t.pod(B)?);
    let (listed, moved) = (pod.serve("listed", 8080)?, pod.serve("moved", 9090)?);
    let plain = t
        .service("plain")
        .port(80)
        .exposed()
        .backed_by(&[&listed])?;
    beside_kube_proxy(t, &plain, &listed)?;
    let streams = client.open(&plain.every_front(80))?;

    // Only portway would go to the other port.
    let vips = t.vips();
    let claimed = t
        .service("claimed")
        .port(80)
        .exposed()
        .annotate("target-port", 9090)
        .annotate("vip", vips)
        .backed_by(&[&listed])?;
    for client in [&client, t.node(A), &t.outside()?] {
        client.reaches(&claimed.every_front(80).and(&vips.port(80)), &[&moved])?;
    }
    let declined = t
        .service("declined")
        .port(80)
        .annotate("enabled", false)
        .annotate("target-port", 9090)
        .backed_by(&[&listed])?;
    client.reaches(&declined.cluster_ip(80), &[&listed])?;

    client
        .still_reaches(&plain.cluster_ip(80), &[&listed])?
        .seen_from(&client)?;
    streams.still_reach(&listed)?;
    for target in plain
        .every_front(80)
        .and(&declined.cluster_ip(80))
        .targets()?
    {
        ensure!(
            t.node(A).virtual_server(target).is_err(),
            "portway took {target}"
        );
    }
    Ok(())
}

/// kube-proxy rejects a Service that it believes empty, and drops what goes to a labelled one.
fn it_serves_services_that_kube_proxy_would_turn_away(t: &Case) -> Result<()> {
    let (b, outside) = (t.backend(B, "b")?, t.outside()?.serve("outside", 30_362)?);
    let selectorless = t
        .service("selectorless")
        .port(80)
        .exposed()
        .annotate("backends", outside.addresses())
        .apply()?;
    let labelled = t
        .service("labelled")
        .port(80)
        .label("service.kubernetes.io/service-proxy-name", "portway")
        .backed_by(&[&b])?;
    beside_kube_proxy(t, &t.service("plain").port(80).backed_by(&[&b])?, &b)?;
    for client in [&t.pod(A)?, t.node(A), &t.outside()?] {
        client.reaches(&selectorless.every_front(80), &[&outside])?;
        client.reaches(&labelled.cluster_ip(80), &[&b])?;
    }
    Ok(())
}

/// Starts kube-proxy on node A, and the companion once `plain` shows that kube-proxy has synced.
fn beside_kube_proxy(t: &Case, plain: &Service, backend: &Backend) -> Result<()> {
    t.proxy(A).kind(Kind::KubeProxyNftables).start()?;
    t.node(A).reaches(&plain.cluster_ip(80).tcp(), &[backend])?;
    t.proxy(A).flags(&["--companion"]).start()?.is_ready()
}
