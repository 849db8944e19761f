//! Lists and deletes conntrack entries.

use std::{collections::HashMap, io, net::SocketAddr};

use netlink_packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, Nla, NlaBuffer,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{
        ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Status,
        Tuple,
    },
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use portway_nft::wire;

use crate::model::{Family, Protocol, Socket};

// From linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_netlink.c.
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_FILTER: u16 = 25;
const FILTER_ORIGINAL_FLAGS: u16 = 1;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
const TCP_ESTABLISHED: u8 = 3;
/// Two attribute headers and the flags.
const FILTER_LENGTH: usize = 12;

/// How many translated flows are open, by where they were sent and who answers them.
pub type OpenFlows = HashMap<Socket, HashMap<SocketAddr, u64>>;

/// Lists the whole table, and so blocks.
pub fn open_flows() -> io::Result<OpenFlows> {
    let socket = netlink_sys::Socket::new(NETLINK_NETFILTER)?;
    let mut flows = OpenFlows::new();
    for family in Family::ALL {
        for protocol in Protocol::ALL {
            list(&socket, family, protocol, |entry| {
                if let Some((frontend, backend)) = flow(&entry)
                    && frontend.socket_addr() != backend
                    && entry.iter().all(allows_open)
                {
                    *flows
                        .entry(frontend)
                        .or_default()
                        .entry(backend)
                        .or_default() += 1;
                }
            })?;
        }
    }
    Ok(flows)
}

fn allows_open(attribute: &ConntrackAttribute) -> bool {
    let ConntrackAttribute::CtaProtoInfo(infos) = attribute else {
        return true;
    };
    infos.iter().all(|info| match info {
        ProtoInfo::TCP(fields) => fields.contains(&ProtoInfoTCP::State(TCP_ESTABLISHED)),
        _ => true,
    })
}

fn list(
    socket: &netlink_sys::Socket,
    family: Family,
    protocol: Protocol,
    visit: impl FnMut(Vec<ConntrackAttribute>),
) -> io::Result<()> {
    let filter = [
        &8_u16.to_ne_bytes()[..],
        &FILTER_ORIGINAL_FLAGS.to_ne_bytes(),
        &FILTER_BY_PROTOCOL.to_ne_bytes(),
    ]
    .concat();
    let list = ConntrackMessage::Get(vec![
        ConntrackAttribute::CtaTupleOrig(vec![Tuple::Proto(vec![ProtoTuple::Protocol(
            protocol.number().into(),
        )])]),
        ConntrackAttribute::Other(DefaultNla::new(CTA_FILTER, filter)),
    ]);
    exchange(socket, family, NLM_F_DUMP, list, visit)
}

/// One entry. With its id, a newer flow that has the same addresses is not taken for it.
pub(super) struct Flow {
    pub frontend: Socket,
    pub backend: SocketAddr,
    /// When it was listed.
    pub answered: bool,
    identity: Vec<ConntrackAttribute>,
}

impl Flow {
    /// Whether it was translated, and no reply had come.
    pub fn awaits_reply(&self) -> bool {
        self.frontend.socket_addr() != self.backend && !self.answered
    }

    /// Asks the kernel again.
    pub fn has_been_answered(&self, socket: &netlink_sys::Socket) -> io::Result<bool> {
        let mut answered = false;
        let visit = |entry: Vec<_>| answered = is_answered(&entry);
        self.request(socket, ConntrackMessage::Get, visit)?;
        Ok(answered)
    }

    /// Returns whether it was still there.
    pub fn delete(&self, socket: &netlink_sys::Socket) -> io::Result<bool> {
        self.request(socket, ConntrackMessage::Delete, drop)
    }

    fn request(
        &self,
        socket: &netlink_sys::Socket,
        verb: fn(Vec<ConntrackAttribute>) -> ConntrackMessage,
        visit: impl FnMut(Vec<ConntrackAttribute>),
    ) -> io::Result<bool> {
        let request = verb(self.identity.clone());
        match exchange(socket, self.frontend.family(), NLM_F_ACK, request, visit) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            result => result.map(|()| true),
        }
    }
}

pub(super) fn find(
    family: Family,
    protocol: Protocol,
    wanted: impl Fn(&Flow) -> bool,
) -> io::Result<Vec<Flow>> {
    let socket = netlink_sys::Socket::new(NETLINK_NETFILTER)?;
    let mut found = Vec::new();
    list(&socket, family, protocol, |mut entry| {
        let Some((frontend, backend)) = flow(&entry) else {
            return;
        };
        let answered = is_answered(&entry);
        entry.retain(|it| {
            matches!(it, ConntrackAttribute::CtaTupleOrig(_))
                || [CTA_ID, CTA_ZONE].contains(&it.kind())
        });
        let flow = Flow {
            frontend,
            backend,
            answered,
            identity: entry,
        };
        found.extend(wanted(&flow).then_some(flow));
    })?;
    Ok(found)
}

fn is_answered(entry: &[ConntrackAttribute]) -> bool {
    entry.iter().all(|it| match it {
        ConntrackAttribute::CtaStatus(status) => status.contains(Status::SeenReply),
        _ => true,
    })
}

