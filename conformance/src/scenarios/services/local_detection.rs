//! How a proxy tells pods from other clients (`detectLocalMode`).
//!
//! A client taken for a pod keeps its address on a ClusterIP, and gets every backend under
//! external policy Local.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(by_cluster_cidr_every_pod_counts),
        scenario(by_node_cidr_only_this_nodes_pods_count).own_world(),
        scenario(by_bridge_only_its_pods_count).own_world(),
        scenario(by_interface_prefix_only_its_pods_count).own_world(),
        scenario(with_no_cidr_nobody_is_a_pod_and_nobody_is_masqueraded).own_world(),
    ]
}

fn by_cluster_cidr_every_pod_counts(t: &Case) -> Result<()> {
    let seen = Seen::new(t)?;
    seen.as_pod(&t.pod(A)?)?;
    seen.as_pod(&visitor(t)?)?;
    seen.as_stranger(&t.outside()?)
}

fn by_node_cidr_only_this_nodes_pods_count(t: &Case) -> Result<()> {
    only_local_pods_count(t, &["--detect-local-mode=NodeCIDR"])
}

fn by_bridge_only_its_pods_count(t: &Case) -> Result<()> {
    only_local_pods_count(
        t,
        &[
            "--detect-local-mode=BridgeInterface",
            "--pod-bridge-interface=cni0",
        ],
    )
}

fn by_interface_prefix_only_its_pods_count(t: &Case) -> Result<()> {
    only_local_pods_count(
        t,
        &[
            "--detect-local-mode=InterfaceNamePrefix",
            "--pod-interface-name-prefix=cn",
        ],
    )
}

fn with_no_cidr_nobody_is_a_pod_and_nobody_is_masqueraded(t: &Case) -> Result<()> {
    t.proxy(A).without("--cluster-cidr").start()?;
    let (seen, pod, outside) = (Seen::new(t)?, t.pod(A)?, t.outside()?);
    let (web, Seen { a, b, .. }) = (&seen.service, &seen);
    pod.reaches(&web.node_port(A, 80), &[a])?;
    pod.reaches(&web.cluster_ip(80), &[a, b])?.seen_from(&pod)?;
    t.node(A).reaches(&web.every_frontend(80), &[a, b])?;

    let near = t.service("near").port(80).backed_by(&[a])?;
    outside
        .reaches(&near.cluster_ip(80), &[a])?
        .seen_from(&outside)
}

fn only_local_pods_count(t: &Case, flags: &[&str]) -> Result<()> {
    t.proxy(A).flags(flags).start()?;
    let seen = Seen::new(t)?;
    seen.as_pod(&t.pod(A)?)?;
    seen.as_stranger(&visitor(t)?)
}

/// A pod of a third node: its address is in the cluster's range, and it arrives by the LAN.
fn visitor(t: &Case) -> Result<Host> {
    let mut host = t.outside()?;
    let ips = Range::new([10, 244, 48, 0], 20, [0xfd00, 0x244, 3], 64).nth(2);
    host.add_addresses("eth0", ips, ips.range())?;
    t.node(A).route(ips.range(), host.ips)?;
    // Replies must return through the node that translated the request.
    t.node(B).route(ips.range(), A.ips())?;
    let (a, Pair { v4, v6 }) = (A.ips(), ips);
    host.sh(&format!(
        "ip route replace {} via {} src {v4}; ip route replace {} via {} src {v6}
         ip route add {} dev eth0 src {v4}; ip route add {} dev eth0 src {v6}; ip route add {} via {}; ip route add {} via {}",
        SERVICE_CIDR.v4, a.v4, SERVICE_CIDR.v6, a.v6, a.v4, a.v6, CLUSTER_CIDR.v4, a.v4, CLUSTER_CIDR.v6, a.v6,
    ))?;
    (host.ips, host.name) = (ips, "a pod of a third node".to_owned());
    Ok(host)
}

/// A Service that shows how node A sees a client.
struct Seen<'a> {
    service: Service<'a>,
    a: Backend,
    b: Backend,
}

impl<'a> Seen<'a> {
    fn new(t: &'a Case) -> Result<Self> {
        let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
        let service = t
            .service("web")
            .port(80)
            .node_port()
            .external_local()
            .backed_by(&[&a, &b])?;
        Ok(Self { service, a, b })
    }

    fn as_pod(&self, client: &Host) -> Result<()> {
        client
            .reaches(&self.service.every_frontend(80), &[&self.a, &self.b])?
            .seen_from(client)
    }

    fn as_stranger(&self, client: &Host) -> Result<()> {
        client
            .reaches(&self.service.cluster_ip(80), &[&self.a, &self.b])?
            .masqueraded_by(A)?;
        client
            .reaches(&self.service.node_port(A, 80), &[&self.a])?
            .seen_from(client)
    }
}
