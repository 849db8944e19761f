//! The `portway-ipvs` crate against the real kernel, with `ipvsadm` as the witness.

mod sample;

use std::net::SocketAddr;

use portway_ipvs::{
    Client, Error, Family, Flags, Persistence, Protocol as Transport, RealServer, Request,
    Scheduler, ServiceId, Timeouts, VirtualServer,
};

use self::sample::{SAVED, Table, table};
use crate::scenarios::prelude::*;
use crate::support::wait::block_on;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario(ipvsadm_reads_what_the_client_wrote).covers(Mechanism::NetlinkClient),
        scenario(the_client_reads_what_ipvsadm_wrote).covers(Mechanism::NetlinkClient),
        scenario(a_census_reads_ipv4_and_owns_up_to_the_rest),
        scenario(each_refusal_has_its_name).covers(Mechanism::NetlinkClient),
        scenario(a_missing_capability_is_named),
        scenario(large_batches_and_abandoned_dumps_lose_nothing),
        scenario(counters_follow_real_traffic),
    ];
    all.map(|scenario| scenario.own_world().portway_only().ipvs_only())
        .into()
}

fn connect(host: &Host) -> Result<Client> {
    host.enter(|| block_on(Client::connect()))
}

fn apply(client: &mut Client, requests: &[Request]) -> Result<()> {
    let refused = block_on(client.apply(requests))?;
    ensure!(refused.is_empty(), "refused: {refused:?}");
    Ok(())
}

fn additions(table: &Table) -> Vec<Request> {
    let mut requests = Vec::new();
    for (service, servers) in table {
        requests.push(Request::AddService(*service));
        requests.extend(
            servers
                .iter()
                .map(|server| Request::AddServer(service.id, *server)),
        );
    }
    requests
}

fn is_saved_as(host: &Host, expected: &str) -> Result<()> {
    let sorted = |text: &str| {
        let mut lines: Vec<_> = text
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()).join(" "))
            .collect();
        lines.sort();
        lines
    };
    eventually(|| {
        let saved = host.run(&["ipvsadm", "--save", "-n"])?;
        ensure!(sorted(&saved) == sorted(expected), "ipvsadm has:\n{saved}");
        Ok(())
    })
}

/// Retries, because a change in any other namespace can make a dump skip an entry.
fn is_read_as(client: &mut Client, mut expected: Table) -> Result<()> {
    expected.sort_by_key(|(service, _)| service.id);
    eventually(|| {
        let mut found = Table::new();
        for entry in block_on(client.services())? {
            let servers = block_on(client.servers(entry.service.id))?;
            let mut servers: Vec<_> = servers.iter().map(|entry| entry.server).collect();
            servers.sort_by_key(|server| server.address);
            found.push((entry.service, servers));
        }
        found.sort_by_key(|(service, _)| service.id);
        ensure!(
            found == expected,
            "the client reads {:?}",
            &found[..found.len().min(10)]
        );
        Ok(())
    })
}

fn ipvsadm_reads_what_the_client_wrote(t: &Case) -> Result<()> {
    let (host, table) = (t.outside()?, table()?);
    let mut client = connect(&host)?;
    apply(&mut client, &additions(&table))?;
    is_saved_as(&host, SAVED)?;

    let (web, servers) = &table[0];
    let tagged = VirtualServer {
        scheduler: Scheduler::WLC,
        flags: Flags::from_bits(1 << 30),
        ..*web
    };
    let limited = RealServer {
        weight: 9,
        upper_threshold: 100,
        lower_threshold: 40,
        ..servers[0]
    };
    let mut changes = vec![
        Request::UpdateService(tagged),
        Request::UpdateServer(web.id, limited),
        Request::DeleteServer(web.id, servers[1].address),
        Request::UpdateService(VirtualServer::new(table[1].0.id, Scheduler::RR)),
    ];
    changes.extend(
        table[2..]
            .iter()
            .map(|(service, _)| Request::DeleteService(service.id)),
    );
    apply(&mut client, &changes)?;
    is_saved_as(
        &host,
        "-A -t 192.0.2.1:80 -s wlc\n-a -t 192.0.2.1:80 -r 10.0.0.1:8080 -m -w 9\n\
         -A -u 192.0.2.1:53 -s rr\n-a -u 192.0.2.1:53 -r 10.0.0.2:53 -g -w 1",
    )?;
    let thresholds = host.run(&["ipvsadm", "-Ln", "-t", "192.0.2.1:80", "--thresholds"])?;
    ensure!(
        Vec::from_iter(thresholds.split_whitespace()).ends_with(&["100", "40", "0", "0"]),
        "{thresholds}"
    );
    let stored = block_on(client.service(web.id))?.map(|entry| entry.service);
    ensure!(stored == Some(tagged), "the tag is lost: {stored:?}");

    block_on(client.set_timeouts(Timeouts {
        tcp: 1000,
        tcp_fin: 0,
        udp: 30,
    }))?;
    let timeouts = host.run(&["ipvsadm", "-L", "--timeout"])?;
    ensure!(timeouts.trim().ends_with(" 1000 120 30"), "{timeouts}");
    Ok(())
}

