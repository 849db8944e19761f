//! Stopping, starting again and cleaning up.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(a_restart_drops_no_connection)
            .covers(Mechanism::Adoption)
            .own_world(),
        scenario(an_unchanged_restart_writes_nothing_to_the_kernel)
            .covers(Mechanism::Adoption)
            .own_world()
            .portway_only()
            .ipvs_only(),
        scenario(an_unchanged_restart_writes_nothing_to_the_kernel)
            .own_world()
            .on_nftables(),
        scenario(changes_made_while_stopped_take_effect).own_world(),
        scenario(the_proxy_catches_up_after_an_api_outage).own_world(),
        scenario(nothing_is_removed_before_the_first_complete_lists)
            .own_world()
            .portway_only(),
        scenario(ownership_survives_a_restart_without_our_table)
            .covers(Mechanism::Adoption)
            .own_world()
            .portway_only()
            .ipvs_only(),
        scenario(cleanup_removes_ours_and_only_ours)
            .covers(Mechanism::Cleanup)
            .own_world()
            .portway_only()
            .ipvs_only(),
        scenario(cleanup_removes_ours_and_only_ours)
            .own_world()
            .on_nftables(),
    ]
}

fn a_restart_drops_no_connection(t: &Case) -> Result<()> {
    let proxy = t.proxy(A);
    let first = proxy.start()?;
    let (client, a, b) = (t.outside()?, t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t.service("web").port(80).exposed().backed_by(&[&b])?;
    let flows = client.open(&web.every_frontend(80))?;
    // A flow that was scheduled anew could now change backends.
    web.endpoints(&[&a, &b])?;
    client.reaches(&web.every_frontend(80), &[&a, &b])?;

    let load = client.load(&web.every_frontend(80))?;
    first.stop()?;
    flows.still_reach(&b)?;
    client.still_reaches(&web.cluster_ip(80), &[&a, &b])?;
    proxy.start()?;
    t.settle()?;
    load.lost_nothing()?;
    flows.still_reach(&b)
}

fn an_unchanged_restart_writes_nothing_to_the_kernel(t: &Case) -> Result<()> {
    let (client, a, b, outside) = (
        t.pod(A)?,
        t.backend(A, "a")?,
        t.backend(B, "b")?,
        t.outside()?.serve("outside", 80)?,
    );
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .source_ranges(&[LAN, CLUSTER_CIDR])
        .affinity(60)
        .backed_by(&[&a])?;
    t.service("local")
        .port(80)
        .exposed()
        .external_local()
        .internal_local()
        .backed_by(&[&a, &b, &outside.terminating()])?;
    t.service("annotated")
        .port(80)
        .annotate("vip", t.vips())
        .annotate("backends", outside.addresses())
        .apply()?;
    t.service("empty").port(80).exposed().apply()?;

    let (proxy, writes) = (t.proxy(A), t.node(A).watch_writes()?);
    let first = proxy.start()?;
    first.is_ready()?;
    let flows = client.open(&web.every_frontend(80))?;
    first.stop()?;
    let seen = writes.take()?.join(" ");
    let kinds = ["nftables", "IPVS", "rtnetlink"];
    ensure!(
        kinds[..if t.kind.uses_ipvs() { 3 } else { 1 }]
            .iter()
            .all(|kind| seen.contains(kind)),
        "the first start showed only: {seen}"
    );

    proxy.start()?.is_ready()?;
    flows.still_reach(&a)?;
    let seen = writes.take()?;
    ensure!(seen.is_empty(), "the restart wrote {seen:?}");
    Ok(())
}

fn changes_made_while_stopped_take_effect(t: &Case) -> Result<()> {
    let proxy = t.proxy(A);
    let first = proxy.start()?;
    let (client, old, new) = (t.outside()?, t.backend(A, "old")?, t.backend(B, "new")?);
    let kept = t.service("kept").port(80).backed_by(&[&old])?;
    let deleted = t.service("deleted").port(80).exposed().backed_by(&[&old])?;
    client.reaches(&deleted.every_frontend(80), &[&old])?;
    let datagrams = client.open(&kept.cluster_ip(80).udp())?;

    first.kill();
    deleted.delete()?;
    kept.endpoints(&[&new])?;
    proxy.start()?;
    client.reaches(&kept.cluster_ip(80), &[&new])?;
    datagrams.move_to(&new)?;
    client.is_not_served(&deleted.every_frontend(80))
}

fn the_proxy_catches_up_after_an_api_outage(t: &Case) -> Result<()> {
    t.proxy(A)
        .env("PORTWAY_TEST_API_LONGEST_RETRY", "1s")
        .start()?;
    let (client, old, new) = (t.pod(A)?, t.backend(A, "old")?, t.backend(B, "new")?);
    let web = t.service("web").port(80).backed_by(&[&old])?;
    client.reaches(&web.cluster_ip(80), &[&old])?;
    t.cut_api();
    web.endpoints(&[&new])?;
    client.still_reaches(&web.cluster_ip(80), &[&old])?;
    t.restore_api()?;
    client.reaches(&web.cluster_ip(80), &[&new])?;
    Ok(())
}

fn nothing_is_removed_before_the_first_complete_lists(t: &Case) -> Result<()> {
    let proxy = t.proxy(A).env("PORTWAY_TEST_API_LONGEST_RETRY", "1s");
    let first = proxy.start()?;
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web").port(80).node_port().backed_by(&[&b])?;
    client.reaches(&web.every_frontend(80), &[&b])?;
    first.stop()?;

    t.cut_api();
    let load = client.load(&web.every_frontend(80))?;
    let second = proxy.start()?;
    eventually(|| t.node(A).http_get((Pair::LOOPBACK.v4, 10256), "/livez"))?;
    throughout(Duration::from_secs(2), || {
        client.tally(&web.cluster_ip(80), 1)
    })?;
    t.restore_api()?;
    second.is_ready()?;
    load.lost_nothing().map(drop)
}

fn ownership_survives_a_restart_without_our_table(t: &Case) -> Result<()> {
    let foreign = Foreign::install(t)?;
    let proxy = t.proxy(A);
    let first = proxy.start()?;
    let (client, b) = (t.outside()?, t.backend(B, "b")?);
    let kept = t.service("kept").port(80).exposed().backed_by(&[&b])?;
    let deleted = t.service("deleted").port(80).exposed().backed_by(&[&b])?;
    t.settle()?;
    t.node(A)
        .virtual_server(deleted.node_port(A, 80).targets()?[0])?;

    first.kill();
    t.node(A).run(&["nft", "delete table inet portway"])?;
    deleted.delete()?;
    proxy.start()?;
    client.reaches(&kept.every_frontend(80), &[&b])?;
    eventually(|| {
        let routes = t
            .node(A)
            .sh("ip -4 route show table all; ip -6 route show table all")?;
        for target in deleted.every_frontend(80).targets()? {
            let ip = target.address.ip();
            ensure!(
                !t.node(A).has_virtual_server(target)?,
                "{target} is still a virtual server"
            );
            ensure!(
                A.ips().contains(ip) || !routes.contains(&format!("local {ip} ")),
                "{ip} still has a route"
            );
        }
        Ok(())
    })?;
    foreign.is_intact(t)
}

fn cleanup_removes_ours_and_only_ours(t: &Case) -> Result<()> {
    let (client, a) = (t.outside()?, t.backend(A, "a")?);
    let foreign = Foreign::install(t)?;
    let before = settled_state(t)?;
    let proxy = t.proxy(A).start()?;
    let web = t
        .service("web")
        .port(80)
        .exposed()
        .external_local()
        .internal_local()
        .annotate("vip", t.vips())
        .backed_by(&[&a])?;
    client.reaches(&web.every_frontend(80), &[&a])?;
    proxy.stop()?;

    // The second run finds nothing, which is no error.
    for _ in 0..2 {
        t.node(A).run(&["portway", "cleanup"])?;
        let after = settled_state(t)?;
        let left: Vec<_> = after.iter().filter(|line| !before.contains(line)).collect();
        let lost: Vec<_> = before.iter().filter(|line| !after.contains(line)).collect();
        ensure!(
            left.is_empty() && lost.is_empty(),
            "cleanup left {left:#?} and removed {lost:#?}"
        );
    }
    foreign.is_intact(t)
}

/// Node A's kernel state, less what changes by itself.
fn settled_state(t: &Case) -> Result<Vec<String>> {
    let state = t.node(A).kernel_state()?;
    let steady = |line: &&str| {
        !["fe80:", "cni0", "Masq"]
            .iter()
            .any(|word| line.contains(word))
    };
    Ok(state.lines().filter(steady).map(str::to_owned).collect())
}

/// What another program keeps on node A: a virtual server on the node's own address and one on an
/// address of its own, with a local route, a routing rule and a table.
struct Foreign {
    frontend: Frontend,
    server: Backend,
}

impl Foreign {
    fn install(t: &Case) -> Result<Self> {
        let (server, vip, node) = (t.backend(A, "foreign")?, t.vips().v4, A.ips().v4);
        let real = server.host.ips.v4;
        t.node(A).sh(&format!(
            "ip route add local {vip} dev lo table local
             ip rule add pref 500 fwmark 0x10 lookup 50
             nft add table inet foreign
             for frontend in {vip}:30099 {node}:30099; do ipvsadm -A -t $frontend -s rr; ipvsadm -a -t $frontend -r {real}:8080 -m; done"
        ))?;
        Ok(Self {
            frontend: Frontend::new([vip, node], 30_099).tcp(),
            server,
        })
    }

    fn is_intact(&self, t: &Case) -> Result<()> {
        t.outside()?.reaches(&self.frontend, &[&self.server])?;
        t.node(A)
            .sh("nft list table inet foreign; ip rule | grep 'lookup 50'")
            .map(drop)
    }
}
