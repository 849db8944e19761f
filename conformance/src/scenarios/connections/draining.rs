//! What becomes of the connections to a backend that is taken out.

use crate::scenarios::prelude::*;
use crate::traffic::Outcome;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(streams_outlast_their_backends_removal).covers(Mechanism::Draining),
        scenario(streams_outlast_the_last_backend),
        scenario(local_streams_outlast_the_last_local_backend),
        scenario(a_draining_backend_has_weight_zero_and_can_return)
            .covers(Mechanism::Draining)
            .ipvs_only(),
        scenario(an_idle_backend_leaves_at_once)
            .covers(Mechanism::Draining)
            .ipvs_only(),
        scenario(the_deadline_ends_the_flows_of_a_removed_backend_on_every_frontend)
            .covers(Mechanism::Draining)
            .own_world()
            .portway_only(),
        scenario(the_deadline_outlasts_a_restart)
            .own_world()
            .portway_only(),
        scenario(a_client_that_retries_from_one_port_is_not_held_back).portway_only(),
        scenario(the_deadline_spares_a_backend_that_is_still_listed)
            .own_world()
            .portway_only(),
    ]
}

fn streams_outlast_their_backends_removal(t: &Case) -> Result<()> {
    let (client, old, new) = (t.outside()?, t.backend(B, "old")?, t.backend(B, "new")?);
    let web = t
        .service("web")
        .named_port("http", Tcp, 80)
        .exposed()
        .backed_by(&[&old])?;
    let streams = client.open(&web.every_frontend(80))?;
    for backends in [
        &[&old.terminating(), &new][..],
        &[&old.not_ready(), &new],
        &[&new],
    ] {
        web.endpoints(backends)?;
        t.settle()?;
        client.reaches(&web.every_frontend(80), &[&new])?;
        streams.still_reach(&old)?;
    }
    Ok(())
}

fn streams_outlast_the_last_backend(t: &Case) -> Result<()> {
    let (client, a) = (t.outside()?, t.backend(A, "a")?);
    let web = t
        .service("web")
        .named_port("http", Tcp, 80)
        .exposed()
        .backed_by(&[&a])?;
    let streams = client.open(&web.every_frontend(80))?;
    web.endpoints(&[&a.terminated()])?;
    client.is_refused(&web.every_frontend(80))?;
    streams.still_reach(&a)
}

