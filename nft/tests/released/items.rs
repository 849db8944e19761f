//! `portway_nft` as released.

use std::borrow::Cow;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::time::Duration;

use netlink_packet_core::NetlinkBuffer;
use nftables::stmt::NATFamily;
use nftables::types::{NfChainType, NfHook};
use nix::errno::Errno;
use portway_nft::rule::{
    ACCEPT, DROP, Expression, Family, Hook, MetaKey, REJECT, RESET, Statement, and, any_of, assign,
    concat, ct, ct_original, ct_reply, destination_port, destination_type, dispatch, dnat, has,
    header, is, is_in, is_not, is_not_in, jump, learn, look_up, masquerade, meta, number, or,
    prefix, range, source_type, word,
};
use portway_nft::wire::{attributes, error_code, find, messages, text};
use portway_nft::{
    Chain, Change, Element, Error, Field, Layout, Monitor, Record, Rules, Set, SetKind, Table,
    Value, ignore_sender,
};

constants! {
    ACCEPT: Statement;
    DROP: Statement;
    REJECT: Statement;
    RESET: Statement;
}

aliases! {
    Family = NATFamily;
    Hook = NfHook;
    MetaKey = nftables::expr::MetaKey;
    Expression = nftables::expr::Expression<'static>;
    Statement = nftables::stmt::Statement<'static>;
}

structs! {
    Element { set: Cow<'static, str>, key: Vec<Value>, end: Vec<Value>, value: Vec<Value> }
    Chain { name: String, hook: Option<(NfChainType, NfHook, i32)>, rules: Rules }
    Layout { sets: Vec<Set>, chains: Vec<Chain>, defaults: Vec<Chain> }
    Set { name: Cow<'static, str>, key: Vec<Field>, value: Vec<Field>, kind: SetKind }
    Record { map: Cow<'static, str>, ipv6: bool, seconds: u32 }
}

public_fields! {
    Table { timeout: Duration, patience: Duration }
}

enums! {
    Change { Add(Element), Delete(Element) }
    Value { Address(IpAddr), Protocol(u8), Port(u16), Number(u32), Jump(String) }
    Field { Ipv4, Ipv6, Protocol, Port, PortOf(&'static str), Number, Jump }
    Rules { Typed(Vec<Vec<nftables::stmt::Statement<'static>>>), Source(Vec<String>),
        Record(Record) }
    SetKind { Exact, Ranges, Learned { size: u32, timeout: Option<u32> } }
}

variants! {
    Error { PermissionDenied, Spawn(std::io::Error), Timeout(Duration), Crashed(i32), Busy,
        Rejected(String), Kernel { request: String, errno: Errno }, Socket(std::io::Error) }
}

implements! {
    Change: Clone, Debug, Eq, Send, Sync;
    Element: Clone, Debug, Hash, Ord, Send, Sync;
    Value: Clone, Debug, Hash, Ord, Send, Sync;
    Error: Debug, Display, std::error::Error, From<std::io::Error>, Send, Sync;
    Chain: Clone, Debug, PartialEq, Send, Sync;
    Field: Copy, Debug, Eq, Send, Sync;
    Layout: Clone, Debug, Default, PartialEq, Send, Sync;
    Rules: Clone, Debug, PartialEq, Send, Sync;
    Set: Clone, Debug, Eq, Send, Sync;
    SetKind: Copy, Debug, Eq, Send, Sync;
    Monitor: Send, Sync;
    Record: Clone, Debug, Eq, Send, Sync;
    Table: Send, Sync;
}

functions! {
    fn word(text: impl Into<String>) -> Expression;
    fn number(value: u32) -> Expression;
    fn prefix(address: IpAddr, length: u8) -> Expression;
    fn any_of(values: impl IntoIterator<Item = Expression>) -> Expression;
    fn range(first: u32, last: u32) -> Expression;
    fn concat(parts: impl Into<Vec<Expression>>) -> Expression;
    fn header(protocol: &'static str, field: &'static str) -> Expression;
    fn destination_port() -> Expression;
    fn meta(key: MetaKey) -> Expression;
    fn ct(key: &str) -> Expression;
    fn ct_original(key: impl Into<String>) -> Expression;
    fn ct_reply(key: impl Into<String>) -> Expression;
    fn source_type() -> Expression;
    fn destination_type() -> Expression;
    fn and(value: Expression, mask: Expression) -> Expression;
    fn or(value: Expression, bits: Expression) -> Expression;
    fn look_up(key: Expression, map: &str) -> Expression;
    fn is(left: Expression, right: Expression) -> Statement;
    fn is_not(left: Expression, right: Expression) -> Statement;
    fn has(flags: Expression, flag: &str) -> Statement;
    fn is_in(key: Expression, set: &str) -> Statement;
    fn is_not_in(key: Expression, set: &str) -> Statement;
    fn jump(chain: &'static str) -> Statement;
    fn dispatch(key: Expression, map: &str) -> Statement;
    fn assign(key: Expression, value: Expression) -> Statement;
    fn learn(key: Expression, set: &str) -> Statement;
    fn dnat(family: NATFamily, target: Expression) -> Statement;
    fn masquerade(ports: &RangeInclusive<u16>) -> Statement;
    fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])>;
    fn error_code(message: &NetlinkBuffer<&[u8]>) -> Option<i32>;
    fn find(bytes: &[u8], wanted: u16) -> Option<&[u8]>;
    fn messages(bytes: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>>;
    fn text(bytes: &[u8]) -> &str;
    fn Change::element(this: &Change) -> &Element;
    fn Change::is_add(this: &Change) -> bool;
    fn Element::new(set: impl Into<Cow<'static, str>>, key: impl Into<Vec<Value>>) -> Element;
    fn Error::is_not_found(this: &Error) -> bool;
    fn Chain::new(name: &str,
        rules: impl IntoIterator<Item = Vec<nftables::stmt::Statement<'static>>>) -> Chain;
    fn Chain::filter(this: Chain, hook: NfHook, priority: i32) -> Chain;
    fn Chain::route(this: Chain, priority: i32) -> Chain;
    fn Chain::nat(this: Chain, hook: NfHook, priority: i32) -> Chain;
    fn Set::new(name: impl Into<Cow<'static, str>>, key: impl Into<Vec<Field>>) -> Set;
    async fn Monitor::changed(this: &mut Monitor) -> std::io::Result<()>;
    fn Monitor::drain(this: &mut Monitor) -> std::io::Result<bool>;
    fn ignore_sender(socket: &impl AsFd, port: u32) -> std::io::Result<()>;
    fn Table::open(name: &str) -> Result<Table, Error>;
    fn Table::monitor(this: &mut Table) -> Result<Monitor, Error>;
    async fn Table::ensure(this: &mut Table, layout: &Layout) -> Result<bool, Error>;
    fn Table::trim(this: &mut Table, layout: &Layout) -> Result<bool, Error>;
    fn Table::commit(this: &mut Table, changes: &[Change]) -> Result<(), Error>;
    fn Table::elements[T: Ord](this: &mut Table, set: &Set, convert: impl Fn(Element) -> T)
        -> Result<Vec<T>, Error>;
    fn Table::set_names(this: &mut Table) -> Result<Vec<String>, Error>;
    fn Table::exists(this: &mut Table) -> Result<bool, Error>;
    fn Table::delete(this: &mut Table) -> Result<(), Error>;
}
