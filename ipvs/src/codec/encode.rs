//! Appends messages to one reused buffer, so a batch allocates nothing.

use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::NLM_F_REQUEST;

use super::{AF_INET, AF_INET6, command, control, dest, method, svc, top};
use crate::{Family, Flags, Forwarding, RealServer, Request, ServiceId, Timeouts, VirtualServer};

const GENL_VERSION: u8 = 1;

/// The variable parts of a netlink header.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub family: u16,
    pub flags: u16,
    pub sequence: u32,
}

/// Writes the attributes of one message.
pub(crate) struct Writer<'a>(&'a mut Vec<u8>);

pub(crate) fn message(
    out: &mut Vec<u8>,
    header: Header,
    command: u8,
    body: impl FnOnce(&mut Writer),
) {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    out.extend_from_slice(&header.family.to_ne_bytes());
    out.extend_from_slice(&(header.flags | NLM_F_REQUEST).to_ne_bytes());
    out.extend_from_slice(&header.sequence.to_ne_bytes());
    out.extend_from_slice(&[0; 4]);
    out.extend_from_slice(&[command, GENL_VERSION, 0, 0]);
    body(&mut Writer(out));
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_ne_bytes());
}

pub(crate) fn request(out: &mut Vec<u8>, header: Header, request: &Request) {
    let command = match request {
        Request::AddService(_) => command::NEW_SERVICE,
        Request::UpdateService(_) => command::SET_SERVICE,
        Request::DeleteService(_) => command::DEL_SERVICE,
        Request::AddServer(..) => command::NEW_DEST,
        Request::UpdateServer(..) => command::SET_DEST,
        Request::DeleteServer(..) => command::DEL_DEST,
    };
    message(out, header, command, |writer| match request {
        Request::AddService(service) | Request::UpdateService(service) => {
            writer.attribute(top::SERVICE, |writer| writer.service(service));
        }
        Request::DeleteService(id) => writer.select(id),
        Request::AddServer(id, server) | Request::UpdateServer(id, server) => {
            writer.select(id);
            writer.attribute(top::DEST, |writer| writer.server(server));
        }
        Request::DeleteServer(id, address) => {
            writer.select(id);
            writer.attribute(top::DEST, |writer| writer.server_address(address));
        }
    });
}

impl Writer<'_> {
    pub fn family_name(&mut self) {
        self.string(control::NAME, "IPVS");
    }

    /// Names the virtual server that the command is about.
    pub fn select(&mut self, id: &ServiceId) {
        self.attribute(top::SERVICE, |writer| writer.service_id(id));
    }

    pub fn timeouts(&mut self, timeouts: Timeouts) {
        self.u32(top::TIMEOUT_TCP, timeouts.tcp);
        self.u32(top::TIMEOUT_TCP_FIN, timeouts.tcp_fin);
        self.u32(top::TIMEOUT_UDP, timeouts.udp);
    }

    fn service_id(&mut self, id: &ServiceId) {
        self.family(svc::AF, id.family());
        match id {
            ServiceId::Address { protocol, address } => {
                self.bytes(svc::PROTOCOL, &u16::from(protocol.number()).to_ne_bytes());
                self.ip(svc::ADDR, address.ip());
                self.bytes(svc::PORT, &address.port().to_be_bytes());
            }
            ServiceId::Fwmark { mark, .. } => self.u32(svc::FWMARK, *mark),
        }
    }

    fn service(&mut self, service: &VirtualServer) {
        let family = service.id.family();
        let (persistent, timeout, prefix_len) = match service.persistence {
            Some(p) => (Flags::PERSISTENT_BIT, p.timeout, p.prefix_len),
            None => (0, 0, family.bits()),
        };
        self.service_id(&service.id);
        self.string(svc::SCHED_NAME, service.scheduler.as_str());
        self.attribute(svc::FLAGS, |writer| {
            let mask = u32::MAX;
            writer
                .0
                .extend_from_slice(&(service.flags.bits() | persistent).to_ne_bytes());
            writer.0.extend_from_slice(&mask.to_ne_bytes());
        });
        self.u32(svc::TIMEOUT, timeout);
        // One attribute, two meanings: a mask for IPv4, a length for IPv6.
        match family {
            Family::V4 => {
                let host_bits = u32::MAX.unbounded_shr(prefix_len.into());
                self.bytes(svc::NETMASK, &(!host_bits).to_be_bytes());
            }
            Family::V6 => self.u32(svc::NETMASK, prefix_len.into()),
        }
    }

    fn server_address(&mut self, address: &SocketAddr) {
        self.family(dest::ADDR_FAMILY, Family::of(address.ip()));
        self.ip(dest::ADDR, address.ip());
        self.bytes(dest::PORT, &address.port().to_be_bytes());
    }

    fn server(&mut self, server: &RealServer) {
        let method = match server.forwarding {
            Forwarding::Nat => method::MASQ,
            Forwarding::Tunnel => method::TUNNEL,
            Forwarding::DirectRoute => method::DROUTE,
            Forwarding::Other(number) => number,
        };
        self.server_address(&server.address);
        self.u32(dest::FWD_METHOD, method);
        self.u32(dest::WEIGHT, server.weight);
        self.u32(dest::U_THRESH, server.upper_threshold);
        self.u32(dest::L_THRESH, server.lower_threshold);
    }

    fn family(&mut self, kind: u16, family: Family) {
        let number = match family {
            Family::V4 => AF_INET,
            Family::V6 => AF_INET6,
        };
        self.bytes(kind, &number.to_ne_bytes());
    }

    fn ip(&mut self, kind: u16, ip: IpAddr) {
        match ip {
            IpAddr::V4(ip) => self.bytes(kind, &ip.octets()),
            IpAddr::V6(ip) => self.bytes(kind, &ip.octets()),
        }
    }

    fn u32(&mut self, kind: u16, value: u32) {
        self.bytes(kind, &value.to_ne_bytes());
    }

    fn string(&mut self, kind: u16, value: &str) {
        self.attribute(kind, |writer| {
            writer.0.extend_from_slice(value.as_bytes());
            writer.0.push(0);
        });
    }

    pub fn bytes(&mut self, kind: u16, value: &[u8]) {
        self.attribute(kind, |writer| writer.0.extend_from_slice(value));
    }

    pub fn attribute(&mut self, kind: u16, value: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.0.extend_from_slice(&[0; 2]);
        self.0.extend_from_slice(&kind.to_ne_bytes());
        value(self);
        let length = (self.0.len() - start) as u16;
        self.0[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
    }
}
