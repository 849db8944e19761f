//! Sees every change that a program asks of a node's kernel, by listening to its netlink traffic.
//! IPVS announces no changes, so nothing less would do.

use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{LinkAddr, recvfrom, setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::Host;

const ARPHRD_NETLINK: u16 = 824;
const REQUEST: u16 = libc::NLM_F_REQUEST as u16;
const CONNTRACK_DELETE: u16 = 0x0102;
/// New, set and delete for virtual and real servers; zero; flush.
const IPVS_CHANGES: [u8; 8] = [1, 2, 3, 5, 6, 7, 16, 17];

pub struct Writes(Socket);

impl Host {
    pub fn watch_writes(&self) -> Result<Writes> {
        self.sh("ip link add monitor up type nlmon")?;
        let everything = i32::from((libc::ETH_P_ALL as u16).to_be()).into();
        let socket = self.enter(|| Socket::new(Domain::PACKET, Type::RAW, Some(everything)))?;
        setsockopt(&socket, sockopt::RcvBufForce, &(256 << 20))?;
        socket.set_nonblocking(true)?;
        Ok(Writes(socket))
    }
}

impl Writes {
    /// The requests for a change since the last call, whether or not they succeeded.
    pub fn take(&self) -> Result<Vec<String>> {
        let mut writes = Vec::new();
        loop {
            let mut head = [0; 20];
            match recvfrom::<LinkAddr>(self.0.as_raw_fd(), &mut head) {
                Ok((_, Some(from)))
                    if from.hatype() == ARPHRD_NETLINK
                        && u16::from_ne_bytes([head[6], head[7]]) & REQUEST != 0 =>
                {
                    let kind = u16::from_ne_bytes([head[4], head[5]]);
                    writes.extend(describe(
                        u16::from_be(from.protocol()).into(),
                        kind,
                        head[16],
                    ));
                }
                Ok(_) => {}
                Err(Errno::EAGAIN) => return Ok(writes),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

fn describe(family: i32, kind: u16, command: u8) -> Option<String> {
    match family {
        // Route messages come in fours: new, delete, get, set.
        libc::NETLINK_ROUTE if kind % 4 != 2 => Some(format!("rtnetlink message {kind}")),
        libc::NETLINK_NETFILTER if i32::from(kind) == libc::NFNL_MSG_BATCH_BEGIN => {
            Some("an nftables transaction".to_owned())
        }
        libc::NETLINK_NETFILTER if kind == CONNTRACK_DELETE => {
            Some("a conntrack deletion".to_owned())
        }
        libc::NETLINK_GENERIC
            if i32::from(kind) != libc::GENL_ID_CTRL && IPVS_CHANGES.contains(&command) =>
        {
            Some(format!("IPVS command {command}"))
        }
        _ => None,
    }
}
