//! The network of one world.
//!
//! ```text
//!  gateway (.1, API server at .2)    outside hosts
//!     └────────────┬──── LAN ────┬───────┘
//!             node-a (.11)   node-b (.12)
//!              cni0: pods     cni0: pods
//! ```
//!
//! The gateway is every default route and forwards nothing, so a packet that no proxy took is lost.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;

use super::{Host, Pair, Range};

pub const EVERYWHERE: Range = Range::new([0; 4], 0, [0; 3], 0);
pub const LAN: Range = Range::new([172, 18, 0, 0], 16, [0xfd00, 0x18, 0], 64);
pub const CLUSTER_CIDR: Range = Range::new([10, 244, 0, 0], 16, [0xfd00, 0x244, 0], 32);
pub const SERVICE_CIDR: Range = Range::new([10, 96, 0, 0], 16, [0xfd00, 0x96, 0], 112);
pub const VIP_CIDR: Range = Range::new([30, 96, 0, 0], 16, [0xfd00, 0x30, 0], 112);

/// One of the two nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    A,
    B,
}

impl Node {
    pub const ALL: [Self; 2] = [Self::A, Self::B];

    pub fn name(self) -> &'static str {
        ["node-a", "node-b"][self as usize]
    }

    pub fn zone(self) -> &'static str {
        ["zone-a", "zone-b"][self as usize]
    }

    pub fn ips(self) -> Pair {
        LAN.nth(11 + self as u32)
    }

    pub fn pod_cidr(self) -> Range {
        Range::new(
            [10, 244, 16 * (self as u8 + 1), 0],
            20,
            [0xfd00, 0x244, self as u16 + 1],
            64,
        )
    }

    /// The addresses of `cni0`.
    pub fn bridge_ips(self) -> Pair {
        self.pod_cidr().nth(1)
    }

    /// Addresses that no interface holds and that outside hosts route to this node.
    pub fn routed_cidr(self) -> Range {
        Range::new(
            [198, 18 + self as u8, 0, 0],
            16,
            [0x2001, 0xdb8, self as u16 + 1],
            64,
        )
    }

    pub fn other(self) -> Self {
        Self::ALL[1 - self as usize]
    }
}

pub struct Network {
    pub gateway: Host,
    nodes: [Host; 2],
    /// No address is handed out twice, so no scenario meets another's connection state.
    serial: AtomicU32,
    chosen: AtomicU32,
}

impl Network {
    pub fn new() -> Result<Self> {
        let gateway = Host::new("gateway", LAN.nth(1))?;
        gateway.sysctls(&[
            ("net.ipv4.ip_forward", "0"),
            ("net.ipv6.conf.all.forwarding", "0"),
        ])?;
        gateway.filter_bridges(false)?;
        gateway.add_bridge("lan", gateway.ips, LAN)?;
        let nodes = [add_node(&gateway, Node::A)?, add_node(&gateway, Node::B)?];
        Ok(Self {
            gateway,
            nodes,
            serial: AtomicU32::new(2),
            chosen: AtomicU32::new(0),
        })
    }

    fn next(&self) -> u32 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    pub fn node(&self, node: Node) -> &Host {
        &self.nodes[node as usize]
    }

    /// A new pod.
    pub fn pod(&self, node: Node) -> Result<Host> {
        let n = self.next();
        let mut pod = Host::new(&format!("a pod on {}", node.name()), node.pod_cidr().nth(n))?;
        pod.node = Some(node.name());
        let port = format!("veth{n}");
        self.node(node).plug("cni0", &port, &pod, node.pod_cidr())?;
        self.node(node).hairpin(&port)?;
        pod.route(EVERYWHERE, node.bridge_ips())?;
        Ok(pod)
    }

    /// A new host on the LAN. It has no route to pods; it reaches ClusterIPs and VIPs through
    /// node A, and each node's routed addresses through that node.
    pub fn outside(&self) -> Result<Host> {
        let n = self.next();
        let host = Host::new("an outside host", LAN.nth(512 + n))?;
        self.gateway.plug("lan", &format!("out{n}"), &host, LAN)?;
        host.route(SERVICE_CIDR, Node::A.ips())?;
        host.route(VIP_CIDR, Node::A.ips())?;
        for node in Node::ALL {
            host.route(node.routed_cidr(), node.ips())?;
        }
        Ok(host)
    }

    /// Gives an outside host routes to the pods.
    pub fn route_to_pods(&self, host: &Host) -> Result<()> {
        Node::ALL
            .into_iter()
            .try_for_each(|node| host.route(node.pod_cidr(), node.ips()))
    }

    /// Unused addresses for an externalIP or a load balancer, which outside hosts send to `via`.
    pub fn routed_ips(&self, via: Node) -> Pair {
        via.routed_cidr().nth(self.next())
    }

    /// Unused addresses inside `--vip-cidrs`.
    pub fn vips(&self) -> Pair {
        VIP_CIDR.nth(256 + self.next())
    }

    /// Unused ClusterIPs, from the band that the API server leaves for choosing by hand.
    pub fn cluster_ips(&self) -> Pair {
        SERVICE_CIDR.nth(100 + self.chosen.fetch_add(1, Ordering::Relaxed))
    }

    /// Unused addresses on the LAN.
    pub fn lan_ips(&self) -> Pair {
        LAN.nth(512 + self.next())
    }

    /// A port that nothing in this world uses, for listening on a node.
    pub fn free_port(&self) -> u16 {
        20_000 + (self.next() % 10_000) as u16
    }
}

fn add_node(gateway: &Host, node: Node) -> Result<Host> {
    let mut host = Host::new(node.name(), node.ips())?;
    host.node = Some(node.name());
    host.enable_forwarding()?;
    host.filter_bridges(true)?;
    host.sysctls(&[
        ("net.ipv4.conf.all.rp_filter", "1"),
        ("net.ipv4.conf.default.rp_filter", "1"),
    ])?;
    gateway.plug("lan", node.name(), &host, LAN)?;
    host.add_bridge("cni0", node.bridge_ips(), node.pod_cidr())?;
    host.route(EVERYWHERE, gateway.ips)?;
    host.route(node.other().pod_cidr(), node.other().ips())?;
    Ok(host)
}
