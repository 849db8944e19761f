//! Links, addresses and routes. Netlink, since starting `ip` is slow under emulation.

use std::net::IpAddr;

use anyhow::{Context, Result};
use nix::net::if_::if_nametoindex;
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{Handle, LinkBridge, LinkBridgePort, LinkUnspec, LinkVeth, RouteMessageBuilder};

use super::{Host, Pair, Range};
use crate::support::wait::block_on;

impl Host {
    fn netlink(&self, what: &str, job: impl AsyncFnOnce(Handle) -> Result<()>) -> Result<()> {
        let result = block_on(async {
            let (connection, handle, _) = self.enter(rtnetlink::new_connection)?;
            tokio::select! {
                biased;
                result = job(handle) => result,
                () = connection => Err(anyhow::anyhow!("the netlink socket closed")),
            }
        });
        result.with_context(|| format!("{what} on {}", self.name))
    }

    fn index(&self, link: &str) -> Result<u32> {
        self.enter(|| if_nametoindex(link))
            .with_context(|| format!("no link {link}"))
    }

    pub fn link_up(&self, link: &str) -> Result<()> {
        self.netlink("raising a link", async |netlink| {
            Ok(netlink
                .link()
                .set(LinkUnspec::new_with_name(link).up().build())
                .execute()
                .await?)
        })
    }

    /// Makes a bridge that holds `ips`, on the subnet `range`.
    pub fn add_bridge(&self, name: &str, ips: Pair, range: Range) -> Result<()> {
        // Without an address of its own, a bridge takes a new one as ports come and go.
        let mac = [2]
            .into_iter()
            .chain((0..5).map(|_| fastrand::u8(..)))
            .collect();
        let bridge = LinkBridge::new(name)
            .mcast_snooping(false)
            .address(mac)
            .up()
            .build();
        self.netlink("adding a bridge", async |netlink| {
            Ok(netlink.link().add(bridge).execute().await?)
        })?;
        self.add_addresses(name, ips, range)
    }

    /// Joins `guest`, through its `eth0`, to a bridge of this host as the port named `port`.
    pub fn plug(&self, bridge: &str, port: &str, guest: &Host, range: Range) -> Result<()> {
        let peer = LinkUnspec::new_with_name("eth0")
            .setns_by_fd(guest.descriptor())
            .build();
        let veth = LinkVeth::new(port, "eth0").set_info_data(InfoData::Veth(InfoVeth::Peer(peer)));
        let veth = veth.controller(self.index(bridge)?).up().build();
        self.netlink("adding a veth pair", async |netlink| {
            Ok(netlink.link().add(veth).execute().await?)
        })?;
        guest.link_up("eth0")?;
        guest.add_addresses("eth0", guest.ips, range)
    }

    /// Lets a bridge send a frame back out of the port it came in by.
    pub fn hairpin(&self, port: &str) -> Result<()> {
        let setting = LinkBridgePort::new(self.index(port)?).hairpin(true).build();
        self.netlink("setting hairpin mode", async |netlink| {
            Ok(netlink.link().set_port(setting).execute().await?)
        })
    }

    /// Adds `ips` with the prefix lengths of `range`.
    pub fn add_addresses(&self, link: &str, ips: Pair, range: Range) -> Result<()> {
        let index = self.index(link)?;
        self.netlink("adding addresses", async |netlink| {
            for (ip, net) in ips.both().into_iter().zip(range.both()) {
                let mut request = netlink.address().add(index, ip, net.prefix_len());
                request.message_mut().header.flags |=
                    rtnetlink::packet_route::address::AddressHeaderFlags::Nodad;
                request.execute().await?;
            }
            Ok(())
        })
    }

    /// Adds or replaces the routes to `to`.
    pub fn route(&self, to: Range, via: Pair) -> Result<()> {
        self.netlink("adding routes", async |netlink| {
            for (net, gateway) in to.both().into_iter().zip(via.both()) {
                let route = RouteMessageBuilder::<IpAddr>::new()
                    .destination_prefix(net.addr(), net.prefix_len())?;
                netlink
                    .route()
                    .add(route.gateway(gateway)?.build())
                    .replace()
                    .execute()
                    .await?;
            }
            Ok(())
        })
    }

    pub fn enable_forwarding(&self) -> Result<()> {
        self.sysctls(&[
            ("net.ipv4.ip_forward", "1"),
            ("net.ipv6.conf.all.forwarding", "1"),
        ])
    }

    /// Whether bridged packets pass the IP firewall and NAT.
    pub fn filter_bridges(&self, on: bool) -> Result<()> {
        let value = if on { "1" } else { "0" };
        self.sysctls(&[
            ("net.bridge.bridge-nf-call-iptables", value),
            ("net.bridge.bridge-nf-call-ip6tables", value),
        ])
    }
}
