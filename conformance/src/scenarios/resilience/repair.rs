//! Another program changes what portway wrote.

use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::Signal;
use nix::sys::socket::{MsgFlags, NetlinkAddr, bind, recv};
use socket2::{Domain, Socket, Type};

use super::faults::programmed;
use crate::scenarios::prelude::*;
use crate::support::wait::timeout;
use crate::traffic::Flows;
use crate::world::Proxy;

pub fn scenarios() -> Vec<Scenario> {
    [
        scenario(what_another_program_removes_is_put_back).covers(Mechanism::Repair),
        scenario(flows_that_began_before_a_repair_recover),
        scenario(a_repair_spares_a_flow_whose_answer_is_on_its_way).whatever_the_path(),
        scenario(an_idle_proxy_notices_a_flush_of_many_virtual_servers).ipvs_only(),
        scenario(edits_amid_large_writes_are_put_back),
    ]
    .map(|scenario| scenario.own_world().portway_only())
    .into()
}

/// With so long a period, only a notification or the IPVS poll can find damage.
const NO_PERIODIC_SYNC: [&str; 2] = ["--ipvs-sync-period=1h", "--iptables-sync-period=1h"];

/// A node with one Service, and the ways to break it.
struct Victim {
    proxy: Proxy,
    client: Host,
    backend: Backend,
    frontends: Frontend,
    faults: Vec<InjectedFault>,
}

struct InjectedFault {
    command: String,
    cost: Cost,
}

/// What may fail if it begins before the repair.
#[derive(Clone, Copy, PartialEq)]
enum Cost {
    Nothing,
    Connections,
    /// UDP too.
    Flows,
}

impl Victim {
    fn new(t: &Case, protocol: Protocol) -> Result<Self> {
        let proxy = t.proxy(A).flags(&NO_PERIODIC_SYNC).start()?;
        let (client, backend) = (t.outside()?, t.backend(B, "b")?);
        let web = (t.service("web").named_port("", protocol, 80))
            .exposed()
            .backed_by(&[&backend])?;
        let frontends = web.every_frontend(80);
        client.reaches(&frontends, &[&backend])?;
        proxy.is_ready()?;

        let (vip, real) = (web.cluster_ips()[0], backend.host.ips.v4);
        let fault = |cost, command: &str| InjectedFault {
            command: command.to_owned(),
            cost,
        };
        let mut faults = vec![
            fault(Cost::Flows, "nft flush ruleset"),
            fault(Cost::Flows, "nft flush set inet portway fronts4"),
            fault(Cost::Flows, "nft flush chain inet portway postrouting"),
            fault(
                Cost::Nothing,
                &format!("nft add element inet portway dropped4 {{ {vip} . tcp . 80 }}"),
            ),
        ];
        faults.extend(match t.kind.uses_ipvs() {
            true => vec![
                fault(
                    Cost::Flows,
                    &format!("ip route del local {vip} table local"),
                ),
                fault(Cost::Flows, "ip rule del pref 90"),
                // The routes go with it.
                fault(Cost::Flows, "ip link del kube-ipvs0"),
                fault(Cost::Flows, "ip link set kube-ipvs0 down"),
                fault(Cost::Flows, "ipvsadm -C"),
                fault(
                    Cost::Connections,
                    &format!("ipvsadm -e -t {vip}:80 -r {real}:8080 -m -w 0"),
                ),
            ],
            false => vec![fault(
                Cost::Flows,
                "nft flush chain inet portway prerouting",
            )],
        });
        Ok(Self {
            proxy,
            client,
            backend,
            frontends,
            faults,
        })
    }

    /// Requires that what `damage` does is counted, and put right for new connections.
    fn mends<T>(&self, t: &Case, damage: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = is_repaired(t.node(A), damage)?;
        self.client.reaches(&self.frontends, &[&self.backend])?;
        Ok(outcome)
    }
}

