//! Which Services are served, and which endpoints count.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(only_ready_endpoints_get_connections),
        scenario(missing_conditions_mean_ready_and_serving),
        scenario(terminating_endpoints_serve_when_none_is_ready),
        scenario(only_the_first_address_of_an_endpoint_counts),
        scenario(an_endpoint_in_several_slices_counts_once),
        scenario(of_two_listings_the_local_one_wins),
        scenario(slices_that_do_not_apply_are_ignored),
        scenario(slices_labelled_headless_are_ignored),
        scenario(a_service_for_another_proxy_is_left_alone),
        scenario(a_headless_service_has_no_frontends),
        scenario(slices_imported_for_a_derived_service_are_backends),
    ]
}

fn only_ready_endpoints_get_connections(t: &Case) -> Result<()> {
    let (client, a, b, c) = (
        t.pod(A)?,
        t.backend(A, "a")?,
        t.backend(B, "b")?,
        t.backend(B, "c")?,
    );
    let web = t
        .service("web")
        .port(80)
        .backed_by(&[&a, &b.not_ready(), &c.terminating()])?;
    client.reaches(&web.cluster_ip(80), &[&a])?;
    web.endpoints(&[&a.not_ready(), &b, &c])?;
    client.reaches(&web.cluster_ip(80), &[&b, &c])?;
    Ok(())
}

fn missing_conditions_mean_ready_and_serving(t: &Case) -> Result<()> {
    let (client, a, b) = (t.pod(A)?, t.backend(A, "a")?, t.backend(B, "b")?);
    let silent = a.listed_with("conditions", json!({}));
    let leaving = b.listed_with("conditions", json!({ "ready": false, "terminating": true }));
    let web = t.service("web").port(80).backed_by(&[&silent, &leaving])?;
    client.reaches(&web.cluster_ip(80), &[&a])?;
    web.endpoints(&[&leaving])?;
    client.reaches(&web.cluster_ip(80), &[&b])?;
    Ok(())
}

fn terminating_endpoints_serve_when_none_is_ready(t: &Case) -> Result<()> {
    let (client, a, b, c) = (
        t.outside()?,
        t.backend(A, "a")?,
        t.backend(B, "b")?,
        t.backend(B, "c")?,
    );
    let web = t.service("web").port(80).exposed().backed_by(&[
        &a.terminated(),
        &b.terminating(),
        &c.not_ready(),
    ])?;
    client.reaches(&web.every_frontend(80), &[&b])?;
    web.endpoints(&[&a.terminated(), &b.terminated(), &c.not_ready()])?;
    client.is_refused(&web.every_frontend(80))
}

