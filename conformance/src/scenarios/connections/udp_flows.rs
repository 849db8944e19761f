//! UDP clients that keep one socket, and so one connection-tracking entry, for ever.

use crate::traffic::Flows;
use crate::traffic::Outcome::{Refused, TimedOut, Unreachable};

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(a_flow_moves_when_its_backend_is_replaced).covers(Mechanism::UdpFlows),
        scenario(a_flow_moves_when_only_the_backends_port_changes),
        scenario(a_flow_stays_while_its_backend_serves),
        scenario(a_flow_older_than_the_service_is_picked_up).covers(Mechanism::UdpFlows),
        scenario(a_flow_is_picked_up_when_the_first_backend_gets_ready),
        scenario(a_flow_ends_with_the_last_backend),
        scenario(a_flow_ends_with_its_service),
    ]
}

fn a_flow_moves_when_its_backend_is_replaced(t: &Case) -> Result<()> {
    let (old, new) = (t.backend(A, "old")?, t.backend(A, "new")?);
    let cluster = t
        .service("cluster")
        .named_port("dns", Udp, 53)
        .exposed()
        .backed_by(&[&old])?;
    let local = t
        .service("local")
        .named_port("dns", Udp, 53)
        .exposed()
        .external_local()
        .backed_by(&[&old])?;
    let frontends = cluster.every_frontend(53).and(&local.every_frontend(53));
    let clients = [&t.outside()?, &t.pod(A)?, t.node(A)];
    let flows = in_parallel(clients, |client| client.open(&frontends))?;
    cluster.endpoints(&[&new])?;
    local.endpoints(&[&new])?;
    flows
        .iter()
        .zip(clients)
        .try_for_each(|(flows, client)| flows.move_to(&new).context(client.name.clone()))
}

fn a_flow_moves_when_only_the_backends_port_changes(t: &Case) -> Result<()> {
    let (client, pod) = (t.pod(A)?, t.pod(B)?);
    let (old, new) = (pod.serve("old", 5353)?, pod.serve("new", 5354)?);
    let dns = t
        .service("dns")
        .named_port("dns", Udp, 53)
        .backed_by(&[&old])?;
    let flows = client.open(&dns.cluster_ip(53))?;
    dns.endpoints(&[&new])?;
    flows.move_to(&new)
}

fn a_flow_stays_while_its_backend_serves(t: &Case) -> Result<()> {
    let (client, old, new) = (t.pod(A)?, t.backend(B, "old")?, t.backend(B, "new")?);
    let dns = t
        .service("dns")
        .named_port("dns", Udp, 53)
        .exposed()
        .backed_by(&[&old])?;
    let flows = client.open(&dns.every_frontend(53))?;
    dns.endpoints(&[&old.terminating(), &new])?;
    client.reaches(&dns.every_frontend(53), &[&new])?;
    t.settle()?;
    flows.still_reach(&old)?;
    dns.endpoints(&[&old.terminated(), &new])?;
    flows.move_to(&new)
}

fn a_flow_older_than_the_service_is_picked_up(t: &Case) -> Result<()> {
    let (b, cluster_ips, balancer) = (t.backend(B, "b")?, t.cluster_ips(), t.routed_ips(A));
    let frontends = cluster_ips
        .port(53)
        .and(&balancer.port(53))
        .and(&A.ips().port(30_053))
        .udp();
    // Connections are tracked only once some rule needs it.
    t.settle()?;
    let clients = [&t.outside()?, &t.pod(A)?, t.node(A)];
    let flows = in_parallel(clients, |client| unanswered(client, &frontends))?;
    let ports = json!([{ "name": "dns", "protocol": "UDP", "port": 53, "nodePort": 30_053 }]);
    t.service("dns")
        .set("ports", ports)
        .cluster_ips(cluster_ips)
        .load_balancer(balancer)
        .backed_by(&[&b])?;
    flows
        .iter()
        .zip(clients)
        .try_for_each(|(flows, client)| flows.move_to(&b).context(client.name.clone()))
}

fn a_flow_is_picked_up_when_the_first_backend_gets_ready(t: &Case) -> Result<()> {
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let dns = t
        .service("dns")
        .named_port("dns", Udp, 53)
        .exposed()
        .backed_by(&[&b.not_ready()])?;
    client.is_refused(&dns.every_frontend(53))?;
    let flows = unanswered(&client, &dns.every_frontend(53))?;
    dns.endpoints(&[&b])?;
    flows.move_to(&b)
}

fn a_flow_ends_with_the_last_backend(t: &Case) -> Result<()> {
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let dns = t
        .service("dns")
        .named_port("dns", Udp, 53)
        .exposed()
        .backed_by(&[&b])?;
    let flows = client.open(&dns.every_frontend(53))?;
    dns.endpoints(&[])?;
    flows.are_refused()
}

fn a_flow_ends_with_its_service(t: &Case) -> Result<()> {
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let dns = t
        .service("dns")
        .named_port("dns", Udp, 53)
        .exposed()
        .backed_by(&[&b])?;
    let flows = client.open(&dns.every_frontend(53))?;
    dns.delete()?;
    flows.are_not_served()
}

/// Flows that have sent a datagram and got nothing back.
fn unanswered(client: &Host, frontend: &Frontend) -> Result<Flows> {
    let flows = in_parallel(frontend.targets()?, |target| {
        let flow = client.connect(target, Dial::within(Duration::from_millis(200)))?;
        let answer = flow.ask();
        ensure!(
            matches!(answer, Err(Refused | TimedOut | Unreachable)),
            "{target} already gives {answer:?}"
        );
        Ok(flow)
    })?;
    Ok(Flows(flows))
}
