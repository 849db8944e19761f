//! The cluster's addresses, and the bridge that joins its three machines.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;

use super::shell::shell;
use crate::cluster::control_plane::api_ips;
use crate::net::{Host, LAN, Pair, Range, VIP_CIDR};

/// The guest's end of the bridge.
pub(super) const TAP: &str = "node";
pub(super) const POD_CIDR: Range = Range::new([10, 244, 1, 0], 24, [0xfd00, 0x244, 1], 64);
/// For externalIPs and load balancers.
pub(super) const EXTERNAL_CIDR: Range = Range::new([198, 51, 100, 0], 24, [0x2001, 0xdb8, 0], 64);
/// The VIP of `examples/api-servers.yaml`, and the one of its backends that answers.
pub const API_VIP: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 103, 97, 2));
const API_BACKEND: IpAddr = IpAddr::V4(Ipv4Addr::new(172, 18, 1, 1));

pub fn node_ips() -> Pair {
    LAN.nth(11)
}

/// Makes the bridge in the lab's own namespace, and returns the host outside the cluster.
pub fn build() -> Result<Host> {
    let outside = Host::new("outside", LAN.nth(70))?;
    outside.publish("outside")?;
    let (api, length, node) = (api_ips().v4, LAN.v4.prefix_len(), node_ips().v4);
    // Without an address of its own, a bridge takes a new one as ports come and go.
    let script = format!(
        "ip link add lan address 02:00:00:00:00:02 up type bridge mcast_snooping 0
        ip address add {api}/{length} dev lan
        ip address add {API_BACKEND}/{length} dev lan
        ip route add {pods} via {node}
        ip tuntap add {TAP} mode tap
        ip link set {TAP} master lan up
        ip link add outside master lan up type veth peer name eth0 netns outside",
        pods = POD_CIDR.v4
    );
    shell(&script, &[])?;
    outside.link_up("eth0")?;
    outside.add_addresses("eth0", outside.ips, LAN)?;
    for range in [POD_CIDR, EXTERNAL_CIDR, VIP_CIDR] {
        outside.route(range, node_ips())?;
    }
    Ok(outside)
}