fn only_the_first_address_of_an_endpoint_counts(t: &Case) -> Result<()> {
    let (client, a, b) = (t.pod(A)?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t.service("web").port(80).apply()?;
    for (mut slice, second) in web
        .slices("web", None, &[&a])
        .into_iter()
        .zip(b.host.ips.both())
    {
        slice["endpoints"][0]["addresses"] = json!([a.host.ips.like(second), second]);
        t.apply(slice)?;
    }
    client.reaches(&web.cluster_ip(80), &[&a])?;
    Ok(())
}

fn an_endpoint_in_several_slices_counts_once(t: &Case) -> Result<()> {
    let (client, a, b) = (t.pod(A)?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .named_port("http", Tcp, 80)
        .backed_by(&[&b])?;
    for copy in 0..4 {
        for slice in web.slices(&format!("copy{copy}"), None, &[&a]) {
            t.apply(slice)?;
        }
    }
    t.settle()?;
    // Counted four times, it would get 160.
    let share = client.tally(&web.cluster_ip(80), 100)?.of(&a).0.len();
    ensure!(
        (65..=135).contains(&share),
        "it got {share} of 200 connections"
    );
    Ok(())
}

fn of_two_listings_the_local_one_wins(t: &Case) -> Result<()> {
    let (client, a) = (t.pod(A)?, t.backend(A, "a")?);
    let elsewhere = a.listed_with("nodeName", B.name().into());
    let web = t.service("web").port(80).internal_local().apply()?;
    for (name, listing) in [("first", &elsewhere), ("second", &a), ("third", &elsewhere)] {
        for slice in web.slices(name, None, &[listing]) {
            t.apply(slice)?;
        }
    }
    t.settle()?;
    client.reaches(&web.cluster_ip(80), &[&a])?;
    Ok(())
}

fn slices_that_do_not_apply_are_ignored(t: &Case) -> Result<()> {
    let (client, a, stray) = (t.pod(A)?, t.backend(A, "a")?, t.backend(B, "stray")?);
    let web = t.service("web").port(80).backed_by(&[&a])?;
    let other = t.other_namespace("other")?;
    for slice in web.slices("foreign", None, &[&stray]) {
        other.apply(slice)?;
    }
    for mut slice in web.slices("unlabelled", None, &[&stray]) {
        slice["metadata"]["labels"] = json!({ "multicluster.kubernetes.io/service-name": "web" });
        t.apply(slice)?;
    }
    for mut slice in web.slices("portless", None, &[&stray]) {
        slice["ports"] = json!([{ "name": "tcp-80", "protocol": "TCP" }]);
        t.apply(slice)?;
    }
    let [mut named, _] = web.slices("named", None, &[&stray]);
    named["addressType"] = "FQDN".into();
    named["endpoints"][0]["addresses"] = json!(["stray.example"]);
    t.apply(named)?;
    t.settle()?;
    client.reaches(&web.cluster_ip(80), &[&a])?;
    Ok(())
}

fn slices_labelled_headless_are_ignored(t: &Case) -> Result<()> {
    let (client, a) = (t.pod(A)?, t.backend(A, "a")?);
    let web = t.service("web").port(80).apply()?;
    let slices = web.slices("web", None, &[&a]).map(|slice| t.apply(slice));
    client.reaches(&web.cluster_ip(80), &[&a])?;
    for slice in slices {
        t.api.patch(
            &slice?,
            json!({ "metadata": { "labels": { "service.kubernetes.io/headless": "" } } }),
        )?;
    }
    client.is_refused(&web.cluster_ip(80))
}

fn a_service_for_another_proxy_is_left_alone(t: &Case) -> Result<()> {
    const LABEL: &str = "service.kubernetes.io/service-proxy-name";
    let (client, a) = (t.pod(A)?, t.backend(A, "a")?);
    let web = t.service("web").port(80).node_port().backed_by(&[&a])?;
    client.reaches(&web.every_frontend(80), &[&a])?;
    web.edit().label(LABEL, "another").apply()?;
    client.is_not_served(&web.every_frontend(80))?;
    web.edit().apply()?;
    client.reaches(&web.every_frontend(80), &[&a])?;
    Ok(())
}

fn a_headless_service_has_no_frontends(t: &Case) -> Result<()> {
    let (client, a) = (t.pod(A)?, t.backend(A, "a")?);
    let (of_headless, of_plain) = (t.routed_ips(A), t.routed_ips(A));
    let headless = t
        .service("headless")
        .port(80)
        .headless()
        .external_ips(of_headless)
        .backed_by(&[&a])?;
    let plain = t
        .service("plain")
        .port(80)
        .external_ips(of_plain)
        .backed_by(&[&a])?;
    client.reaches(&plain.external_ip(80), &[&a])?;
    t.settle()?;
    client.is_not_served(&headless.external_ip(80))
}

/// The shape that Karmada gives a ServiceImport in the consuming cluster.
fn slices_imported_for_a_derived_service_are_backends(t: &Case) -> Result<()> {
    let members = [
        t.outside()?.serve("member1", 8080)?,
        t.outside()?.serve("member2", 9090)?,
    ];
    let derived = t.service("derived-serve").port(80).apply()?;
    for member in &members {
        t.route_to_pods(&member.host)?;
        for mut slice in derived.slices(
            &format!("imported-{}-serve-x7k2p", member.name),
            None,
            &[member],
        ) {
            slice["metadata"]["labels"]["endpointslice.kubernetes.io/managed-by"] =
                "endpointslice-controller.karmada.io".into();
            slice["metadata"]["labels"]["karmada.io/managed"] = "true".into();
            t.apply(slice)?;
        }
    }
    t.pod(A)?
        .reaches(&derived.cluster_ip(80), &[&members[0], &members[1]])?;
    Ok(())
}
