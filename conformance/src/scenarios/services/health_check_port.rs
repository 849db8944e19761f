//! `healthCheckNodePort`, by which a load balancer finds the nodes that have backends.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(it_counts_distinct_local_ready_backends),
        scenario(it_fails_while_terminating_backends_still_serve),
        scenario(it_closes_with_the_policy),
        scenario(it_ignores_the_autoscalers_taint).own_world(),
    ]
}

fn it_counts_distinct_local_ready_backends(t: &Case) -> Result<()> {
    let (balancer, a, twin) = (t.outside()?, t.backend(A, "a")?, t.backend(A, "twin")?);
    let web = t
        .service("web")
        .port(80)
        .port(81)
        .exposed()
        .external_local()
        .backed_by(&[&a, &twin])?;
    reports(&balancer, &web, A, 2)?;
    reports(&balancer, &web, B, 0)?;
    web.endpoints(&[&a, &twin.not_ready()])?;
    reports(&balancer, &web, A, 1)
}

fn it_fails_while_terminating_backends_still_serve(t: &Case) -> Result<()> {
    let (balancer, a) = (t.outside()?, t.backend(A, "a")?);
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .backed_by(&[&a])?;
    reports(&balancer, &web, A, 1)?;
    web.endpoints(&[&a.terminating()])?;
    reports(&balancer, &web, A, 0)?;
    balancer.still_reaches(&web.load_balancer_ip(80), &[&a])?;
    Ok(())
}

fn it_closes_with_the_policy(t: &Case) -> Result<()> {
    let balancer = t.outside()?;
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .apply()?;
    reports(&balancer, &web, A, 0)?;
    web.edit().set("externalTrafficPolicy", "Cluster").apply()?;
    balancer.is_refused(&A.ips().port(port(&web)?).tcp())
}

fn it_ignores_the_autoscalers_taint(t: &Case) -> Result<()> {
    let taint = json!({ "key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule" });
    t.api
        .patch(&A.object(), json!({ "spec": { "taints": [taint] } }))?;
    t.proxy(A).start()?;
    let a = t.backend(A, "a")?;
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .backed_by(&[&a])?;
    reports(&t.outside()?, &web, A, 1)
}

fn port(service: &Service) -> Result<u16> {
    Ok(serde_json::from_value(
        service.object["spec"]["healthCheckNodePort"].clone(),
    )?)
}

/// Waits for the whole answer that goes with this count, in both families.
fn reports(client: &Host, service: &Service, node: Node, count: u32) -> Result<()> {
    let metadata = &service.object["metadata"];
    let body = json!({
        "service": { "namespace": metadata["namespace"], "name": metadata["name"] },
        "localEndpoints": count, "serviceProxyHealthy": true,
    });
    let weight = count.to_string();
    let headers = [
        ("Content-Type", "application/json"),
        ("X-Content-Type-Options", "nosniff"),
        ("X-Load-Balancing-Endpoint-Weight", &weight),
    ];
    node.ips().both().into_iter().try_for_each(|ip| {
        eventually(|| {
            let response = client.http_get((ip, port(service)?), "/any/path")?;
            let right = response.status == if count > 0 { 200 } else { 503 }
                && response.json()? == body
                && headers
                    .iter()
                    .all(|(name, value)| response.header(name) == Some(value));
            ensure!(right, "{ip} should report {count} backends: {response:?}");
            Ok(())
        })
    })
}
