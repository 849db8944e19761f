//! Reads a node's kernel state without going through any of portway's code.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};

use super::Host;
use crate::traffic::Target;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VirtualServer {
    /// `TCP`, `UDP` or `SCTP`.
    pub protocol: String,
    pub address: SocketAddr,
    pub scheduler: String,
    pub real_servers: Vec<RealServer>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RealServer {
    pub address: SocketAddr,
    pub weight: u32,
    pub active: u32,
    pub inactive: u32,
}

impl Host {
    /// The IPVS table, without firewall-mark services. Cheap enough to poll.
    pub fn virtual_servers(&self) -> Result<Vec<VirtualServer>> {
        let text = self.enter(|| fs::read_to_string("/proc/thread-self/net/ip_vs"))?;
        let mut servers: Vec<VirtualServer> = Vec::new();
        let mut listed = false;
        for line in text.lines().skip(3) {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [protocol @ ("TCP" | "UDP" | "SCTP"), address, scheduler, ..] => {
                    listed = true;
                    servers.push(VirtualServer {
                        protocol: protocol.to_owned(),
                        address: hex_address(address)?,
                        scheduler: scheduler.to_owned(),
                        real_servers: Vec::new(),
                    });
                }
                ["->", address, _, weight, active, inactive] if listed => {
                    servers
                        .last_mut()
                        .context("no virtual server")?
                        .real_servers
                        .push(RealServer {
                            address: hex_address(address)?,
                            weight: weight.parse()?,
                            active: active.parse()?,
                            inactive: inactive.parse()?,
                        });
                }
                _ => listed = false,
            }
        }
        Ok(servers)
    }

    pub fn virtual_server(&self, target: Target) -> Result<VirtualServer> {
        let mut servers = self.virtual_servers()?.into_iter();
        let found = servers.find(|server| {
            server.address == target.address && server.protocol == target.protocol.name()
        });
        found.with_context(|| format!("{} has no virtual server for {target}", self.name))
    }

    /// Everything that a proxy programs, as the usual tools print it.
    pub fn kernel_state(&self) -> Result<String> {
        let script = "ipvsadm -Ln; ip -br address | grep -v ^veth
            for family in -4 -6; do ip $family rule; ip $family route show table all | grep -Ev 'veth|^(multi|broad|any)cast'; done
            nft list ruleset";
        Ok(self.output(&["sh", "-c", script])?.stdout)
    }
}

/// Parses `0A600001:0050` or `[fd00:0096:...:0001]:0050`.
fn hex_address(text: &str) -> Result<SocketAddr> {
    let (ip, port) = text.rsplit_once(':').context("no port")?;
    let ip: IpAddr = match ip.strip_prefix('[') {
        Some(v6) => v6.trim_end_matches(']').parse()?,
        None => Ipv4Addr::from_bits(u32::from_str_radix(ip, 16)?).into(),
    };
    Ok(SocketAddr::new(ip, u16::from_str_radix(port, 16)?))
}
