//! `sessionAffinity: ClientIP`.

use std::collections::BTreeSet;
use std::thread::sleep;

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
scenario(a_client_sticks_to_one_backend_on_every_frontend).covers(Mechanism::Persistence),
scenario(a_client_sticks_to_one_backend_on_every_frontend).on_nftables(),
scenario(it_holds_under_external_policy_local),
scenario(different_clients_get_different_backends),
scenario(it_can_be_switched_on_and_off),
scenario(it_outlasts_a_new_backend_but_not_its_own).covers(Mechanism::Persistence),
scenario(the_timeout_reaches_ipvs).covers(Mechanism::Persistence).ipvs_only(),
scenario(it_lapses_after_a_short_timeout).differs("IPVS keeps a client's affinity while it remembers any of its connections, which adds up to three minutes for TCP"),
scenario(a_ports_frontends_share_it).differs("IPVS keeps affinity per virtual server, so per frontend"),
]
}

fn a_client_sticks_to_one_backend_on_every_frontend(t: &Case) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .affinity(600)
        .backed_by(&[&a, &b])?;
    t.settle()?;
    sticks(&t.outside()?, &web.every_frontend(80))?;
    sticks(&t.pod(A)?, &web.every_frontend(80))
}

fn it_holds_under_external_policy_local(t: &Case) -> Result<()> {
    let (a, twin, b) = (
        t.backend(A, "a")?,
        t.backend(A, "twin")?,
        t.backend(B, "b")?,
    );
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .affinity(600)
        .backed_by(&[&a, &twin, &b])?;
    t.settle()?;
    sticks(&t.outside()?, &web.external_frontends(80))?;
    sticks(&t.pod(A)?, &web.external_frontends(80))
}

fn different_clients_get_different_backends(t: &Case) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .named_port("http", Tcp, 80)
        .affinity(600)
        .backed_by(&[&a, &b])?;
    t.settle()?;
    let mut seen = BTreeSet::new();
    eventually(|| {
        let replies = t.pod(A)?.tally(&web.cluster_ip(80), 1)?.0;
        seen.extend(
            replies
                .into_iter()
                .map(|reply| (reply.local.is_ipv4(), reply.backend)),
        );
        ensure!(seen.len() == 4, "all clients went to {seen:?}");
        Ok(())
    })
}

fn it_can_be_switched_on_and_off(t: &Case) -> Result<()> {
    let (client, a, b) = (t.outside()?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t.service("web").port(80).node_port().backed_by(&[&a, &b])?;
    client.reaches(&web.every_frontend(80), &[&a, &b])?;
    web.edit().affinity(600).apply()?;
    t.settle()?;
    sticks(&client, &web.every_frontend(80))?;
    web.edit().set("sessionAffinity", "None").apply()?;
    client.reaches(&web.every_frontend(80), &[&a, &b])?;
    Ok(())
}

fn it_outlasts_a_new_backend_but_not_its_own(t: &Case) -> Result<()> {
    let (client, a, b) = (t.pod(A)?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t.service("web").port(80).affinity(600).backed_by(&[&a])?;
    client.reaches(&web.cluster_ip(80), &[&a])?;
    web.endpoints(&[&a, &b])?;
    t.settle()?;
    client.still_reaches(&web.cluster_ip(80), &[&a])?;
    web.endpoints(&[&a.terminating(), &b])?;
    client.reaches(&web.cluster_ip(80), &[&b])?;
    Ok(())
}

fn the_timeout_reaches_ipvs(t: &Case) -> Result<()> {
    let b = t.backend(B, "b")?;
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .affinity(1234)
        .backed_by(&[&b])?;
    t.node(A).reaches(&web.every_frontend(80).tcp(), &[&b])?;
    let table = t.node(A).run(&["ipvsadm", "--save", "--numeric"])?;
    for target in web.every_frontend(80).targets()? {
        let mut entries = table
            .lines()
            .filter(|line| {
                line.starts_with("-A") && line.contains(&format!(" {} ", target.address))
            })
            .peekable();
        ensure!(
            entries.peek().is_some() && entries.all(|line| line.contains("-p 1234")),
            "{target} lacks the timeout"
        );
    }
    Ok(())
}

fn it_lapses_after_a_short_timeout(t: &Case) -> Result<()> {
    let (client, a, b) = (t.pod(A)?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .named_port("http", Tcp, 80)
        .single_stack("IPv4")
        .affinity(1)
        .backed_by(&[&a, &b])?;
    t.settle()?;
    let mut seen = BTreeSet::new();
    eventually(|| {
        // Any connection would renew it.
        sleep(Duration::from_millis(1500));
        seen.insert(client.tally(&web.cluster_ip(80), 1)?.0.remove(0).backend);
        ensure!(seen.len() == 2, "always answered by {seen:?}");
        Ok(())
    })
}

fn a_ports_frontends_share_it(t: &Case) -> Result<()> {
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t
        .service("web")
        .named_port("http", Tcp, 80)
        .exposed()
        .affinity(600)
        .backed_by(&[&a, &b])?;
    t.settle()?;
    // Another client puts the frontends' schedulers out of step.
    t.outside()?.tally(&web.cluster_ip(80), 1)?;
    let client = t.outside()?;
    for target in web.every_frontend(80).v4().targets()? {
        let both = web
            .cluster_ip(80)
            .v4()
            .targets()?
            .into_iter()
            .chain([target]);
        let names = both
            .map(|target| Ok(client.ask(target, Dial::default())?.backend))
            .collect::<Result<BTreeSet<_>>>()?;
        ensure!(
            names.len() == 1,
            "the ClusterIP and {target} chose {names:?}"
        );
    }
    Ok(())
}

fn sticks(client: &Host, frontend: &Frontend) -> Result<()> {
    in_parallel(frontend.targets()?, |target| {
        let replies = client.tally(&target.into(), 8)?;
        ensure!(
            replies.counts().len() == 1,
            "from {}, {target} was answered by {:?}",
            client.name,
            replies.counts()
        );
        Ok(())
    })?;
    Ok(())
}
