//! Our routes, our routing rule and the link that network plugins look for.

use std::net::IpAddr;

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use netlink_sys::{AsyncSocket, TokioSocket, protocols::NETLINK_ROUTE};
use nix::errno::Errno;
use rtnetlink::{
    Error, Handle, IpVersion, LinkDummy, RouteMessageBuilder,
    packet_route::{
        AddressFamily,
        link::{LinkAttribute, LinkMessage},
        route::{
            RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteProtocol,
            RouteScope, RouteType,
        },
        rule::{RuleAction, RuleAttribute, RuleMessage},
    },
};

use crate::desired::datapath::{Route, RouteKind};

/// Proves that a route, a rule or a link is ours: their protocol, protocol and group. It is also
/// our routes' metric, so that they stand beside the kernel's own, and the number of our routing table.
pub(super) const OURS: u8 = 201;
const LOCAL_TABLE: u8 = 255;
const LOOPBACK_INDEX: u32 = 1;
const IPV6_MINIMUM_MTU: u32 = 1280;
/// After the local table and before the rules of network plugins.
const RULE_PRIORITY: u32 = 90;
/// Calico handles IPVS traffic only where it finds a link of this name.
pub(super) const LINK: &str = "kube-ipvs0";
/// Their answers must fit in the socket's buffer together.
const REQUESTS_IN_FLIGHT: usize = 64;

impl Route {
    /// Without a source, the host would connect to an IPv4 VIP from that VIP, and those connections
    /// would break when another proxy takes over and the route goes.
    pub(super) fn needs_source(self) -> bool {
        self.kind == RouteKind::Local && self.address.is_ipv4()
    }

    fn message(self, source: Option<IpAddr>) -> RouteMessage {
        let mut message = RouteMessageBuilder::<IpAddr>::new()
            .output_interface(LOOPBACK_INDEX)
            .priority(OURS.into())
            .build();
        let (address_family, destination_prefix_length) = match self.address {
            IpAddr::V4(_) => (AddressFamily::Inet, 32),
            IpAddr::V6(_) => (AddressFamily::Inet6, 128),
        };
        message.header = RouteHeader {
            address_family,
            destination_prefix_length,
            table: if self.kind == RouteKind::Local {
                LOCAL_TABLE
            } else {
                OURS
            },
            protocol: OURS.into(),
            scope: RouteScope::Host,
            kind: RouteType::Local,
            ..message.header
        };
        message
            .attributes
            .push(RouteAttribute::Destination(self.address.into()));
        let source = source.filter(|_| self.needs_source());
        message
            .attributes
            .extend(source.map(|address| RouteAttribute::PrefSource(address.into())));
        if self.address.is_ipv6() {
            // The kernel ignores "too big" errors for a local route, so the host would never learn
            // that a backend's path is narrower than the loopback device. It can still take in more.
            let metrics = [
                RouteMetric::Mtu(IPV6_MINIMUM_MTU),
                RouteMetric::Advmss(65_000),
            ];
            message
                .attributes
                .push(RouteAttribute::Metrics(metrics.into()));
        }
        message
    }

    /// With its source, if it is one of ours.
    fn decode(message: &RouteMessage) -> Option<(Self, Option<IpAddr>)> {
        let ip = |address: &RouteAddress| match address {
            RouteAddress::Inet(address) => Some(IpAddr::from(*address)),
            RouteAddress::Inet6(address) => Some(IpAddr::from(*address)),
            _ => None,
        };
        let (mut address, mut source, mut metric) = (None, None, 0);
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(destination) => address = ip(destination),
                RouteAttribute::PrefSource(preferred) => source = ip(preferred),
                RouteAttribute::Priority(priority) => metric = *priority,
                _ => {}
            }
        }
        let header = &message.header;
        let kind = match header.table {
            LOCAL_TABLE => RouteKind::Local,
            OURS => RouteKind::Steering,
            _ => return None,
        };
        let route = Self {
            address: address?,
            kind,
        };
        let ours = u8::from(header.protocol) == OURS
            && metric == u32::from(OURS)
            && header.kind == RouteType::Local
            && header.destination_prefix_length == if route.address.is_ipv4() { 32 } else { 128 };
        ours.then_some((route, source))
    }
}

pub struct Routing {
    pub(super) handle: Handle,
    port: u32,
}

