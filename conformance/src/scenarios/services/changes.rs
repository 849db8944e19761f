//! Editing a live Service disturbs nothing that stays.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(ports_come_and_go),
        scenario(the_type_changes).covers(Mechanism::VirtualServers),
        scenario(to_and_from_external_name),
        scenario(policies_affinity_and_ranges_change),
        scenario(a_second_family_comes_and_goes),
        scenario(deleting_and_recreating_keeps_streams),
        scenario(an_address_passes_to_another_service),
    ]
}

fn ports_come_and_go(t: &Case) -> Result<()> {
    let (client, b) = (t.outside()?, t.backend(B, "b")?);
    let web = t.service("web").port(80).exposed().backed_by(&[&b])?;
    unaffected(&client, &web.every_frontend(80), &b, || {
        let wider = web.edit().port(81).backed_by(&[&b])?;
        client.reaches(&wider.every_frontend(81), &[&b])?;
        wider.edit().without_port(81).backed_by(&[&b])?;
        // The ClusterIP is still the Service's, so its other ports are refused.
        client.is_refused(&wider.cluster_ip(81))?;
        client.is_not_served(&wider.external_frontends(81))
    })
}

fn the_type_changes(t: &Case) -> Result<()> {
    let (client, b, ips) = (t.pod(A)?, t.backend(B, "b")?, t.routed_ips(A));
    let web = t.service("web").port(80).backed_by(&[&b])?;
    unaffected(&client, &web.cluster_ip(80), &b, || {
        let opened = web.edit().node_port().apply()?;
        unaffected(&client, &opened.node_port(A, 80), &b, || {
            client
                .reaches(
                    &opened
                        .edit()
                        .load_balancer(ips)
                        .apply()?
                        .load_balancer_ip(80),
                    &[&b],
                )
                .map(drop)
        })?;
        web.edit().set("type", "ClusterIP").apply()?;
        client.is_not_served(&opened.node_port(A, 80).and(&ips.port(80)))
    })
}

fn to_and_from_external_name(t: &Case) -> Result<()> {
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let before = t.service("web").port(80).node_port().backed_by(&[&b])?;
    client.reaches(&before.every_frontend(80), &[&b])?;
    let alias = before
        .edit()
        .set("type", "ExternalName")
        .set("externalName", "web.example");
    alias.set("ipFamilyPolicy", Value::Null).apply()?;
    client.is_not_served(&before.every_frontend(80))?;
    client.reaches(&before.edit().apply()?.every_frontend(80), &[&b])?;
    Ok(())
}

fn policies_affinity_and_ranges_change(t: &Case) -> Result<()> {
    let (outside, pod, a) = (t.outside()?, t.pod(A)?, t.backend(A, "a")?);
    let web = t.service("web").port(80).exposed().backed_by(&[&a])?;
    let edits = [
        web.edit().external_local(),
        web.edit().external_local().internal_local(),
        web.edit().affinity(600).source_ranges(&[LAN, CLUSTER_CIDR]),
        web.edit().set("sessionAffinity", "None"),
    ];
    unaffected(&outside, &web.every_frontend(80), &a, || {
        unaffected(&pod, &web.every_frontend(80), &a, || {
            edits
                .into_iter()
                .try_for_each(|edit| edit.apply().and_then(|_| t.settle()))
        })
    })
}

fn a_second_family_comes_and_goes(t: &Case) -> Result<()> {
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .single_stack("IPv4")
        .backed_by(&[&b])?;
    unaffected(&client, &web.cluster_ip(80), &b, || {
        let dual = web
            .edit()
            .set("ipFamilyPolicy", "RequireDualStack")
            .set("ipFamilies", json!(["IPv4", "IPv6"]))
            .apply()?;
        client.reaches(&dual.cluster_ip(80).v6(), &[&b])?;
        web.edit().apply()?;
        client.is_not_served(&dual.cluster_ip(80).v6())
    })
}

fn deleting_and_recreating_keeps_streams(t: &Case) -> Result<()> {
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .cluster_ips(t.cluster_ips())
        .backed_by(&[&b])?;
    let streams = client.open(&web.cluster_ip(80).tcp())?;
    web.delete()?;
    let frontend = web.cluster_ip(80);
    client.is_not_served(&frontend.filter(|target| target.protocol != Tcp))?;
    if t.kind == Kind::Portway {
        // The virtual server stays for its open connections, and refuses new ones.
        client.is_refused(&frontend.tcp())?;
    } else {
        client.is_not_served(&frontend.tcp())?;
    }
    web.edit().apply()?;
    client.reaches(&web.cluster_ip(80), &[&b])?;
    streams.still_reach(&b)
}

fn an_address_passes_to_another_service(t: &Case) -> Result<()> {
    let (client, a, b, ips) = (
        t.pod(A)?,
        t.backend(A, "a")?,
        t.backend(B, "b")?,
        t.cluster_ips(),
    );
    let old = t
        .service("old")
        .port(80)
        .cluster_ips(ips)
        .backed_by(&[&a])?;
    client.reaches(&ips.port(80), &[&a])?;
    old.delete()?;
    t.service("new")
        .port(80)
        .cluster_ips(ips)
        .backed_by(&[&b])?;
    client.reaches(&ips.port(80), &[&b])?;
    Ok(())
}

/// Open flows last through `change`, and no new connection fails during it.
fn unaffected(
    client: &Host,
    frontend: &Frontend,
    backend: &Backend,
    change: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let flows = client.open(frontend)?;
    let load = client.load(frontend)?;
    change()?;
    load.lost_nothing()?;
    flows.still_reach(backend)
}
