//! The ipsets of kube-proxy's IPVS mode. They list its frontends, so they prove which virtual servers
//! are its own.

use std::{collections::HashSet, io, net::IpAddr, path::Path};

use netlink_packet_core::NLA_F_NET_BYTEORDER;
use nix::libc;
use portway_nft::wire::{Request, attributes, find, text};

use super::count;
use crate::model::{Family, Protocol, Socket};

// From linux/netfilter/ipset/ip_set.h.
const DESTROY: i32 = 3;
const LIST: i32 = 7;
const VERSION: (u16, u8) = (1, 6);
const SET_NAME: u16 = 2;
const FLAGS: u16 = 6 | NLA_F_NET_BYTEORDER;
const NAMES_ONLY: u32 = 1 << 1;
const ENTRIES: u16 = 8;
const ENTRY_ADDRESS: u16 = 1;
const ENTRY_PORT: u16 = 4;
const ENTRY_PROTOCOL: u16 = 7;
const IN_USE: i32 = 4100;

/// How the names go on after `KUBE-`, or `KUBE-6-` for IPv6. Long ones are cut short.
const STEMS: [&str; 7] = [
    "CLUSTER-IP",
    "EXTERNAL-IP",
    "LOAD-BALANCER",
    "NODE-PORT-",
    "HEALTH-CHECK-NODE-PORT",
    "IPVS-IPS",
    "LOOP-BACK",
];
/// Those whose entries are an address, a protocol and a port.
const FRONTENDS: [&str; 6] = [
    "CLUSTER-IP",
    "EXTERNAL-IP",
    "EXTERNAL-IP-LOCAL",
    "LOAD-BALANCER",
    "NODE-PORT-SCTP",
    "NODE-PORT-SCTP-HASH",
];
const NODE_PORTS: [(&str, Protocol); 2] = [
    ("NODE-PORT-TCP", Protocol::Tcp),
    ("NODE-PORT-UDP", Protocol::Udp),
];

#[derive(Default)]
pub(super) struct Ipsets {
    names: Vec<String>,
    pub frontends: HashSet<Socket>,
    pub node_ports: HashSet<(Family, Protocol, u16)>,
}

impl Ipsets {
    pub fn survey() -> io::Result<Self> {
        let mut found = Self::default();
        // Asking would load the module.
        if !Path::new("/sys/module/ip_set").exists() {
            return Ok(found);
        }
        let names = request(LIST).bytes(FLAGS, &NAMES_ONLY.to_be_bytes());
        for name in names.dump(|set| find(set, SET_NAME).map(|name| text(name).to_owned()))? {
            let Some((family, stem)) = split(&name) else {
                continue;
            };
            let list = request(LIST).string(SET_NAME, &name);
            if FRONTENDS.contains(&stem) {
                found
                    .frontends
                    .extend(list.dump(|message| entries(message, frontend))?);
            } else if let Some((_, protocol)) = NODE_PORTS.iter().find(|(name, _)| *name == stem) {
                let ports = list.dump(|message| entries(message, port))?.into_iter();
                (found.node_ports).extend(ports.map(|port| (family, *protocol, port)));
            }
            found.names.push(name);
        }
        Ok(found)
    }

    pub fn describe(&self) -> Option<String> {
        (!self.names.is_empty()).then(|| count(self.names.len(), "ipset"))
    }

    /// Leaves those that a remaining rule refers to.
    pub fn destroy(&self) -> io::Result<()> {
        for name in &self.names {
            match request(DESTROY).string(SET_NAME, name).send() {
                Err(error) if !matches!(error.raw_os_error(), Some(IN_USE | libc::ENOENT)) => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn request(command: i32) -> Request {
    Request::new(libc::NFNL_SUBSYS_IPSET, command, libc::NFPROTO_IPV4)
        .bytes(VERSION.0, &[VERSION.1])
}

/// The family and the rest of the name, if the set is kube-proxy's.
fn split(name: &str) -> Option<(Family, &str)> {
    let rest = name.strip_prefix("KUBE-")?;
    let (family, stem) =
        (rest.strip_prefix("6-")).map_or((Family::V4, rest), |rest| (Family::V6, rest));
    (STEMS.iter().any(|known| stem.starts_with(known))).then_some((family, stem))
}

fn entries<T>(message: &[u8], decode: fn(&[u8]) -> Option<T>) -> Vec<T> {
    let entries = attributes(find(message, ENTRIES).unwrap_or_default());
    entries.filter_map(|(_, entry)| decode(entry)).collect()
}

fn port(entry: &[u8]) -> Option<u16> {
    Some(u16::from_be_bytes(*find(entry, ENTRY_PORT)?.first_chunk()?))
}

fn frontend(entry: &[u8]) -> Option<Socket> {
    let (_, bytes) = attributes(find(entry, ENTRY_ADDRESS)?).next()?;
    let address = (<[u8; 4]>::try_from(bytes).map(IpAddr::from))
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
    let protocol = Protocol::from_number(*find(entry, ENTRY_PROTOCOL)?.first()?)?;
    Some(Socket::new(address.ok()?, port(entry)?, protocol))
}
