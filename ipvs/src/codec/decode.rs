//! Reads the kernel's replies in place. Unknown attributes are skipped.

use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator};
use nix::errno::Errno;

use super::{AF_INET, AF_INET6, control, dest, info, method, svc, top};
use crate::{
    Error, Family, Flags, Forwarding, Info, Persistence, Protocol, RealServer, ServerEntry,
    ServiceEntry, ServiceId, Stats, Timeouts, VirtualServer, scheduler::until_nul,
};

const GENL_HEADER_LEN: usize = 4;

#[derive(Debug, PartialEq)]
pub(crate) enum Reply<'a> {
    /// The attributes of one entry.
    Data(&'a [u8]),
    /// An acknowledgement, a refusal or the end of a dump.
    End(Result<(), Errno>),
}

/// Takes the next message and its sequence number off a datagram.
pub(crate) fn reply<'a>(datagram: &mut &'a [u8]) -> Result<(u32, Reply<'a>), Error> {
    let message = NetlinkBuffer::new_checked(*datagram).map_err(|_| Error::Malformed("header"))?;
    let next = (message.length() as usize).next_multiple_of(4);
    *datagram = datagram.get(next..).unwrap_or_default();
    let payload = message.payload();
    let reply = match message.message_type() {
        NLMSG_ERROR | NLMSG_DONE => {
            let status = payload.first_chunk().ok_or(Error::Malformed("status"))?;
            Reply::End(match i32::from_ne_bytes(*status) {
                0.. => Ok(()),
                negative => Err(Errno::from_raw(negative.saturating_neg())),
            })
        }
        _ => Reply::Data(
            payload
                .get(GENL_HEADER_LEN..)
                .ok_or(Error::Malformed("header"))?,
        ),
    };
    Ok((message.sequence_number(), reply))
}

/// One level of attributes by kind. Every kind that we read is below 16.
struct Attributes<'a>([Option<&'a [u8]>; 16]);

impl<'a> Attributes<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut table = [None; 16];
        for attribute in NlasIterator::new(bytes) {
            let attribute = attribute.map_err(|_| Error::Malformed("attribute"))?;
            let (kind, length) = (attribute.kind(), attribute.length());
            if let Some(slot) = table.get_mut(usize::from(kind)) {
                *slot = attribute.into_inner().get(4..length.into());
            }
        }
        Ok(Self(table))
    }

    fn get(&self, kind: u16) -> Option<&'a [u8]> {
        self.0[usize::from(kind)]
    }

    fn nested(&self, kind: u16, name: &'static str) -> Result<Self, Error> {
        Self::parse(self.get(kind).ok_or(Error::Malformed(name))?)
    }

    fn array<const N: usize>(&self, kind: u16, name: &'static str) -> Result<[u8; N], Error> {
        let value = self.get(kind).and_then(<[u8]>::first_chunk);
        value.copied().ok_or(Error::Malformed(name))
    }

    fn u32(&self, kind: u16, name: &'static str) -> Result<u32, Error> {
        self.array(kind, name).map(u32::from_ne_bytes)
    }

    fn family(&self, kind: u16) -> Result<Family, Error> {
        match u16::from_ne_bytes(self.array(kind, "address family")?) {
            AF_INET => Ok(Family::V4),
            AF_INET6 => Ok(Family::V6),
            _ => Err(Error::Malformed("address family")),
        }
    }

    fn address(&self, family: Family, ip: u16, port: u16) -> Result<SocketAddr, Error> {
        let ip = match family {
            Family::V4 => IpAddr::from(self.array::<4>(ip, "address")?),
            Family::V6 => IpAddr::from(self.array::<16>(ip, "address")?),
        };
        Ok(SocketAddr::new(
            ip,
            u16::from_be_bytes(self.array(port, "port")?),
        ))
    }

    /// `IPVS_STATS_ATTR_*` count from 1 in the order of the fields.
    fn stats(&self, kind: u16) -> Result<Stats, Error> {
        let stats = Self::parse(self.get(kind).unwrap_or_default())?;
        let counter = |kind| {
            stats
                .get(kind)
                .and_then(<[u8]>::first_chunk)
                .map_or(0, |value| u64::from_ne_bytes(*value))
        };
        Ok(Stats {
            connections: counter(1),
            packets_in: counter(2),
            packets_out: counter(3),
            bytes_in: counter(4),
            bytes_out: counter(5),
            connection_rate: counter(6),
            packet_rate_in: counter(7),
            packet_rate_out: counter(8),
            byte_rate_in: counter(9),
            byte_rate_out: counter(10),
        })
    }
}