/// Where the client sent a flow, and who answers it.
fn flow(entry: &[ConntrackAttribute]) -> Option<(Socket, SocketAddr)> {
    let (mut frontend, mut backend, mut protocol) = ((None, None), (None, None), None);
    for attribute in entry {
        let (parts, original) = match attribute {
            ConntrackAttribute::CtaTupleOrig(parts) => (parts, true),
            ConntrackAttribute::CtaTupleReply(parts) => (parts, false),
            _ => continue,
        };
        for part in parts {
            match part {
                Tuple::Ip(fields) => fields.iter().for_each(|field| match (field, original) {
                    (IPTuple::DestinationAddress(it), true) => frontend.0 = Some(*it),
                    (IPTuple::SourceAddress(it), false) => backend.0 = Some(*it),
                    _ => {}
                }),
                Tuple::Proto(fields) => fields.iter().for_each(|field| match (field, original) {
                    (ProtoTuple::Protocol(it), true) => protocol = Some(u8::from(*it)),
                    (ProtoTuple::DestinationPort(it), true) => frontend.1 = Some(*it),
                    (ProtoTuple::SourcePort(it), false) => backend.1 = Some(*it),
                    _ => {}
                }),
                _ => {}
            }
        }
    }
    let protocol = Protocol::from_number(protocol?)?;
    Some((
        Socket::new(frontend.0?, frontend.1?, protocol),
        SocketAddr::new(backend.0?, backend.1?),
    ))
}

fn encode(family: Family, flags: u16, request: ConntrackMessage) -> Vec<u8> {
    let family = if family == Family::V4 {
        NetfilterProtoFamily::IPv4
    } else {
        NetfilterProtoFamily::IPv6
    };
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | flags;
    let request = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request);
    let mut request = NetlinkMessage::new(header, request.into());
    request.finalize();
    let mut buffer = vec![0; request.buffer_len()];
    request.serialize(&mut buffer);
    if flags == NLM_F_DUMP {
        // The kernel insists on this flag, which the codec drops from attributes it does not know.
        let filter = buffer.len() - FILTER_LENGTH;
        NlaBuffer::new(&mut buffer[filter..]).set_nested_flag();
    }
    buffer
}

fn exchange(
    socket: &netlink_sys::Socket,
    family: Family,
    flags: u16,
    request: ConntrackMessage,
    mut visit: impl FnMut(Vec<ConntrackAttribute>),
) -> io::Result<()> {
    let mut buffer = encode(family, flags, request);
    socket.send(&buffer, 0)?;

    buffer.reserve(32 << 10);
    loop {
        buffer.clear();
        socket.recv(&mut buffer, 0)?;
        if let Some(outcome) = decode(&buffer, &mut visit) {
            return outcome;
        }
    }
}

/// Returns the request's outcome, if this datagram ends its answer.
fn decode(
    datagram: &[u8],
    mut visit: impl FnMut(Vec<ConntrackAttribute>),
) -> Option<io::Result<()>> {
    for message in wire::messages(datagram) {
        // An entry that the codec cannot read is skipped, not allowed to hide the others.
        let message = NetlinkMessage::<NetfilterMessage>::deserialize(message.into_inner());
        match message.map(|it| it.payload) {
            Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                return Some(Err(error.to_io()));
            }
            Ok(NetlinkPayload::Done(_) | NetlinkPayload::Error(_)) => return Some(Ok(())),
            Ok(NetlinkPayload::InnerMessage(NetfilterMessage {
                inner: NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry)),
                ..
            })) => visit(entry),
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_answer_never_panics() {
        let tuple = |to: [u8; 4]| {
            let (ip, port) = (to.into(), 53);
            vec![
                Tuple::Ip(vec![
                    IPTuple::SourceAddress(ip),
                    IPTuple::DestinationAddress(ip),
                ]),
                Tuple::Proto(vec![
                    ProtoTuple::Protocol(17.into()),
                    ProtoTuple::SourcePort(port),
                    ProtoTuple::DestinationPort(port),
                ]),
            ]
        };
        let entry = ConntrackMessage::New(vec![
            ConntrackAttribute::CtaTupleOrig(tuple([10, 96, 0, 10])),
            ConntrackAttribute::CtaTupleReply(tuple([10, 244, 0, 2])),
            ConntrackAttribute::CtaStatus(Status::SeenReply),
            ConntrackAttribute::CtaProtoInfo(vec![ProtoInfo::TCP(vec![ProtoInfoTCP::State(3)])]),
        ]);
        let whole = encode(Family::V4, 0, entry);
        let flows = |datagram: &[u8]| {
            let mut flows = Vec::new();
            decode(datagram, |entry| flows.extend(flow(&entry)));
            flows
        };
        assert_eq!(flows(&whole)[0].1, ([10, 244, 0, 2], 53).into());

        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut damaged = whole.clone();
            for _ in 0..rng.usize(1..4) {
                damaged[rng.usize(..whole.len())] = rng.u8(..) >> rng.u8(..8);
            }
            assert!(flows(&damaged).len() <= 1);
        }
    }
}