/// Does `damage`, and waits until a repair is counted.
fn is_repaired<T>(node: &Host, damage: impl FnOnce() -> Result<T>) -> Result<T> {
    let repairs = || node.metric("portway_repairs_total");
    let (before, outcome) = (repairs()?, damage()?);
    eventually(|| {
        ensure!(repairs()? > before, "no repair was counted");
        Ok(())
    })?;
    Ok(outcome)
}

fn what_another_program_removes_is_put_back(t: &Case) -> Result<()> {
    let victim = Victim::new(t, Tcp)?;
    let (client, frontends) = (&victim.client, &victim.frontends);
    let before = programmed(t)?;
    let suffer = |fault: &InjectedFault| {
        let load = client.load(frontends)?;
        load.has_gone_round(1)?;
        victim.mends(t, || t.node(A).sh(&fault.command))?;
        // Only those that began before the repair may fail, and this one begins after it.
        let after = client.load(frontends)?;
        let (replies, failures) = load.finish()?;
        let (failed, all) = (failures.len(), failures.len() + replies.0.len());
        let command = &fault.command;
        println!("        `{command}` failed {failed} of {all} connections");
        ensure!(failed == 0 || fault.cost != Cost::Nothing, "{failures:?}");
        after.has_gone_round(1)?;
        after.lost_nothing()
    };
    for fault in &victim.faults {
        suffer(fault).with_context(|| format!("after {}", fault.command))?;
    }
    eventually(|| {
        (programmed(t)? == before)
            .then_some(())
            .context("the repairs changed the node")
    })
}

/// conntrack remembers what became of a flow's first packet for as long as the client keeps sending.
fn flows_that_began_before_a_repair_recover(t: &Case) -> Result<()> {
    let victim = Victim::new(t, Udp)?;
    // As on a real node, something else keeps conntrack on when our table is gone.
    let other_program = "nft 'table inet cni { chain c { type filter hook forward priority 0; ct state new counter; }; }'";
    let begin = |target| {
        let flow = (victim.client).connect(target, Dial::within(Duration::from_millis(50)))?;
        let _ = flow.ask();
        Ok(flow)
    };
    for InjectedFault { command, .. } in victim
        .faults
        .iter()
        .filter(|fault| fault.cost == Cost::Flows)
    {
        let flows = victim.mends(t, || {
            victim.proxy.signal(Signal::SIGSTOP)?;
            t.node(A).sh(&format!("{command}; {other_program}"))?;
            let flows = in_parallel(victim.frontends.targets()?, begin)?;
            victim.proxy.signal(Signal::SIGCONT)?;
            Ok(Flows(flows))
        });
        (flows.and_then(|flows| flows.move_to(&victim.backend)))
            .with_context(|| format!("after {command}"))?;
    }
    Ok(())
}

/// Until its answer comes, it looks like a flow that the damage left without masquerading.
fn a_repair_spares_a_flow_whose_answer_is_on_its_way(t: &Case) -> Result<()> {
    let (node, client, pod) = (t.node(A), t.pod(A)?, t.pod(B)?);
    let server = pod.enter(|| UdpSocket::bind((pod.ips.v4, 8080)))?;
    server.set_read_timeout(Some(Dial::default().timeout))?;
    let web = t
        .service("web")
        .single_stack("IPv4")
        .named_port("", Udp, 80);
    let web = web.backed_by(&[&Backend::elsewhere(&pod, 8080)])?;
    t.proxy(A).start()?.is_ready()?;
    let ask = || {
        let socket = client.enter(|| UdpSocket::bind((client.ips.v4, 0)))?;
        socket.send_to(b"?", (web.cluster_ips()[0], 80))?;
        anyhow::Ok((server.recv_from(&mut [0])?.1, socket))
    };
    let is_tracked = |port: u16| {
        let entries = node.sh(&format!("conntrack -L -p udp --sport {port}"))?;
        anyhow::Ok(!entries.trim().is_empty())
    };
    let listings = || node.metric("kubeproxy_conntrack_reconciler_sync_duration_seconds_count");
    // An attempt fails if the answer takes over a second.
    eventually(|| {
        let ((answered, _first), (silent, _second), before) = (ask()?, ask()?, listings()?);
        node.sh("nft add element inet portway dropped4 { 192.0.2.1 . tcp . 1 }")?;
        // One of TCP flows, and one of UDP.
        eventually(|| {
            (listings()? >= before + 2.0)
                .then_some(())
                .context("no conntrack cleanup")
        })?;
        server.send_to(b"!", answered)?;
        eventually(|| {
            (!is_tracked(silent.port())?)
                .then_some(())
                .context("the silent flow stays")
        })?;
        ensure!(
            is_tracked(answered.port())?,
            "the answered flow was deleted"
        );
        Ok(())
    })
}