fn local_streams_outlast_the_last_local_backend(t: &Case) -> Result<()> {
    let (client, a, b) = (t.outside()?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .named_port("http", Tcp, 80)
        .exposed()
        .external_local()
        .backed_by(&[&a, &b])?;
    let streams = client.open(&web.external_frontends(80))?;
    web.endpoints(&[&a.terminated(), &b])?;
    client.is_dropped(&web.external_frontends(80))?;
    streams.still_reach(&a)
}

fn a_draining_backend_has_weight_zero_and_can_return(t: &Case) -> Result<()> {
    let (client, old, new) = (t.pod(A)?, t.backend(B, "old")?, t.backend(B, "new")?);
    let web = t
        .service("web")
        .named_port("http", Tcp, 80)
        .backed_by(&[&old])?;
    let streams = client.open(&web.cluster_ip(80))?;
    web.endpoints(&[&new])?;
    has_weight(t, &web.cluster_ip(80), &old, Some(0))?;
    web.endpoints(&[&old, &new])?;
    client.reaches(&web.cluster_ip(80), &[&old, &new])?;
    streams.still_reach(&old)
}

fn an_idle_backend_leaves_at_once(t: &Case) -> Result<()> {
    let (idle, new) = (t.backend(B, "idle")?, t.backend(B, "new")?);
    let web = t.service("web").port(80).backed_by(&[&idle])?;
    has_weight(t, &web.cluster_ip(80), &idle, Some(1))?;
    web.endpoints(&[&new])?;
    has_weight(t, &web.cluster_ip(80), &idle, None)
}

fn the_deadline_ends_the_flows_of_a_removed_backend_on_every_frontend(t: &Case) -> Result<()> {
    t.proxy(A).flags(&["--drain-timeout=1s"]).start()?;
    let (old, new) = (t.backend(A, "old")?, t.backend(A, "new")?);
    let cluster = t.service("cluster").port(80).exposed().backed_by(&[&old])?;
    let local = t
        .service("local")
        .port(80)
        .exposed()
        .external_local()
        .backed_by(&[&old])?;
    let frontends = cluster
        .every_frontend(80)
        .and(&local.external_frontends(80))
        .filter(|target| target.protocol != Udp);
    let clients = [&t.outside()?, &t.pod(A)?, t.node(A)];
    let flows = in_parallel(clients, |client| client.open(&frontends))?;
    cluster.endpoints(&[&new])?;
    local.endpoints(&[&new])?;
    in_parallel(flows.iter().zip(clients), |(flows, client)| {
        flows.are_reset().context(client.name.clone())
    })?;
    if t.kind.uses_ipvs() {
        has_weight(t, &frontends, &old, None)?;
    }
    Ok(())
}

fn the_deadline_outlasts_a_restart(t: &Case) -> Result<()> {
    let proxy = t.proxy(A).start()?;
    let (client, old, new) = (t.pod(A)?, t.backend(B, "old")?, t.backend(B, "new")?);
    let spec = t.service("web").named_port("http", Tcp, 80);
    let web = spec.backed_by(&[&old])?;
    let draining = client.open(&web.cluster_ip(80))?;
    web.endpoints(&[&new])?;
    client.reaches(&web.cluster_ip(80), &[&new])?;
    let staying = client.open(&web.cluster_ip(80))?;
    proxy.stop()?;
    draining.still_reach(&old)?;
    t.proxy(A).flags(&["--drain-timeout=1s"]).start()?;
    draining.are_reset()?;
    staying.still_reach(&new)
}

/// conntrack keeps an unanswered attempt for two minutes, and takes a retry for the same connection.
fn a_client_that_retries_from_one_port_is_not_held_back(t: &Case) -> Result<()> {
    let (client, silent, good) = (t.pod(A)?, t.backend(B, "silent")?, t.backend(B, "good")?);
    let drop_all = "table inet silence { chain input { type filter hook input priority 0; tcp flags syn drop; }; }";
    silent.host.run(&["nft", drop_all])?;
    let spec = t.service("web").named_port("http", Tcp, 80);
    let web = spec.backed_by(&[&silent])?;
    t.settle()?;
    // Until the Service has this address, the node forwards to it as to any other.
    let targets = web.cluster_ip(80).and(&silent.host.ips.port(80).tcp());
    let attempts = Vec::from_iter((targets.targets()?.into_iter()).map(|target| {
        let dial = Dial {
            source_port: Some(t.free_port()),
            ..Dial::within(Duration::from_secs(1))
        };
        (target, dial)
    }));
    in_parallel(&attempts, |(target, dial)| {
        let answer = client.ask(*target, *dial);
        ensure!(
            matches!(answer, Err(Outcome::TimedOut)),
            "{target}: {answer:?}"
        );
        Ok(())
    })?;

    (web.edit().external_ips(silent.host.ips)).backed_by(&[&good])?;
    in_parallel(&attempts, |(target, dial)| {
        eventually(|| {
            client
                .ask(*target, *dial)
                .with_context(|| target.to_string())
        })
    })
    .map(drop)
}

fn the_deadline_spares_a_backend_that_is_still_listed(t: &Case) -> Result<()> {
    t.proxy(A).flags(&["--drain-timeout=1s"]).start()?;
    let (client, old, new) = (t.pod(A)?, t.backend(B, "old")?, t.backend(B, "new")?);
    let [listed, gone, emptied] = ["listed", "gone", "emptied"].map(|name| {
        t.service(name)
            .named_port("http", Tcp, 80)
            .backed_by(&[&old])
    });
    let (listed, gone, emptied) = (listed?, gone?, emptied?);
    // The last backend leaves in two steps, as a pod does.
    let last = client.open(&emptied.cluster_ip(80))?;
    emptied.endpoints(&[&old.not_ready()])?;
    client.is_refused(&emptied.cluster_ip(80))?;
    emptied.endpoints(&[])?;
    last.are_reset()?;

    let (spared, doomed) = (
        client.open(&listed.cluster_ip(80))?,
        client.open(&gone.cluster_ip(80))?,
    );
    listed.endpoints(&[&old.terminating(), &new])?;
    gone.endpoints(&[&new])?;
    doomed.are_reset()?;
    spared.still_reach(&old)?;
    if t.kind.uses_ipvs() {
        has_weight(t, &listed.cluster_ip(80), &old, Some(0))?;
    }
    Ok(())
}

/// Waits for the backend's weight on node A; `None` is for no real server at all.
fn has_weight(
    t: &Case,
    frontend: &Frontend,
    backend: &Backend,
    expected: Option<u32>,
) -> Result<()> {
    eventually(|| {
        for target in frontend.targets()? {
            let servers = t.node(A).virtual_server(target)?.real_servers;
            let weight = servers
                .iter()
                .find(|server| backend.host.ips.contains(server.address.ip()))
                .map(|server| server.weight);
            ensure!(
                weight == expected,
                "{} has weight {weight:?} in {target}, not {expected:?}",
                backend.name
            );
        }
        Ok(())
    })
}
