//! Slices as the real kube-controller-manager makes them from Pods.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(a_named_target_port_may_differ_between_pods).with_controller_manager(),
        scenario(unready_pods_serve_when_the_service_publishes_them).with_controller_manager(),
        scenario(traffic_distribution_keeps_connections_close).with_controller_manager(),
    ]
}

fn a_named_target_port_may_differ_between_pods(t: &Case) -> Result<()> {
    let (client, old, new) = (
        t.pod(A)?,
        t.backend(A, "old")?,
        t.pod(B)?.serve("new", 9090)?,
    );
    let web = selecting(t).apply()?;
    let old_pod = run_pod(t, &old, true)?;
    run_pod(t, &new, true)?;
    client.reaches(&web.cluster_ip(80), &[&old, &new])?;
    t.api.delete(&old_pod)?;
    client.reaches(&web.cluster_ip(80), &[&new])?;
    Ok(())
}

fn unready_pods_serve_when_the_service_publishes_them(t: &Case) -> Result<()> {
    let (client, ready, unready) = (t.pod(A)?, t.backend(A, "ready")?, t.backend(B, "unready")?);
    run_pod(t, &ready, true)?;
    run_pod(t, &unready, false)?;
    let web = selecting(t).apply()?;
    client.reaches(&web.cluster_ip(80), &[&ready])?;
    web.edit().set("publishNotReadyAddresses", true).apply()?;
    client.reaches(&web.cluster_ip(80), &[&ready, &unready])?;
    Ok(())
}

fn traffic_distribution_keeps_connections_close(t: &Case) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    run_pod(t, &a, true)?;
    run_pod(t, &b, true)?;
    for preference in ["PreferClose", "PreferSameZone", "PreferSameNode"] {
        let web = selecting(t).apply()?;
        t.node(A).reaches(&web.cluster_ip(80), &[&a, &b])?;
        web.edit().set("trafficDistribution", preference).apply()?;
        t.node(A).reaches(&web.cluster_ip(80), &[&a])?;
        t.node(B).reaches(&web.cluster_ip(80), &[&b])?;
    }
    Ok(())
}

fn selecting<'a>(t: &'a Case) -> ServiceSpec<'a> {
    let ports = json!([{ "name": "http", "port": 80, "targetPort": "app" }]);
    t.service("web")
        .set("selector", json!({ "app": "web" }))
        .set("ports", ports)
}

fn run_pod(t: &Case, backend: &Backend, ready: bool) -> Result<Value> {
    t.run_pod(backend, json!({ "app": "web" }), "app", ready)
}
