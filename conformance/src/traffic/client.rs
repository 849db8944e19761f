//! One connection to an echo backend, and what came of it.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{error, fmt};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::Socket;

use super::{Protocol, Target};
use crate::net::{EVERYWHERE, Host};

/// SCTP refuses a message larger than its send buffer.
pub(super) const LARGEST_WRITE: usize = 1 << 16;

/// A backend's answer.
#[derive(Clone, Debug)]
pub struct Reply {
    pub backend: String,
    /// Where the backend was listening.
    pub local: SocketAddr,
    /// The client as the backend saw it.
    pub source: SocketAddr,
}

/// The ways of getting no answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A reset or an ICMP "port unreachable".
    Refused,
    TimedOut,
    /// An ICMP error from a router that has no way to the address.
    Unreachable,
    /// The peer, or something on the way, aborted an open connection.
    Reset,
    /// Anything else, such as a wrong answer or a failure of the lab itself.
    Broken(String),
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused => f.write_str("refused"),
            Self::TimedOut => f.write_str("timed out"),
            Self::Unreachable => f.write_str("unreachable"),
            Self::Reset => f.write_str("reset"),
            Self::Broken(cause) => f.write_str(cause),
        }
    }
}

impl error::Error for Outcome {}

impl From<io::Error> for Outcome {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused,
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Self::TimedOut,
            ErrorKind::NetworkUnreachable | ErrorKind::HostUnreachable => Self::Unreachable,
            ErrorKind::ConnectionReset => Self::Reset,
            _ => Self::Broken(error.to_string()),
        }
    }
}

/// How to connect.
#[derive(Clone, Copy, Debug)]
pub struct Dial {
    pub timeout: Duration,
    pub source_ip: Option<IpAddr>,
    pub source_port: Option<u16>,
}

impl Default for Dial {
    /// Long enough for an answer that must come, on a busy machine.
    fn default() -> Self {
        Self::within(Duration::from_secs(10))
    }
}

impl Dial {
    pub fn within(timeout: Duration) -> Self {
        Self {
            timeout,
            source_ip: None,
            source_port: None,
        }
    }
}

/// An open TCP or SCTP connection, or a UDP flow.
pub struct Connection {
    pub target: Target,
    pub socket: Socket,
}

impl Host {
    pub fn connect(&self, target: Target, dial: Dial) -> Result<Connection, Outcome> {
        let ip = target.address.ip();
        let socket = self
            .enter(|| target.protocol.socket(ip))
            .map_err(|error| Outcome::Broken(error.to_string()))?;
        let mut source = EVERYWHERE.nth(0).like(ip);
        if target.protocol == Protocol::Sctp {
            // Unbound, SCTP would offer the peer every address of the host, which NAT cannot follow.
            source = if ip.is_loopback() {
                ip
            } else {
                self.ips.like(ip)
            };
            // And it hides ICMP errors unless asked.
            let asked = if ip.is_ipv4() {
                setsockopt(&socket, sockopt::Ipv4RecvErr, &true)
            } else {
                setsockopt(&socket, sockopt::Ipv6RecvErr, &true)
            };
            asked.map_err(io::Error::from)?;
        }
        let source = SocketAddr::new(
            dial.source_ip.unwrap_or(source),
            dial.source_port.unwrap_or_else(fresh_port),
        );
        socket.bind(&source.into())?;
        establish(&socket, target.address, dial.timeout)?;
        let connection = Connection { target, socket };
        connection.set_timeout(dial.timeout)?;
        Ok(connection)
    }

    /// Connects, asks once and hangs up.
    pub fn ask(&self, target: Target, dial: Dial) -> Result<Reply, Outcome> {
        self.connect(target, dial)?.ask()
    }
}

/// An ICMP error that arrives during the `connect` call, as it does between namespaces, is only
/// noted on the socket until the first retransmission. Reading it saves that wait.
fn establish(socket: &Socket, address: SocketAddr, timeout: Duration) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() == Some(Errno::EINPROGRESS as i32) => {
            socket.take_error()?.map_or(Ok(()), Err)?;
            let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
            let ready = loop {
                match poll(
                    &mut [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)],
                    timeout,
                ) {
                    Err(Errno::EINTR) => {}
                    result => break result? > 0,
                }
            };
            socket.take_error()?.map_or(Ok(()), Err)?;
            if !ready {
                return Err(ErrorKind::TimedOut.into());
            }
        }
        done => done?,
    }
    socket.set_nonblocking(false)
}

/// Ports in turn, since a reused one could revive an old flow. They lie outside the kernel's
/// own range and the NodePort range.
pub(super) fn fresh_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let n = NEXT.fetch_add(1, Ordering::Relaxed) % 12_000;
    (if n < 4_500 {
        61_000 + n
    } else {
        12_000 + n - 4_500
    }) as u16
}

impl Connection {
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.socket.set_read_timeout(Some(timeout))?;
        self.socket.set_write_timeout(Some(timeout))
    }

    pub fn ask(&self) -> Result<Reply, Outcome> {
        self.exchange(0, 0)
    }

    /// Sends at least `up` bytes and asks for at least `down`; both must arrive whole.
    pub fn exchange(&self, up: usize, down: usize) -> Result<Reply, Outcome> {
        let request = padded_line(&down.to_string(), up);
        for message in request.chunks(LARGEST_WRITE) {
            match (&self.socket).write_all(message) {
                // The host's own firewall stopped it. Whether by drop or by reject shows next.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
                sent => sent?,
            }
        }
        let mut answer = Vec::new();
        let mut buffer = vec![0; down.clamp(256, LARGEST_WRITE)];
        while answer.last() != Some(&b'\n') {
            match (&self.socket).read(&mut buffer) {
                Ok(0) => return Err(Outcome::Broken("closed by the peer".to_owned())),
                Ok(length) => answer.extend(&buffer[..length]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        let text = String::from_utf8_lossy(&answer);
        let reply = parse(&text, request.len()).filter(|_| answer.len() >= down);
        reply.ok_or_else(|| {
            Outcome::Broken(format!(
                "a wrong answer of {} bytes: {text:.120}",
                answer.len()
            ))
        })
    }
}

fn parse(answer: &str, sent: usize) -> Option<Reply> {
    let mut words = answer.split_whitespace();
    let reply = Reply {
        backend: words.next()?.to_owned(),
        local: words.next()?.parse().ok()?,
        source: words.next()?.parse().ok()?,
    };
    (words.next()?.parse() == Ok(sent)).then_some(reply)
}

pub(super) fn padded_line(text: &str, size: usize) -> Vec<u8> {
    let mut line = text.as_bytes().to_vec();
    line.resize(size.saturating_sub(1).max(line.len()), b' ');
    line.push(b'\n');
    line
}
