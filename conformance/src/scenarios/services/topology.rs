//! Zone and node hints.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(zone_hints_choose_the_backends),
        scenario(hints_count_only_if_every_ready_endpoint_has_them),
        scenario(hints_for_other_zones_only_are_ignored),
        scenario(node_hints_come_before_zone_hints),
        scenario(hints_do_not_apply_to_local_or_terminating_endpoints),
        scenario(a_preference_without_hints_changes_nothing),
        scenario(the_zone_follows_the_node_label).own_world(),
    ]
}

fn zone_hints_choose_the_backends(t: &Case) -> Result<()> {
    let (client, a, b) = (t.outside()?, t.backend(A, "a")?, t.backend(B, "b")?);
    // Crossed over, so that only the hints can explain the result.
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .backed_by(&[&a.for_zone(B.zone()), &b.for_zone(A.zone())])?;
    client.reaches(&web.every_frontend(80), &[&b])?;
    client.reaches(&web.node_port(B, 80), &[&a])?;
    Ok(())
}

fn hints_count_only_if_every_ready_endpoint_has_them(t: &Case) -> Result<()> {
    let (client, a, b) = (t.pod(A)?, t.backend(A, "a")?, t.backend(B, "b")?);
    let (c, hinted) = (
        t.backend(B, "c")?,
        [a.for_zone(A.zone()), b.for_zone(B.zone())],
    );
    let web = t
        .service("web")
        .port(80)
        .backed_by(&[&hinted[0], &hinted[1], &c.not_ready()])?;
    client.reaches(&web.cluster_ip(80), &[&a])?;
    web.endpoints(&[&hinted[0], &hinted[1], &c])?;
    client.reaches(&web.cluster_ip(80), &[&a, &b, &c])?;
    Ok(())
}

fn hints_for_other_zones_only_are_ignored(t: &Case) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .backed_by(&[&a.for_zone("zone-c"), &b.for_zone(B.zone())])?;
    t.pod(A)?.reaches(&web.cluster_ip(80), &[&a, &b])?;
    Ok(())
}

fn node_hints_come_before_zone_hints(t: &Case) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t.service("web").port(80).backed_by(&[
        &a.for_zone(A.zone()).for_node(B),
        &b.for_zone(B.zone()).for_node(A),
    ])?;
    t.node(A).reaches(&web.cluster_ip(80), &[&b])?;
    // With none for this node, the zone decides.
    web.endpoints(&[
        &a.for_zone(A.zone()).for_node(B),
        &b.for_zone(B.zone()).for_node(B),
    ])?;
    t.node(A).reaches(&web.cluster_ip(80), &[&a])?;
    Ok(())
}

fn hints_do_not_apply_to_local_or_terminating_endpoints(t: &Case) -> Result<()> {
    let (client, near, far) = (
        t.pod(A)?,
        t.backend(A, "near")?.for_zone(A.zone()),
        t.backend(A, "far")?.for_zone(B.zone()),
    );
    let local = t
        .service("local")
        .port(80)
        .internal_local()
        .backed_by(&[&near, &far])?;
    let leaving = t
        .service("leaving")
        .port(80)
        .backed_by(&[&near.terminating(), &far.terminating()])?;
    client.reaches(
        &local.cluster_ip(80).and(&leaving.cluster_ip(80)),
        &[&near, &far],
    )?;
    Ok(())
}

fn a_preference_without_hints_changes_nothing(t: &Case) -> Result<()> {
    let a = t.backend(A, "a")?.listed_with("zone", A.zone().into());
    let b = t.backend(B, "b")?.listed_with("zone", B.zone().into());
    let web = t
        .service("web")
        .port(80)
        .set("trafficDistribution", "PreferClose")
        .backed_by(&[&a, &b])?;
    t.pod(A)?.reaches(&web.cluster_ip(80), &[&a, &b])?;
    Ok(())
}

fn the_zone_follows_the_node_label(t: &Case) -> Result<()> {
    t.proxy(A).start()?;
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .backed_by(&[&a.for_zone(A.zone()), &b.for_zone(B.zone())])?;
    t.node(A).reaches(&web.cluster_ip(80), &[&a])?;
    t.api.patch(
        &A.object(),
        json!({ "metadata": { "labels": { "topology.kubernetes.io/zone": B.zone() } } }),
    )?;
    t.node(A).reaches(&web.cluster_ip(80), &[&b])?;
    Ok(())
}
