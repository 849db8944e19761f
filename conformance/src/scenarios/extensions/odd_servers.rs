//! DNS servers that half work, and healthy HTTP servers with unusual replies.

use std::net::TcpListener;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use crate::scenarios::prelude::*;
use crate::support::wait::RUNTIME;
use crate::world::has_line;

pub fn scenarios() -> Vec<Scenario> {
    [
        scenario(a_family_whose_look_up_fails_keeps_its_backends).own_world(),
        scenario(a_name_that_does_not_resolve_is_named).own_world(),
        scenario(a_probe_passes_a_long_and_folded_head),
    ]
    .map(|scenario| scenario.portway_only().whatever_the_path())
    .into()
}

const NO_OTHER_NAMES: &str = ".:53 {\n template ANY ANY {\n rcode NXDOMAIN\n }\n}\n";

fn a_family_whose_look_up_fails_keeps_its_backends(t: &Case) -> Result<()> {
    let (client, server, db) = (t.pod(A)?, t.outside()?, t.outside()?.serve("db", 5432)?);
    let serve = |kind: &str, address, failing: &str| {
        let corefile = format!(
            "db.example.test:53 {{\n template IN {kind} {{\n answer \"db.example.test. 1 IN {kind} {address}\"\n }}\n \
             template IN {failing} {{\n rcode SERVFAIL\n }}\n}}\n{NO_OTHER_NAMES}"
        );
        t.coredns(&server, &corefile)
    };
    let dns = serve("A", db.host.ips.v4, "AAAA")?;
    let start = || t.resolving_through(server.ips.v4, || t.proxy(A).start());
    let proxy = start()?;
    let service = t.service("db").port(5432);
    let service = service.annotate("backends", "db.example.test").apply()?;
    let frontend = service.cluster_ip(5432);
    client.reaches(&frontend.v4(), &[&db])?;

    dns.kill();
    let _dns = serve("AAAA", db.host.ips.v6, "A")?;
    client.reaches(&frontend.v6(), &[&db])?;
    client.still_reaches(&frontend, &[&db])?;
    service.is_warned(&["db.example.test does not resolve for IPv4"])?;

    // Now only the kernel knows the IPv4 address.
    proxy.stop()?;
    start()?.logs(&["db.example.test does not resolve for IPv4"])?;
    t.settle()?;
    client.still_reaches(&frontend, &[&db]).map(drop)
}

fn a_name_that_does_not_resolve_is_named(t: &Case) -> Result<()> {
    let server = t.outside()?;
    let _dns = t.coredns(&server, NO_OTHER_NAMES)?;
    t.resolving_through(server.ips.v4, || t.proxy(A).start())?;
    let service = t.service("db").port(5432);
    let service = service.annotate("backends", "typo.example.test").apply()?;
    service.is_warned(&["typo.example.test does not resolve", "correct the name"])?;
    let text = t
        .node(A)
        .portway(&format!("explain {}/db", t.namespace), 3)?;
    ensure!(!text.contains("selector"), "{text}");
    has_line(
        &text,
        &["no IPv4 backends", "typo.example.test does not resolve"],
    )
}

fn a_probe_passes_a_long_and_folded_head(t: &Case) -> Result<()> {
    let (client, backend) = (t.pod(A)?, t.outside()?.serve("a", 8080)?);
    let address = (backend.host.ips.v4, 8081);
    let listener = backend.host.bind(|| TcpListener::bind(address))?;
    listener.set_nonblocking(true)?;
    let serve = async move {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let headers = "Set-Cookie: a=b;\r\n Path=/\r\n".repeat(1000);
        let reply = format!("HTTP/1.1 200 OK\r\n{headers}\r\n");
        while let Ok((mut stream, _)) = listener.accept().await {
            let _ = stream.write_all(reply.as_bytes()).await;
            let _ = stream.read_to_end(&mut Vec::new()).await;
        }
        anyhow::Ok(())
    };
    let mut server = JoinSet::new();
    server.spawn_on(serve, RUNTIME.handle());
    let web = t.service("web").port(80).single_stack("IPv4");
    let web = web.annotate("backends", format!("{}:8080", address.0));
    let web = web
        .annotate("probe", "http port=8081 timeout=10s")
        .apply()?;
    client.reaches(&web.cluster_ip(80), &[&backend]).map(drop)
}
