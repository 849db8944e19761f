//! Other clusters of a cluster set: each a pod network behind a router on the LAN.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};

use anyhow::Result;

use crate::net::{EVERYWHERE, Host, Network, Node, Pair, Range};
use crate::traffic::Backend;

pub struct Member {
    pub name: String,
    /// Its pods' and Services' addresses, which both nodes route to it.
    pub range: Range,
    router: Host,
    serial: AtomicU32,
}

impl Network {
    /// A new member cluster with a range of its own. It has routes back to our pods.
    pub fn member(&self, name: &str) -> Result<Member> {
        static NEXT: AtomicU8 = AtomicU8::new(0);
        let n = NEXT.fetch_add(1, Ordering::Relaxed);
        self.member_in(
            name,
            Range::new([10, 100, n, 0], 24, [0xfd00, 0x100, n as u16], 64),
        )
    }

    /// A member whose pods are numbered from the second address of `range`.
    pub fn member_in(&self, name: &str, range: Range) -> Result<Member> {
        let router = self.outside()?;
        router.enable_forwarding()?;
        router.filter_bridges(false)?;
        router.add_bridge("cni0", range.nth(1), range)?;
        self.route_to_pods(&router)?;
        for node in Node::ALL {
            self.node(node).route(range, router.ips)?;
        }
        Ok(Member {
            name: name.to_owned(),
            range,
            router,
            serial: AtomicU32::new(2),
        })
    }
}

impl Member {
    /// A new pod of this cluster that serves on `port`.
    pub fn backend(&self, name: &str, port: u16) -> Result<Backend> {
        let n = self.serial.fetch_add(1, Ordering::Relaxed);
        let pod = Host::new(&format!("a pod of {}", self.name), self.range.nth(n))?;
        self.router
            .plug("cni0", &format!("veth{n}"), &pod, self.range)?;
        pod.route(EVERYWHERE, self.range.nth(1))?;
        let node = format!("{}-node", self.name);
        Ok(pod.serve(name, port)?.listed_with("nodeName", node.into()))
    }

    /// A ClusterIP of this cluster that leads to `backend`, as a slice would list it. The router
    /// stands in for the cluster's own service proxy.
    pub fn cluster_ip(&self, port: u16, backend: &Backend) -> Result<Backend> {
        let n = self.serial.fetch_add(1, Ordering::Relaxed);
        let (ips, pod, target) = (self.range.nth(n), backend.host.ips, backend.port);
        let matched = format!("meta l4proto {{ tcp, udp, sctp }} th dport {port}");
        let rules = format!(
            "table inet service{n} {{ chain prerouting {{ type nat hook prerouting priority dstnat;
                ip daddr {} {matched} dnat ip to {}:{target};
                ip6 daddr {} {matched} dnat ip6 to [{}]:{target}; }}; }}",
            ips.v4, pod.v4, ips.v6, pod.v6
        );
        self.router.run(&["nft", &rules])?;
        Ok(backend.behind(ips, port))
    }

    /// Breaks the data path in silence: the router drops every packet, and the pods stay up.
    pub fn cut(&self) -> Result<()> {
        self.router.sysctls(&[
            ("net.ipv4.ip_forward", "0"),
            ("net.ipv6.conf.all.forwarding", "0"),
        ])
    }

    pub fn restore(&self) -> Result<()> {
        self.router.enable_forwarding()
    }
}

impl Backend {
    /// The same server, listed by the ClusterIP and port that lead to it.
    pub fn behind(&self, ips: Pair, port: u16) -> Self {
        let mut listed = self.listed_with("nodeName", serde_json::Value::Null);
        (listed.host.ips, listed.port) = (ips, port);
        listed
    }
}
