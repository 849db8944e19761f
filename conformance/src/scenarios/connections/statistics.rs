//! IPVS's own counts, which least-connection scheduling and dashboards rely on.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(open_connections_are_counted_on_every_frontend)
            .covers(Mechanism::Statistics)
            .ipvs_only(),
        scenario(bytes_are_counted_both_ways_on_every_frontend)
            .covers(Mechanism::Statistics)
            .ipvs_only(),
        scenario(least_connection_avoids_the_busy_backend_on_every_frontend)
            .own_world()
            .ipvs_only(),
    ]
}

const PAYLOAD: usize = 1000;

fn open_connections_are_counted_on_every_frontend(t: &Case) -> Result<()> {
    let a = t.backend(A, "a")?;
    for (client, web) in clients_and_services(t, &a)? {
        let frontend = web.every_frontend(80).tcp();
        let flows = [client.open(&frontend)?, client.open(&frontend)?];
        has_active(t, &frontend, 2).context(client.name.clone())?;
        // One closes in order and one by reset, as the client of a crashed process does.
        for flow in &flows[0].0 {
            flow.socket.set_linger(Some(Duration::ZERO))?;
        }
        drop(flows);
        has_active(t, &frontend, 0).context(client.name.clone())?;
    }
    Ok(())
}

fn bytes_are_counted_both_ways_on_every_frontend(t: &Case) -> Result<()> {
    let a = t.backend(A, "a")?;
    for (client, web) in clients_and_services(t, &a)? {
        let flows = client.open(&web.every_frontend(80))?;
        flows.carry(PAYLOAD, PAYLOAD)?;
        // The kernel sums its counters every two seconds.
        eventually(|| {
            let table = t.node(A).run(&["ipvsadm", "-Ln", "--stats", "--exact"])?;
            web.every_frontend(80)
                .targets()?
                .into_iter()
                .try_for_each(|target| {
                    let (inbound, outbound) = bytes(&table, target)
                        .with_context(|| format!("no statistics for {target}"))?;
                    ensure!(
                        inbound.min(outbound) >= PAYLOAD,
                        "from {}, {target} counted {inbound} bytes in and {outbound} out",
                        client.name
                    );
                    Ok(())
                })
        })?;
    }
    Ok(())
}

fn least_connection_avoids_the_busy_backend_on_every_frontend(t: &Case) -> Result<()> {
    t.proxy(A).flags(&["--ipvs-scheduler=lc"]).start()?;
    let (client, busy, idle) = (t.outside()?, t.backend(A, "busy")?, t.backend(B, "idle")?);
    let web = t
        .service("web")
        .named_port("http", Tcp, 80)
        .exposed()
        .backed_by(&[&busy])?;
    let frontend = web.every_frontend(80);
    let _held = [
        client.open(&frontend)?,
        client.open(&frontend)?,
        client.open(&frontend)?,
    ];
    web.endpoints(&[&busy, &idle])?;
    client.reaches(&frontend, &[&idle])?;
    Ok(())
}

/// A Service per client, so that counts start at zero. Under policy Local, pods and the node use
/// the ClusterIP's virtual server, so only the outside host is judged there.
fn clients_and_services<'a>(t: &'a Case, backend: &Backend) -> Result<Vec<(Host, Service<'a>)>> {
    let service = |name| t.service(name).port(80).exposed();
    let services = vec![
        (t.outside()?, service("outside").backed_by(&[backend])?),
        (
            t.outside()?,
            service("local").external_local().backed_by(&[backend])?,
        ),
        (t.pod(A)?, service("pod").backed_by(&[backend])?),
        (t.node(A).clone(), service("node").backed_by(&[backend])?),
    ];
    t.settle()?;
    Ok(services)
}

fn has_active(t: &Case, frontend: &Frontend, expected: u32) -> Result<()> {
    eventually(|| {
        for target in frontend.targets()? {
            let active: u32 = t
                .node(A)
                .virtual_server(target)?
                .real_servers
                .iter()
                .map(|server| server.active)
                .sum();
            ensure!(
                active == expected,
                "{target} counts {active} open connections, not {expected}"
            );
        }
        Ok(())
    })
}

fn bytes(table: &str, target: Target) -> Option<(usize, usize)> {
    table.lines().find_map(
        |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [protocol, address, _, _, _, inbound, outbound]
                if protocol == target.protocol.name() && address.parse() == Ok(target.address) =>
            {
                Some((inbound.parse().ok()?, outbound.parse().ok()?))
            }
            _ => None,
        },
    )
}
