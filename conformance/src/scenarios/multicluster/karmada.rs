//! Karmada's two ways of bringing a Service to another cluster.

use crate::scenarios::prelude::*;
use crate::world::Producer::{Karmada, KarmadaService, OldKarmada};

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario(a_derived_service_reaches_the_members),
        scenario(a_multi_cluster_service_adds_members_to_local_pods),
        scenario(target_port_on_the_import_goes_by_source_cluster),
        scenario(a_port_name_that_matches_nothing_is_explained),
        scenario(the_example_works),
    ];
    all.map(Scenario::portway_only).into()
}

fn a_derived_service_reaches_the_members(t: &Case) -> Result<()> {
    let (one, two, client) = (t.member("one")?, t.member("two")?, t.pod(A)?);
    // kube-proxy would follow these hints, which were meant for other clusters.
    let a = one.backend("a", 8080)?.for_zone(A.zone());
    let b = two.backend("b", 9090)?.for_zone("elsewhere");
    let web = t.import(t.service("web").port(80), &[], &[])?;
    let derived = web.derive("derived-web")?;
    t.export(Karmada, &web.object, "one", &[&a])?;
    t.export(OldKarmada, &web.object, "two", &[&b])?;
    client
        .reaches(&derived.cluster_ip(80), &[&a, &b])?
        .seen_from(&client)?;
    t.node(B).reaches(&derived.cluster_ip(80), &[&a, &b])?;
    Ok(())
}

fn a_multi_cluster_service_adds_members_to_local_pods(t: &Case) -> Result<()> {
    let (one, client, here) = (t.member("one")?, t.pod(A)?, t.backend(A, "here")?);
    let twin = one
        .backend("twin", 9090)?
        .listed_with("nodeName", A.name().into());
    let web = t.service("web").port(80).backed_by(&[&here])?;
    t.export(KarmadaService, &web.object, "one", &[&twin])?;
    client
        .reaches(&web.cluster_ip(80), &[&here, &twin])?
        .seen_from(&client)?;

    web.edit().internal_local().apply()?;
    client.reaches(&web.cluster_ip(80), &[&here])?;
    Ok(())
}

/// Each cluster's name begins the next one's, and the last is not in the annotation.
fn target_port_on_the_import_goes_by_source_cluster(t: &Case) -> Result<()> {
    let (members, client) = (t.member("members")?, t.pod(A)?);
    let exported = t
        .service("web")
        .port(80)
        .annotate("target-port", "eu=9001, eu-west=9002");
    let web = t.import(exported, &[], &[])?;
    let derived = web.derive("derived-web")?;
    let (mut listed, mut meant) = (Vec::new(), Vec::new());
    for (cluster, port) in [("eu", 9001), ("eu-west", 9002), ("eu-west-2", 9003)] {
        let pod = members.backend(&format!("{cluster}-listed"), 8080)?;
        t.export(Karmada, &web.object, cluster, &[&pod])?;
        meant.push(pod.host.serve(cluster, port)?);
        listed.push(pod);
    }
    client.reaches(&derived.cluster_ip(80), &[&meant[0], &meant[1], &listed[2]])?;

    web.annotate("target-port", "eu=9001, eu-west=9002, 9003")?;
    client.reaches(&derived.cluster_ip(80), &[&meant[0], &meant[1], &meant[2]])?;
    Ok(())
}

/// People write the import by hand, and Karmada copies its port names to the derived Service.
fn a_port_name_that_matches_nothing_is_explained(t: &Case) -> Result<()> {
    let (one, client) = (t.member("one")?, t.pod(A)?);
    let a = one.backend("a", 8080)?;
    let web = t.import(t.service("web").named_port("", Tcp, 80), &[], &[])?;
    let derived = web.derive("derived-web")?;
    web.is_warned(&["no EndpointSlices", "derived-web"])?;
    t.export(
        Karmada,
        &t.service("web").named_port("http", Tcp, 80).manifest,
        "one",
        &[&a],
    )?;
    derived.is_warned(&["matches no port", "\"http\"", "rename"])?;
    client.is_refused(&derived.cluster_ip(80))?;

    web.annotate("target-port", "8080")?;
    client.reaches(&derived.cluster_ip(80), &[&a])?;
    Ok(())
}

fn the_example_works(t: &Case) -> Result<()> {
    let one = t.member_in(
        "member1",
        Range::new([10, 101, 0, 0], 24, [0xfd00, 0x101, 0], 64),
    )?;
    let two = t.member_in(
        "member2",
        Range::new([10, 102, 0, 0], 24, [0xfd00, 0x102, 0], 64),
    )?;
    let (a, b) = (one.backend("a", 8080)?, two.backend("b", 9090)?);
    t.serve_imports()?;
    t.apply_example("karmada.yaml")?;
    let (client, frontend) = (t.pod(A)?, Frontend::new(["10.96.0.80".parse()?], 80).tcp());
    client.reaches(&frontend, &[&a, &b])?;
    one.cut()?;
    client.reaches(&frontend, &[&b])?;
    Ok(())
}