pub(crate) fn family_id(bytes: &[u8]) -> Result<u16, Error> {
    Attributes::parse(bytes)?
        .array(control::ID, "family id")
        .map(u16::from_ne_bytes)
}

/// `None` for a protocol that IPVS cannot balance. The kernel stores any
/// number, and one such entry must not make the whole table unreadable.
pub(crate) fn service(bytes: &[u8]) -> Result<Option<ServiceEntry>, Error> {
    let fields = Attributes::parse(bytes)?.nested(top::SERVICE, "service")?;
    let family = fields.family(svc::AF)?;
    let id = if fields.get(svc::FWMARK).is_some() {
        ServiceId::Fwmark {
            family,
            mark: fields.u32(svc::FWMARK, "mark")?,
        }
    } else {
        let number = u16::from_ne_bytes(fields.array(svc::PROTOCOL, "protocol")?);
        let Some(protocol) = u8::try_from(number).ok().and_then(Protocol::from_number) else {
            return Ok(None);
        };
        ServiceId::new(protocol, fields.address(family, svc::ADDR, svc::PORT)?)
    };
    let name = fields.get(svc::SCHED_NAME).and_then(until_nul);
    let scheduler = name
        .and_then(|name| name.parse().ok())
        .ok_or(Error::Malformed("scheduler"))?;
    let flags = fields.u32(svc::FLAGS, "flags")?;
    let netmask = fields.array(svc::NETMASK, "netmask")?;
    let prefix_len = match family {
        Family::V4 => u32::from_be_bytes(netmask).leading_ones(),
        Family::V6 => u32::from_ne_bytes(netmask),
    };
    let persistence = Persistence {
        timeout: fields.u32(svc::TIMEOUT, "timeout")?,
        prefix_len: prefix_len
            .try_into()
            .map_err(|_| Error::Malformed("netmask"))?,
    };
    Ok(Some(ServiceEntry {
        service: VirtualServer {
            id,
            scheduler,
            flags: Flags::from_bits(flags),
            persistence: (flags & Flags::PERSISTENT_BIT != 0).then_some(persistence),
        },
        stats: fields.stats(svc::STATS64)?,
    }))
}

pub(crate) fn server(bytes: &[u8]) -> Result<ServerEntry, Error> {
    let fields = Attributes::parse(bytes)?.nested(top::DEST, "real server")?;
    let count = |kind| fields.u32(kind, "count").unwrap_or(0);
    Ok(ServerEntry {
        server: RealServer {
            address: fields.address(fields.family(dest::ADDR_FAMILY)?, dest::ADDR, dest::PORT)?,
            weight: fields.u32(dest::WEIGHT, "weight")?,
            forwarding: forwarding(fields.u32(dest::FWD_METHOD, "forwarding method")?),
            upper_threshold: fields.u32(dest::U_THRESH, "threshold")?,
            lower_threshold: fields.u32(dest::L_THRESH, "threshold")?,
        },
        active: count(dest::ACTIVE_CONNS),
        inactive: count(dest::INACT_CONNS),
        persistent: count(dest::PERSIST_CONNS),
        stats: fields.stats(dest::STATS64)?,
    })
}

fn forwarding(number: u32) -> Forwarding {
    match number {
        method::MASQ => Forwarding::Nat,
        method::TUNNEL => Forwarding::Tunnel,
        method::DROUTE => Forwarding::DirectRoute,
        number => Forwarding::Other(number),
    }
}

/// A protocol that the kernel was built without has no timeout and reads as 0.
pub(crate) fn timeouts(bytes: &[u8]) -> Result<Timeouts, Error> {
    let fields = Attributes::parse(bytes)?;
    let seconds = |kind| fields.u32(kind, "timeout").unwrap_or(0);
    Ok(Timeouts {
        tcp: seconds(top::TIMEOUT_TCP),
        tcp_fin: seconds(top::TIMEOUT_TCP_FIN),
        udp: seconds(top::TIMEOUT_UDP),
    })
}

pub(crate) fn info(bytes: &[u8]) -> Result<Info, Error> {
    let fields = Attributes::parse(bytes)?;
    let [_, major, minor, patch] = fields.u32(info::VERSION, "version")?.to_be_bytes();
    Ok(Info {
        version: (major, minor, patch),
        connection_table_size: fields.u32(info::CONN_TAB_SIZE, "table size")?,
    })
}