impl Routing {
    pub fn open() -> anyhow::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_ROUTE).context("cannot open a routing socket")?;
        let port = socket.socket_mut().bind_auto()?.port_number();
        // Lets the kernel leave other programs' routes out of a list.
        socket.socket_ref().set_netlink_get_strict_chk(true)?;
        let (connection, handle, _) = rtnetlink::from_socket(socket);
        tokio::spawn(connection);
        Ok(Self { handle, port })
    }

    pub(super) fn port(&self) -> u32 {
        self.port
    }

    /// Our routes and their sources.
    pub async fn routes(&self) -> anyhow::Result<Vec<(Route, Option<IpAddr>)>> {
        let mut routes = Vec::new();
        for (address_family, _) in families() {
            let mut filter = RouteMessage::default();
            filter.header = RouteHeader {
                address_family,
                protocol: OURS.into(),
                ..RouteHeader::default()
            };
            let mut messages = self.handle.route().get(filter).execute();
            while let Some(message) = messages.try_next().await.context("cannot list routes")? {
                routes.extend(Route::decode(&message));
            }
        }
        Ok(routes)
    }

    pub async fn write(
        &self,
        routes: &[Route],
        adding: bool,
        source: Option<IpAddr>,
    ) -> Vec<anyhow::Result<()>> {
        let write = async |route: &Route| {
            if adding {
                let request = self.handle.route().add(route.message(source)).replace();
                request.execute().await.context("cannot add its route")
            } else {
                let result = self.handle.route().del(route.message(None)).execute().await;
                allow(Errno::ESRCH, result).context("cannot delete its route")
            }
        };
        stream::iter(routes)
            .map(write)
            .buffered(REQUESTS_IN_FLIGHT)
            .collect()
            .await
    }

    /// Puts the link and the rule for a mark in place, or removes them. Returns whether anything had
    /// to be written.
    pub async fn plumb(&self, link: bool, mark: Option<u32>) -> anyhow::Result<bool> {
        let mut wrote = false;
        let rules = self.rules().await?;
        let is_wanted = |rule: &RuleMessage| {
            mark.is_some_and(|mark| rule.attributes.contains(&RuleAttribute::FwMark(mark)))
        };
        for (family, _) in families() {
            if let Some(mark) = mark
                && !rules
                    .iter()
                    .any(|rule| rule.header.family == family && is_wanted(rule))
            {
                let request = self
                    .handle
                    .rule()
                    .add()
                    .table_id(OURS.into())
                    .action(RuleAction::ToTable);
                let mut request = request.priority(RULE_PRIORITY).fw_mark(mark);
                let message = request.message_mut();
                message.header.family = family;
                message.attributes.extend([
                    RuleAttribute::FwMask(mark),
                    RuleAttribute::Protocol(OURS.into()),
                ]);
                request
                    .execute()
                    .await
                    .context("cannot add the routing rule")?;
                wrote = true;
            }
        }
        for rule in rules.into_iter().filter(|rule| !is_wanted(rule)) {
            self.handle
                .rule()
                .del(rule)
                .execute()
                .await
                .context("cannot delete the routing rule")?;
            wrote = true;
        }
        Ok(self
            .write_link(link)
            .await
            .with_context(|| format!("cannot change the link {LINK}"))?
            || wrote)
    }

    /// Names the rules and the link of ours that are in place.
    pub async fn plumbing(&self) -> anyhow::Result<Vec<String>> {
        let family = |rule: &RuleMessage| {
            if rule.header.family == AddressFamily::Inet {
                "IPv4"
            } else {
                "IPv6"
            }
        };
        let rules = self.rules().await?;
        let rules = rules
            .iter()
            .map(|rule| format!("routing rule {} to table {OURS}", family(rule)));
        Ok(rules
            .chain(self.own_link().await?.map(|_| format!("link {LINK}")))
            .collect())
    }

    /// Our routing rules.
    async fn rules(&self) -> anyhow::Result<Vec<RuleMessage>> {
        let mut rules: Vec<RuleMessage> = Vec::new();
        for (_, version) in families() {
            let mut request = self.handle.rule().get(version);
            // A strict dump takes nothing but the family.
            let header = &mut request.message_mut().header;
            (header.table, header.action) = (0, RuleAction::Unspec);
            let found: Vec<_> = request
                .execute()
                .try_collect()
                .await
                .context("cannot list routing rules")?;
            rules.extend(found);
        }
        let ours = RuleAttribute::Protocol(RouteProtocol::from(OURS));
        rules.retain(|rule| rule.header.table == OURS && rule.attributes.contains(&ours));
        Ok(rules)
    }

    pub(super) async fn link(&self) -> anyhow::Result<Option<LinkMessage>> {
        let found = self
            .handle
            .link()
            .get()
            .match_name(LINK.to_owned())
            .execute()
            .try_next()
            .await;
        allow(Errno::ENODEV, found).with_context(|| format!("cannot look for the link {LINK}"))
    }

    /// The link, if we made it and kube-proxy has not started using it.
    async fn own_link(&self) -> anyhow::Result<Option<u32>> {
        let link = self
            .link()
            .await?
            .filter(|link| link.attributes.contains(&LinkAttribute::Group(OURS.into())));
        match link {
            Some(link) if self.interfaces().await?.bound_by_kube_proxy.is_empty() => {
                Ok(Some(link.header.index))
            }
            _ => Ok(None),
        }
    }

    async fn write_link(&self, wanted: bool) -> anyhow::Result<bool> {
        if !wanted {
            let Some(index) = self.own_link().await? else {
                return Ok(false);
            };
            allow(Errno::ENODEV, self.handle.link().del(index).execute().await)?;
            return Ok(true);
        }
        if self.link().await?.is_some() {
            return Ok(false);
        }
        let mut link = LinkDummy::new(LINK).down().build();
        link.attributes.push(LinkAttribute::Group(OURS.into()));
        match self.handle.link().add(link).execute().await {
            // Nothing of ours depends on it, so a kernel without dummy links is no fault.
            Err(error) if is(&error, Errno::EOPNOTSUPP) => Ok(false),
            result => Ok(allow(Errno::EEXIST, result.map(|()| true))?),
        }
    }
}

fn families() -> impl Iterator<Item = (AddressFamily, IpVersion)> {
    let v6 = super::interfaces::has_ipv6().then_some((AddressFamily::Inet6, IpVersion::V6));
    [(AddressFamily::Inet, IpVersion::V4)].into_iter().chain(v6)
}

fn is(error: &Error, errno: Errno) -> bool {
    matches!(error, Error::NetlinkError(message) if message.raw_code() == -(errno as i32))
}

pub(super) fn allow<T: Default>(errno: Errno, result: Result<T, Error>) -> Result<T, Error> {
    result.or_else(|error| {
        if is(&error, errno) {
            Ok(T::default())
        } else {
            Err(error)
        }
    })
}
