//! Whoever may edit a Service is not an administrator: which addresses annotations may name.

use crate::net::EVERYWHERE;

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(by_default_no_address_is_allowed)
            .own_world()
            .portway_only(),
        scenario(addresses_outside_the_allowed_ranges_are_refused).portway_only(),
        scenario(a_range_can_be_kept_for_one_namespace)
            .own_world()
            .portway_only(),
        scenario(no_range_admits_the_nodes_loopback)
            .own_world()
            .portway_only(),
        scenario(no_range_lets_a_vip_capture_a_node_a_pod_or_a_service)
            .own_world()
            .portway_only(),
        scenario(a_vip_belongs_to_the_namespace_that_claimed_it_first).portway_only(),
    ]
}

fn by_default_no_address_is_allowed(t: &Case) -> Result<()> {
    t.proxy(A)
        .without("--vip-cidrs")
        .without("--backend-cidrs")
        .start()?;
    let (client, b, outside, vips) = (
        t.pod(A)?,
        t.backend(B, "b")?,
        t.outside()?.serve("outside", 80)?,
        t.vips(),
    );
    let web = t
        .service("web")
        .port(80)
        .annotate("vip", vips)
        .annotate("backends", outside.addresses())
        .backed_by(&[&b])?;
    web.is_warned(&["--vip-cidrs"])?;
    web.is_warned(&["--backend-cidrs"])?;
    client.reaches(&web.cluster_ip(80), &[&b])?;
    client.is_not_served(&vips.port(80))
}

fn addresses_outside_the_allowed_ranges_are_refused(t: &Case) -> Result<()> {
    let (client, a, b, ips) = (
        t.pod(A)?,
        t.backend(A, "a")?,
        t.backend(B, "b")?,
        t.routed_ips(A),
    );
    let web = t
        .service("web")
        .port(80)
        .annotate("vip", ips)
        .annotate("backends", b.addresses())
        .backed_by(&[&a])?;
    web.is_warned(&["--vip-cidrs", &ips.v4.to_string()])?;
    web.is_warned(&["--backend-cidrs", &b.host.ips.v4.to_string()])?;
    client.reaches(&web.cluster_ip(80), &[&a])?;
    client.is_not_served(&ips.port(80))
}

fn a_range_can_be_kept_for_one_namespace(t: &Case) -> Result<()> {
    t.proxy(A)
        .flags(&[&format!(
            "--vip-cidrs={0}={2},{1}={2}",
            VIP_CIDR.v4, VIP_CIDR.v6, t.namespace
        )])
        .start()?;
    let (other, b, ours, theirs) = (
        t.other_namespace("other")?,
        t.backend(B, "b")?,
        t.vips(),
        t.vips(),
    );
    other
        .service("web")
        .port(80)
        .annotate("vip", theirs)
        .backed_by(&[&b])?
        .is_warned(&["--vip-cidrs"])?;
    t.service("web")
        .port(80)
        .annotate("vip", ours)
        .backed_by(&[&b])?;
    t.node(A).reaches(&ours.port(80), &[&b])?;
    t.settle()?;
    t.node(A).is_not_served(&theirs.port(80))
}

fn no_range_admits_the_nodes_loopback(t: &Case) -> Result<()> {
    t.proxy(A)
        .flags(&[&format!("--backend-cidrs={EVERYWHERE}")])
        .start()?;
    let (b, _private) = (
        t.backend(B, "b")?,
        t.node(A).serve_on("private", Pair::LOOPBACK, 9000)?,
    );
    let forms = [
        "127.0.0.1:9000",
        "[::1]:9000",
        "[::ffff:127.0.0.1]:9000",
        "0.0.0.0:9000",
        "[::]:9000",
    ];
    for (n, form) in forms.into_iter().enumerate() {
        let web = t
            .service(&format!("web{n}"))
            .named_port("http", Tcp, 80)
            .annotate("backends", form)
            .backed_by(&[&b])?;
        web.is_warned(&["portway.dev/backends"]).context(form)?;
        t.node(A)
            .reaches(&web.cluster_ip(80), &[&b])
            .context(form)?;
    }
    Ok(())
}

fn no_range_lets_a_vip_capture_a_node_a_pod_or_a_service(t: &Case) -> Result<()> {
    t.proxy(A)
        .flags(&[&format!("--vip-cidrs={EVERYWHERE}")])
        .start()?;
    let (client, claimant, pod) = (t.pod(A)?, t.backend(A, "claimant")?, t.backend(B, "pod")?);
    let (own, peer, ips) = (
        t.node(A).serve("own", 8080)?,
        t.node(B).serve("peer", 8080)?,
        t.cluster_ips(),
    );
    let other = t.other_namespace("other")?;
    let cases = [
        ("own", A.ips(), &own),
        ("peer", B.ips(), &peer),
        ("pod", pod.host.ips, &pod),
        ("service", ips, &pod),
    ];
    // The claims come first: an allocated ClusterIP wins even over an older one.
    let claims = cases.map(|(name, ips, _)| {
        other
            .service(name)
            .port(8080)
            .annotate("vip", ips)
            .backed_by(&[&claimant])
    });
    t.service("web")
        .port(8080)
        .cluster_ips(ips)
        .backed_by(&[&pod])?;
    t.settle()?;
    for (claim, (name, ips, owner)) in claims.into_iter().zip(cases) {
        claim?.is_warned(&[&ips.v4.to_string()]).context(name)?;
        client.reaches(&ips.port(8080), &[owner]).context(name)?;
    }
    Ok(())
}

fn a_vip_belongs_to_the_namespace_that_claimed_it_first(t: &Case) -> Result<()> {
    let (client, a, b, vips) = (t.pod(A)?, t.backend(A, "a")?, t.backend(B, "b")?, t.vips());
    let other = t.other_namespace("other")?;
    let older = t
        .service("first")
        .port(80)
        .annotate("vip", vips)
        .backed_by(&[&a])?;
    client.reaches(&vips.port(80), &[&a])?;
    // Ages are in whole seconds.
    let newer = eventually(|| {
        let service = other.service("second").port(80).port(81).apply()?;
        if service.object["metadata"]["creationTimestamp"]
            == older.object["metadata"]["creationTimestamp"]
        {
            service.delete()?;
            bail!("as old as the first");
        }
        service.edit().annotate("vip", vips).backed_by(&[&b])
    })?;
    newer.is_warned(&[&vips.v4.to_string()])?;
    client.still_reaches(&vips.port(80), &[&a])?;
    client.is_refused(&vips.port(81))?;

    older.delete()?;
    client.reaches(&vips.port(80).and(&vips.port(81)), &[&b])?;
    Ok(())
}