/// IPVS announces nothing, and no sync is due, so only the proxy's poll can find it.
fn an_idle_proxy_notices_a_flush_of_many_virtual_servers(t: &Case) -> Result<()> {
    let (node, client, b) = (t.node(A), t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web");
    let web = (50..=81).fold(web, |spec, n| spec.named_port(&format!("p{n}"), Tcp, n));
    let web = web.backed_by(&[&b])?;
    t.proxy(A).flags(&NO_PERIODIC_SYNC).start()?.is_ready()?;
    let frontends = web.cluster_ip(50).and(&web.cluster_ip(81));
    client.reaches(&frontends, &[&b])?;
    is_repaired(node, || node.run(&["ipvsadm", "-C"]))?;
    client.reaches(&frontends, &[&b]).map(drop)
}

/// The notification of the edit comes among thousands about portway's own writes.
fn edits_amid_large_writes_are_put_back(t: &Case) -> Result<()> {
    let (node, client, b) = (t.node(A), t.pod(A)?, t.backend(B, "b")?);
    let proxy = t.proxy(A).flags(&NO_PERIODIC_SYNC).start()?;
    let web = t.service("web").named_port("", Tcp, 80).backed_by(&[&b])?;
    proxy.is_ready()?;
    let large = t.service("large").single_stack("IPv4");
    let large = (1..=40).fold(large, |spec, n| spec.named_port(&format!("p{n}"), Tcp, n));
    client.reaches(&web.cluster_ip(80), &[&b])?;

    let set = if t.kind.uses_ipvs() {
        "set inet portway fronts4"
    } else {
        "map inet portway pick4"
    };
    // The first write also makes chains; the second has only elements.
    for first in [250, 500] {
        let backends = (first..first + 250).map(|port| format!("{}:{port}", LAN.nth(900).v4));
        let backends = Vec::from_iter(backends).join(",");
        is_repaired(node, || {
            let notifications = node.enter(nftables_notifications)?;
            large.clone().annotate("backends", backends).apply()?;
            match recv(notifications.as_raw_fd(), &mut [0], MsgFlags::empty()) {
                // A full queue is news of the write too.
                Ok(_) | Err(Errno::ENOBUFS) => node.run(&["nft", "flush", set]),
                Err(error) => bail!("waiting for the large write: {error}"),
            }
        })?;
        client.reaches(&web.cluster_ip(80), &[&b])?;
    }
    proxy.logs(&["repairing"]).map(drop)
}

/// A socket that hears of each change to any nftables table.
fn nftables_notifications() -> Result<Socket> {
    let (domain, protocol) = (
        Domain::from(libc::AF_NETLINK),
        libc::NETLINK_NETFILTER.into(),
    );
    let socket = Socket::new(domain, Type::RAW, Some(protocol))?;
    let groups = 1 << (libc::NFNLGRP_NFTABLES - 1);
    bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
    socket.set_read_timeout(Some(timeout()))?;
    Ok(socket)
}
