//! Hears when the node's addresses change, or someone else changes what is ours.

use std::io;

use netlink_packet_core::NetlinkBuffer;
use netlink_sys::{AsyncSocket, AsyncSocketExt, TokioSocket, protocols::NETLINK_ROUTE};
use nix::libc;
use portway_nft::Monitor;

use super::{link::LINK, routing::OURS};

/// What may have changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct News {
    pub table: bool,
    /// Our routes, routing rule or link.
    pub routes: bool,
    /// The node's addresses, or other programs' routing rules.
    pub addresses: bool,
}

impl News {
    pub const EVERYTHING: Self = Self {
        table: true,
        routes: true,
        addresses: true,
    };
}

impl std::ops::BitOrAssign for News {
    fn bitor_assign(&mut self, other: Self) {
        self.table |= other.table;
        self.routes |= other.routes;
        self.addresses |= other.addresses;
    }
}

pub struct Notifications {
    table: Monitor,
    routing: TokioSocket,
    buffer: Vec<u8>,
}

impl Notifications {
    pub(super) fn open(table: Monitor, own_port: u32) -> io::Result<Self> {
        let mut routing = TokioSocket::new(NETLINK_ROUTE)?;
        routing.socket_mut().bind_auto()?;
        portway_nft::ignore_sender(routing.socket_ref(), own_port)?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
        ] {
            routing.socket_ref().add_membership(group)?;
        }
        Ok(Self {
            table,
            routing,
            buffer: Vec::with_capacity(32 << 10),
        })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> io::Result<News> {
        loop {
            self.buffer.clear();
            let received = tokio::select! {
                changed = self.table.changed() => return changed.map(|()| News { table: true, ..News::default() }),
                received = self.routing.recv(&mut self.buffer) => received,
            };
            let news = match received {
                Ok(()) => classify(&self.buffer),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => News {
                    table: false,
                    ..News::EVERYTHING
                },
                Err(error) => return Err(error),
            };
            if news != News::default() {
                return Ok(news);
            }
        }
    }
}

/// Reads only the fixed headers: on a node that speaks BGP, nearly all of these are not about us.
fn classify(datagram: &[u8]) -> News {
    let Ok(message) = NetlinkBuffer::new_checked(datagram) else {
        return News::default();
    };
    let payload = message.payload();
    let byte_is_ours = |offset: usize| payload.get(offset) == Some(&OURS);
    let mut news = News::default();
    match message.message_type() {
        // Byte 3 is the scope; every pod's veth brings a link-local address.
        libc::RTM_NEWADDR | libc::RTM_DELADDR => {
            news.addresses = payload.get(3) != Some(&libc::RT_SCOPE_LINK)
        }
        // Byte 5 of a route is its protocol, and byte 4 of a rule its table.
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => news.routes = byte_is_ours(5),
        libc::RTM_NEWRULE | libc::RTM_DELRULE => {
            news.routes = byte_is_ours(4);
            news.addresses = true;
        }
        libc::RTM_DELLINK => {
            news.routes = payload
                .windows(LINK.len())
                .any(|name| name == LINK.as_bytes())
        }
        _ => {}
    }
    news
}
