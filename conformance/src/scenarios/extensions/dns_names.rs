//! `dns-name`, published by `portway controller` and answered by an unmodified CoreDNS.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario(names_come_and_go_and_take_over_nothing),
        scenario(one_replica_leads_and_another_takes_over),
    ];
    all.map(|scenario| scenario.portway_only().own_world().whatever_the_path())
        .into()
}

fn names_come_and_go_and_take_over_nothing(t: &Case) -> Result<()> {
    let (_controller, dns) = (t.controller(&[])?, t.cluster_dns("")?);
    t.proxy(A).start()?;
    let (client, backend, vips) = (t.pod(A)?, t.backend(B, "b")?, [t.vips(), t.vips()]);
    let named = |service, name| {
        let service = t.service(service).named_port("redis", Tcp, 6379);
        service.annotate("dns-name", name)
    };
    let first = named("first", "redis-0.redis-headless").annotate("vip", vips[0]);
    let first = first.backed_by(&[&backend])?;
    let second = named("second", "redis-1.redis-headless").annotate("vip", vips[1]);
    let second = second.apply()?;
    let derived = named("derived-serve", "serve").apply()?;
    let taken = t.service("taken").port(80).apply()?;
    let late = named("late", "taken").apply()?;
    let rival = named("the-rival", "serve").apply()?;

    let zone = format!("{}.svc.cluster.local", t.namespace);
    let row = |name: &str, kind: &str, data: String| {
        (format!("{name}.{zone} {kind}"), format!("NOERROR {data}"))
    };
    let gone = |name: &str| (format!("{name}.{zone} A"), "NXDOMAIN".to_owned());
    let cluster_ip = |service: &Service| service.cluster_ips()[0].to_string();
    let mut both = vips.map(|vip| vip.v4.to_string());
    both.sort();
    client.is_answered(
        dns.address,
        &[
            row("redis-0.redis-headless", "A", vips[0].v4.to_string()),
            row("redis-0.redis-headless", "AAAA", vips[0].v6.to_string()),
            row("redis-1.redis-headless", "A", vips[1].v4.to_string()),
            row("redis-headless", "A", both.join(" ")),
            row("serve", "A", cluster_ip(&derived)),
            row("taken", "A", cluster_ip(&taken)),
        ],
    )?;
    client.reaches(&first.at(vips[0], 6379), &[&backend])?;
    rival.is_warned(&["serve is not published", "derived-serve"])?;
    late.is_warned(&["taken is not published", "did not make it"])?;
    let untouched = t.api.get(&taken.object)?;
    ensure!(untouched.as_ref() == Some(&taken.object), "{untouched:?}");

    // A name that is freed goes to whoever waits for it.
    second.edit().without_annotation("dns-name").apply()?;
    taken.delete()?;
    derived.delete()?;
    client.is_answered(
        dns.address,
        &[
            gone("redis-1.redis-headless"),
            row("redis-headless", "A", vips[0].v4.to_string()),
            row("serve", "A", cluster_ip(&rival)),
            row("taken", "A", cluster_ip(&late)),
        ],
    )?;
    [first, late, rival].iter().try_for_each(Service::delete)?;
    publishes(t, &[])
}

fn one_replica_leads_and_another_takes_over(t: &Case) -> Result<()> {
    const LEADS: &str = "became the leader";
    let named = |name| {
        let service = t.service(&format!("for-{name}")).port(80);
        service.annotate("dns-name", name).apply()
    };
    // Its Lease outlasts the scenario's timeout, so only resigning can hand it over.
    let first = t.controller(&["--lease-seconds=600"])?.process;
    let one = named("one")?;
    publishes(t, &["one"])?;
    let second = t.controller(&["--lease-seconds=4"])?;
    second.process.logs(&["standing for election"])?;
    let health = second.pod.http_get((second.pod.ips.v4, 10268), "/readyz")?;
    ensure!(health.status == 200, "the follower is not ready");
    let zone = second.pod.ips.port(53).and(&second.pod.ips.port(5353));
    t.node(A)
        .is_refused(&zone.tcp())
        .context("the zone is off by default")?;
    named("two")?;
    publishes(t, &["one", "two"])?;
    ensure!(!second.process.log().contains(LEADS), "both lead");

    ensure!(first.stop()?.success(), "the leader did not end cleanly");
    second.process.logs(&[LEADS])?;

    // This one dies without a word, and its successor clears up what went meanwhile.
    second.process.kill();
    one.delete()?;
    named("three")?;
    let _third = t.controller(&["--lease-seconds=4"])?;
    publishes(t, &["three", "two"])
}

/// Waits until the controller's Services and slices are those of exactly these names.
fn publishes(t: &Case, names: &[&str]) -> Result<()> {
    eventually(|| {
        for (version, kind) in [("v1", "Service"), ("discovery.k8s.io/v1", "EndpointSlice")] {
            let objects = t.api.list(version, kind, &t.namespace)?;
            let labels = objects.iter().map(|object| &object["metadata"]["labels"]);
            let mut found: Vec<_> = labels
                .filter_map(|labels| labels["portway.dev/dns-parent"].as_str())
                .collect();
            found.dedup();
            ensure!(found == names, "the controller has a {kind} for {found:?}");
        }
        Ok(())
    })
}