fn the_client_reads_what_ipvsadm_wrote(t: &Case) -> Result<()> {
    let (host, mut table) = (t.outside()?, table()?);
    let rules = t.write("ipvsadm.rules", SAVED.replace("-w 3", "-w 3 -x 50 -y 20"))?;
    (table[0].1[0].upper_threshold, table[0].1[0].lower_threshold) = (50, 20);
    let banner = host.sh(&format!(
        "ipvsadm --restore <{rules}; ipvsadm --set 11 22 33; ipvsadm -Ln"
    ))?;

    let mut client = connect(&host)?;
    is_read_as(&mut client, table)?;
    let timeouts = block_on(client.timeouts())?;
    ensure!(
        timeouts
            == Timeouts {
                tcp: 11,
                tcp_fin: 22,
                udp: 33
            },
        "{timeouts:?}"
    );
    let info = block_on(client.info())?;
    let ((major, minor, patch), size) = (info.version, info.connection_table_size);
    ensure!(
        banner.contains(&format!("version {major}.{minor}.{patch} (size={size})")),
        "{info:?}, but {banner}"
    );
    Ok(())
}

#[expect(deprecated, reason = "it is kept for the programs that use it")]
fn a_census_reads_ipv4_and_owns_up_to_the_rest(t: &Case) -> Result<()> {
    let (host, mut table) = (t.outside()?, table()?);
    (table[0].1[0].upper_threshold, table[0].1[0].lower_threshold) = (50, 20);
    let (mut client, census) = (connect(&host)?, host.enter(portway_ipvs::Census::open)?);
    apply(&mut client, &additions(&table))?;
    ensure!(census.ipv4_services()? == 2);
    for (service, servers) in &table {
        let mut found = census.servers(service.id)?;
        found
            .iter_mut()
            .for_each(|servers| servers.sort_by_key(|server| server.address));
        let expected = (service.id.family() == Family::V4).then_some(servers);
        ensure!(found.as_ref() == expected, "{service:?} has {found:?}");
    }
    host.sh("ipvsadm -a -t 192.0.2.1:80 -r [fd00::9]:80 -i; ipvsadm -D -u 192.0.2.1:53")?;
    ensure!(census.servers(table[0].0.id)?.is_none());
    ensure!(matches!(
        census.servers(table[1].0.id),
        Err(Error::NoSuchService)
    ));
    Ok(())
}

fn each_refusal_has_its_name(t: &Case) -> Result<()> {
    let (host, table) = (t.outside()?, table()?);
    let mut client = connect(&host)?;
    let (web, absent, server) = (table[0].0, table[1].0, table[0].1[0]);
    let scheduler = "nonesuch".parse()?;
    let refused = block_on(client.apply(&[
        Request::AddService(web),
        Request::AddService(web),
        Request::AddService(VirtualServer {
            scheduler,
            ..absent
        }),
        Request::UpdateService(VirtualServer { scheduler, ..web }),
        Request::DeleteService(absent.id),
        Request::AddServer(absent.id, server),
        Request::UpdateServer(web.id, server),
        Request::DeleteServer(web.id, server.address),
        Request::AddServer(
            web.id,
            RealServer {
                lower_threshold: 1,
                ..server
            },
        ),
        Request::AddServer(web.id, server),
        Request::AddServer(web.id, server),
    ]))?;
    ensure!(
        matches!(
            refused[..],
            [
                (1, Error::AlreadyExists),
                (2, Error::UnknownScheduler(_)),
                (3, Error::UnknownScheduler(_)),
                (4, Error::NoSuchService),
                (5, Error::NoSuchService),
                (6, Error::NoSuchServer),
                (7, Error::NoSuchServer),
                (8, Error::InvalidValue),
                (10, Error::AlreadyExists),
            ]
        ),
        "{refused:?}"
    );
    ensure!(block_on(client.service(absent.id))?.is_none());
    ensure!(matches!(
        block_on(client.servers(absent.id)),
        Err(Error::NoSuchService)
    ));
    is_read_as(&mut client, vec![(web, vec![server])])
}

