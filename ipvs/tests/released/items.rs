//! `portway_ipvs` as released.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};
use std::ops::{BitOr, BitOrAssign};
use std::str::FromStr;

use portway_ipvs::{
    Census, Client, Error, Family, Flags, Forwarding, Info, InvalidScheduler, Persistence,
    Protocol, RealServer, Request, Scheduler, ServerEntry, ServiceEntry, ServiceId, Stats,
    Timeouts, VirtualServer,
};

constants! {
    Scheduler::RR: Scheduler;
    Scheduler::WRR: Scheduler;
    Scheduler::LC: Scheduler;
    Scheduler::WLC: Scheduler;
    Scheduler::SH: Scheduler;
    Scheduler::MH: Scheduler;
    Flags::NONE: Flags;
    Flags::ONE_PACKET: Flags;
    Flags::HASH_FALLBACK: Flags;
    Flags::HASH_PORT: Flags;
}

structs! {
    InvalidScheduler {  }
    RealServer { address: SocketAddr, weight: u32, forwarding: Forwarding, upper_threshold: u32,
        lower_threshold: u32 }
    ServerEntry { server: RealServer, active: u32, inactive: u32, persistent: u32, stats: Stats }
    Persistence { timeout: u32, prefix_len: u8 }
    ServiceEntry { service: VirtualServer, stats: Stats }
    VirtualServer { id: ServiceId, scheduler: Scheduler, flags: Flags,
        persistence: Option<Persistence> }
    Info { version: (u8, u8, u8), connection_table_size: u32 }
    Stats { connections: u64, packets_in: u64, packets_out: u64, bytes_in: u64, bytes_out: u64,
        connection_rate: u64, packet_rate_in: u64, packet_rate_out: u64, byte_rate_in: u64,
        byte_rate_out: u64 }
    Timeouts { tcp: u32, tcp_fin: u32, udp: u32 }
}

enums! {
    Request { AddService(VirtualServer), UpdateService(VirtualServer), DeleteService(ServiceId),
        AddServer(ServiceId, RealServer), UpdateServer(ServiceId, RealServer),
        DeleteServer(ServiceId, SocketAddr) }
    Forwarding { Nat, Tunnel, DirectRoute, Other(u32) }
    Family { V4, V6 }
    Protocol { Tcp, Udp, Sctp }
    ServiceId { Address { protocol: Protocol, address: SocketAddr },
        Fwmark { family: Family, mark: u32 } }
}

variants! {
    Error { Unavailable, UnknownScheduler(Scheduler), PermissionDenied, AlreadyExists,
        NoSuchService, NoSuchServer, UnsupportedFamily, InvalidValue, Timeout,
        Malformed(&'static str), Io(std::io::Error) }
}

implements! {
    Census: Debug, Send, Sync;
    Client: Debug, Send, Sync;
    Error: Debug, Display, std::error::Error, From<std::io::Error>, Send, Sync;
    Request: Copy, Debug, Display, Eq, Send, Sync;
    InvalidScheduler: Copy, Debug, Display, Eq, std::error::Error, Send, Sync;
    Scheduler: Copy, Debug, Default, Display, Hash, FromStr<Err = InvalidScheduler>,
        TryFrom<&'static str, Error = InvalidScheduler>, Ord, Send, Sync;
    Forwarding: Copy, Debug, Default, Eq, Hash, Send, Sync;
    RealServer: Copy, Debug, Eq, Hash, Send, Sync;
    ServerEntry: Copy, Debug, Eq, Send, Sync;
    Family: Copy, Debug, Hash, Ord, Send, Sync;
    Flags: BitOrAssign, Copy, Debug, Default, Eq, BitOr<Output = Flags>, Hash, Send, Sync;
    Persistence: Copy, Debug, Eq, Hash, Send, Sync;
    Protocol: Copy, Debug, Display, Hash, Ord, Send, Sync;
    ServiceEntry: Copy, Debug, Eq, Send, Sync;
    ServiceId: Copy, Debug, Display, Hash, Ord, Send, Sync;
    VirtualServer: Copy, Debug, Eq, Hash, Send, Sync;
    Info: Copy, Debug, Eq, Send, Sync;
    Stats: Copy, Debug, Default, Eq, Send, Sync;
    Timeouts: Copy, Debug, Default, Eq, Send, Sync;
}

functions! {
    fn Census::open() -> Result<Census, Error>;
    fn Census::ipv4_services(this: &Census) -> Result<u32, Error>;
    fn Census::servers(this: &Census, id: ServiceId) -> Result<Option<Vec<RealServer>>, Error>;
    async fn Client::connect() -> Result<Client, Error>;
    async fn Client::apply(this: &mut Client, requests: &[Request]) -> Result<Vec<(usize, Error)>,
        Error>;
    async fn Client::services(this: &mut Client) -> Result<Vec<ServiceEntry>, Error>;
    async fn Client::service(this: &mut Client, id: ServiceId) -> Result<Option<ServiceEntry>,
        Error>;
    async fn Client::servers(this: &mut Client, id: ServiceId) -> Result<Vec<ServerEntry>, Error>;
    async fn Client::timeouts(this: &mut Client) -> Result<Timeouts, Error>;
    async fn Client::set_timeouts(this: &mut Client, timeouts: Timeouts) -> Result<(), Error>;
    async fn Client::info(this: &mut Client) -> Result<Info, Error>;
    fn Request::service(this: &Request) -> ServiceId;
    fn Scheduler::as_str(this: &Scheduler) -> &str;
    const fn RealServer::nat(address: SocketAddr, weight: u32) -> RealServer;
    const fn Family::of(address: IpAddr) -> Family;
    const fn Family::bits(this: Family) -> u8;
    const fn Flags::from_bits(bits: u32) -> Flags;
    const fn Flags::bits(this: Flags) -> u32;
    const fn Flags::contains(this: Flags, other: Flags) -> bool;
    const fn Persistence::per_address(timeout: u32, family: Family) -> Persistence;
    const fn Protocol::number(this: Protocol) -> u8;
    fn Protocol::from_number(number: u8) -> Option<Protocol>;
    const fn ServiceId::new(protocol: Protocol, address: SocketAddr) -> ServiceId;
    const fn ServiceId::family(this: &ServiceId) -> Family;
    const fn VirtualServer::new(id: ServiceId, scheduler: Scheduler) -> VirtualServer;
}
