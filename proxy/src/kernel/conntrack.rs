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
                if let Some((front, backend)) = flow(&entry)
                    && front.socket_addr() != backend
                    && entry.iter().all(allows_open)
                {
                    *flows.entry(front).or_default().entry(backend).or_default() += 1;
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
    /// It was translated, and no reply has come yet.
    pub awaits_reply: bool,
    family: Family,
    identity: Vec<ConntrackAttribute>,
}

/// The flows that `wanted` picks by their front, their backend and whether they have had a reply.
pub(super) fn find(
    family: Family,
    protocol: Protocol,
    wanted: impl Fn(Socket, SocketAddr, bool) -> bool,
) -> io::Result<Vec<Flow>> {
    let socket = netlink_sys::Socket::new(NETLINK_NETFILTER)?;
    let mut found = Vec::new();
    list(&socket, family, protocol, |mut entry| {
        let is_unanswered = |it: &ConntrackAttribute| matches!(it, ConntrackAttribute::CtaStatus(status) if !status.contains(Status::SeenReply));
        let answered = !entry.iter().any(is_unanswered);
        let Some((front, backend)) = flow(&entry).filter(|it| wanted(it.0, it.1, answered)) else {
            return;
        };
        let awaits_reply = front.socket_addr() != backend && !answered;
        entry.retain(|it| {
            matches!(it, ConntrackAttribute::CtaTupleOrig(_))
                || [CTA_ID, CTA_ZONE].contains(&it.kind())
        });
        found.push(Flow {
            awaits_reply,
            family,
            identity: entry,
        });
    })?;
    Ok(found)
}

/// Returns how many were still there.
pub(super) fn delete(flows: &[Flow]) -> io::Result<u64> {
    let socket = netlink_sys::Socket::new(NETLINK_NETFILTER)?;
    let mut deleted = 0;
    for flow in flows {
        let request = ConntrackMessage::Delete(flow.identity.clone());
        match exchange(&socket, flow.family, NLM_F_ACK, request, drop) {
            Ok(()) => deleted += 1,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(deleted)
}

/// Where the client sent a flow, and who answers it.
fn flow(entry: &[ConntrackAttribute]) -> Option<(Socket, SocketAddr)> {
    let (mut front, mut backend, mut protocol) = ((None, None), (None, None), None);
    for attribute in entry {
        let (parts, original) = match attribute {
            ConntrackAttribute::CtaTupleOrig(parts) => (parts, true),
            ConntrackAttribute::CtaTupleReply(parts) => (parts, false),
            _ => continue,
        };
        for part in parts {
            match part {
                Tuple::Ip(fields) => fields.iter().for_each(|field| match (field, original) {
                    (IPTuple::DestinationAddress(it), true) => front.0 = Some(*it),
                    (IPTuple::SourceAddress(it), false) => backend.0 = Some(*it),
                    _ => {}
                }),
                Tuple::Proto(fields) => fields.iter().for_each(|field| match (field, original) {
                    (ProtoTuple::Protocol(it), true) => protocol = Some(u8::from(*it)),
                    (ProtoTuple::DestinationPort(it), true) => front.1 = Some(*it),
                    (ProtoTuple::SourcePort(it), false) => backend.1 = Some(*it),
                    _ => {}
                }),
                _ => {}
            }
        }
    }
    let protocol = Protocol::from_number(protocol?)?;
    Some((
        Socket::new(front.0?, front.1?, protocol),
        SocketAddr::new(backend.0?, backend.1?),
    ))
}

fn exchange(
    socket: &netlink_sys::Socket,
    family: Family,
    flags: u16,
    request: ConntrackMessage,
    mut visit: impl FnMut(Vec<ConntrackAttribute>),
) -> io::Result<()> {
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
    socket.send(&buffer, 0)?;

    buffer.reserve(32 << 10);
    loop {
        buffer.clear();
        socket.recv(&mut buffer, 0)?;
        let mut rest = &buffer[..];
        while let Some(length) = rest
            .first_chunk()
            .map(|it| u32::from_ne_bytes(*it) as usize)
            .filter(|it| *it > 0)
        {
            // An entry that the codec cannot read is skipped, not allowed to hide the others.
            match NetlinkMessage::<NetfilterMessage>::deserialize(rest).map(|it| it.payload) {
                Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                    return Err(error.to_io());
                }
                Ok(NetlinkPayload::Done(_) | NetlinkPayload::Error(_)) => return Ok(()),
                Ok(NetlinkPayload::InnerMessage(message)) => {
                    if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry)) =
                        message.inner
                    {
                        visit(entry);
                    }
                }
                _ => {}
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
