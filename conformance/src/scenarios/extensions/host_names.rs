//! Host names in `backends`, followed through a real DNS server.

use std::fs;

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(a_name_is_followed_guarded_and_outlasts_its_server)
            .own_world()
            .portway_only(),
    ]
}

fn a_name_is_followed_guarded_and_outlasts_its_server(t: &Case) -> Result<()> {
    let (old, new) = (
        t.outside()?.serve("old", 5433)?,
        t.outside()?.serve("new", 5433)?,
    );
    let (client, pod, server) = (t.pod(A)?, t.pod(B)?.serve("pod", 5433)?, t.outside()?);
    let hosts = t.directory().join("hosts");
    let publish = |backends: &[&Backend]| {
        let ips = backends.iter().flat_map(|backend| backend.host.ips.both());
        let lines: String = ips.map(|ip| format!("{ip} db.example.test\n")).collect();
        anyhow::Ok(fs::rename(t.write("hosts.new", lines)?, &hosts)?)
    };
    publish(&[&old])?;
    let corefile = format!(
        ".:53 {{\n hosts {} {{\n ttl 1\n reload 200ms\n }}\n}}\n",
        hosts.display()
    );
    let dns = t.coredns(&server, &corefile)?;
    let start = || t.resolving_through(server.ips.v4, || t.proxy(A).start());
    let proxy = start()?;
    let db = t.service("db").port(5432);
    let db = db.annotate("backends", "db.example.test:5433").apply()?;
    let frontend = db.cluster_ip(5432);
    client.reaches(&frontend, &[&old])?;

    // A pod's address is outside --backend-cidrs.
    let (flows, load) = (client.open(&frontend.tcp())?, client.load(&frontend.tcp())?);
    publish(&[&new, &pod])?;
    db.is_warned(&[
        &pod.host.ips.v4.to_string(),
        "db.example.test",
        "--backend-cidrs",
    ])?;
    client.reaches(&frontend, &[&new])?;
    flows.still_reach(&old)?;

    publish(&[])?;
    proxy.logs(&["cannot resolve", "db.example.test"])?;
    client.still_reaches(&frontend, &[&new])?;
    dns.kill();
    proxy.stop()?;
    let proxy = start()?;
    proxy.is_ready()?;
    client.still_reaches(&frontend, &[&new])?;

    // A name that never resolves keeps nothing of another's alive.
    proxy.stop()?;
    db.edit()
        .annotate("backends", "db.example.test:5433, typo.example.test:5433")
        .apply()?;
    publish(&[&new, &pod])?;
    let _dns = t.coredns(&server, &corefile)?;
    start()?.logs(&["(from db.example.test) is skipped"])?;
    publish(&[&old])?;
    client.reaches(&frontend, &[&old])?;
    load.lost_nothing().map(drop)
}