fn a_missing_capability_is_named(t: &Case) -> Result<()> {
    let drop_it = [
        "setpriv",
        "--bounding-set=-net_admin",
        "--inh-caps=-net_admin",
    ];
    let output = t
        .outside()?
        .output(&[&drop_it[..], &["portway", "cleanup", "--dry-run"]].concat())?;
    let named = output.stderr.contains(&Error::PermissionDenied.to_string());
    ensure!(named && output.code != Some(0), "{output:?}");
    Ok(())
}

/// Each dump takes many datagrams, and the refusals far more than a receive buffer.
fn large_batches_and_abandoned_dumps_lose_nothing(t: &Case) -> Result<()> {
    let host = t.outside()?;
    let mut client = connect(&host)?;
    let at = |port| SocketAddr::from(([192, 0, 2, 1], port));
    let service =
        |port| VirtualServer::new(ServiceId::new(Transport::Tcp, at(port)), Scheduler::RR);
    let servers = |count| {
        (1..=count)
            .map(|port| RealServer::nat(at(port), 1))
            .collect()
    };
    let table: Table = (1..=600)
        .map(|port| (service(port), servers(if port == 1 { 600 } else { 2 })))
        .collect();
    let requests = additions(&table);
    apply(&mut client, &requests)?;

    let refused = block_on(client.apply(&requests))?;
    ensure!(
        refused
            .iter()
            .map(|(index, _)| *index)
            .eq(0..requests.len()),
        "{} refusals",
        refused.len()
    );

    // With the task's budget spent, the call yields right after it has asked for the dump.
    let abandoned = block_on(async {
        while tokio::task::coop::has_budget_remaining() {
            tokio::task::coop::consume_budget().await;
        }
        futures::FutureExt::now_or_never(client.services()).is_none()
    });
    ensure!(abandoned, "the dump finished before it could be dropped");
    let first = block_on(client.servers(table[0].0.id))?;
    ensure!(first.len() == 600, "{} real servers", first.len());
    is_read_as(&mut client, table)
}

fn counters_follow_real_traffic(t: &Case) -> Result<()> {
    let (host, backend) = (t.outside()?, t.outside()?.serve("backend", 8080)?);
    let mut client = connect(&host)?;
    let id = ServiceId::new(Transport::Tcp, (host.ips.v4, 80).into());
    let mut service = VirtualServer::new(id, Scheduler::RR);
    service.persistence = Some(Persistence::per_address(600, Family::V4));
    let server = RealServer::nat((backend.host.ips.v4, 8080).into(), 1);
    apply(&mut client, &additions(&vec![(service, vec![server])]))?;

    let flows = host.open(&host.ips.port(80).tcp().v4())?;
    flows.carry(50_000, 20_000)?;
    eventually(|| {
        let total = block_on(client.service(id))?.context("no service")?.stats;
        let entry = block_on(client.servers(id))?[0];
        ensure!((entry.active, entry.persistent) == (1, 1), "{entry:?}");
        ensure!(
            entry.stats.bytes_in > 50_000 && entry.stats.bytes_out > 20_000,
            "{entry:?}"
        );
        let ours = [
            total.connections,
            total.packets_in,
            total.packets_out,
            total.bytes_in,
            total.bytes_out,
        ]
        .map(|count| count.to_string());
        let theirs = host.run(&["ipvsadm", "-Ln", "--stats", "--exact"])?;
        ensure!(
            Vec::from_iter(theirs.split_whitespace())
                .windows(5)
                .any(|row| row == ours),
            "{ours:?}, but {theirs}"
        );
        Ok(())
    })
}
