//! Our routes.

use std::{net::IpAddr, sync::atomic::AtomicBool};

use anyhow::{Context, anyhow};
use futures::{StreamExt, TryStreamExt, stream};
use netlink_sys::{AsyncSocket, TokioSocket, protocols::NETLINK_ROUTE};
use nix::errno::Errno;
use rtnetlink::{
    Error, Handle, IpVersion, RouteMessageBuilder,
    packet_core::{
        NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
    },
    packet_route::{
        AddressFamily, RouteNetlinkMessage,
        route::{
            RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteScope,
            RouteType,
        },
        rule::RuleMessage,
    },
};

use super::link::LINK;
use crate::{
    desired::datapath::{Route, RouteKind},
    support::supervisor::Essential,
};

/// Proves that a route or a link is ours, as their protocol and group. It is also our routes' metric,
/// so that they stand beside the kernel's own, and the number of our routing table.
pub(super) const OURS: u8 = 201;
pub(super) const LOCAL_TABLE: u8 = 255;
pub(super) const LOOPBACK_INDEX: u32 = 1;
const IPV6_MINIMUM_MTU: u32 = 1280;
/// Their answers must fit in the socket's buffer together.
const REQUESTS_IN_FLIGHT: usize = 64;

/// A route of ours, as the kernel has it.
#[derive(Clone, Copy, Debug)]
pub(super) struct InstalledRoute {
    pub route: Route,
    pub source: Option<IpAddr>,
    /// Where release 0.1.0 put it.
    pub on_loopback: bool,
}

impl Route {
    /// Without a source, the host would connect to an IPv4 VIP from that VIP, and those connections
    /// would break when another proxy takes over and the route goes.
    pub(super) fn needs_source(self) -> bool {
        self.kind == RouteKind::Local && self.address.is_ipv4()
    }

    fn message(self, link: Option<u32>, source: Option<IpAddr>) -> RouteMessage {
        let mut message = RouteMessageBuilder::<IpAddr>::new()
            .priority(OURS.into())
            .build();
        message.attributes.extend(link.map(RouteAttribute::Oif));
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

    /// `None` unless it is one of ours.
    fn decode(message: &RouteMessage) -> Option<InstalledRoute> {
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
        ours.then(|| InstalledRoute {
            route,
            source,
            on_loopback: (message.attributes).contains(&RouteAttribute::Oif(LOOPBACK_INDEX)),
        })
    }
}

pub struct Routing {
    _connection: Essential,
    pub(super) handle: Handle,
    pub(super) no_dummy_links: AtomicBool,
    port: u32,
}

impl Routing {
    pub fn open() -> anyhow::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_ROUTE).context("cannot open a routing socket")?;
        let port = socket.socket_mut().bind_auto()?.port_number();
        // Lets the kernel leave other programs' routes out of a list.
        socket.socket_ref().set_netlink_get_strict_chk(true)?;
        let (connection, handle, _) = rtnetlink::from_socket(socket);
        Ok(Self {
            _connection: Essential::spawn("the routing socket", connection),
            handle,
            no_dummy_links: AtomicBool::new(false),
            port,
        })
    }

    pub(super) fn port(&self) -> u32 {
        self.port
    }

    /// Our routes and their sources.
    pub async fn routes(&self) -> anyhow::Result<Vec<(Route, Option<IpAddr>)>> {
        let installed = self.installed().await?.into_iter();
        Ok(installed.map(|found| (found.route, found.source)).collect())
    }

    pub(super) async fn installed(&self) -> anyhow::Result<Vec<InstalledRoute>> {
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
        let link = match adding {
            true => self.link_for_routes(has_ipv6(routes)).await,
            false => Ok(0),
        };
        let write = async |route: &Route| {
            let link = *link.as_ref().map_err(|error| anyhow!("{error:#}"))?;
            if !adding {
                return (self.delete(*route, None).await).context("cannot delete its route");
            }
            let request = self.handle.route().add(route.message(Some(link), source));
            match request.replace().execute().await {
                Err(error) if is(&error, Errno::EACCES) => Err(anyhow!(
                    "cannot add its route, since IPv6 is off on {LINK}; set net.ipv6.conf.{LINK}.disable_ipv6 to 0"
                )),
                added => added.context("cannot add its route"),
            }
        };
        stream::iter(routes)
            .map(write)
            .buffered(REQUESTS_IN_FLIGHT)
            .collect()
            .await
    }

    async fn delete(&self, route: Route, link: Option<u32>) -> Result<(), Error> {
        let request = self.handle.route().del(route.message(link, None));
        allow(Errno::ESRCH, request.execute().await)
    }

    /// Deletes routes from the loopback device, after adding a twin of each if they are `staying`.
    /// Replacing one would move it too, but Calico would not hear that it had left.
    pub(super) async fn leave_loopback(
        &self,
        found: &[InstalledRoute],
        staying: bool,
    ) -> anyhow::Result<()> {
        let routes = Vec::from_iter(found.iter().map(|found| found.route));
        let link = match staying {
            true => Some(self.link_for_routes(has_ipv6(&routes)).await?),
            false => None,
        };
        if link == Some(LOOPBACK_INDEX) {
            return Ok(());
        }
        for InstalledRoute { route, source, .. } in found {
            // If the twin is refused, the write that follows replaces the route or says why not.
            if !staying || self.append(route.message(link, *source)).await.is_ok() {
                self.delete(*route, Some(LOOPBACK_INDEX)).await?;
            }
        }
        Ok(())
    }

    async fn append(&self, route: RouteMessage) -> Result<(), Error> {
        let mut request = NetlinkMessage::from(RouteNetlinkMessage::NewRoute(route));
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE | NLM_F_APPEND;
        let answer = self.handle.clone().request(request)?.next().await;
        match answer.map(|message| message.payload) {
            Some(NetlinkPayload::Error(error)) if error.code.is_some() => {
                allow(Errno::EEXIST, Err(Error::NetlinkError(error)))
            }
            _ => Ok(()),
        }
    }

    /// Puts the link and the rule for a mark in place, or removes them. Returns whether anything had
    /// to be written.
    pub async fn plumb(&self, link: bool, mark: Option<u32>) -> anyhow::Result<bool> {
        Ok(self.write_rule(mark).await? | self.write_link(link).await?)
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
        let (rules, _) = self.rules().await?;
        let rules = rules
            .iter()
            .map(|rule| format!("routing rule {} to table {OURS}", family(rule)));
        Ok(rules
            .chain(self.own_link().await?.map(|_| format!("link {LINK}")))
            .collect())
    }
}

fn has_ipv6(routes: &[Route]) -> bool {
    routes.iter().any(|route| route.address.is_ipv6())
}

pub(super) fn families() -> impl Iterator<Item = (AddressFamily, IpVersion)> {
    let v6 = super::interfaces::has_ipv6().then_some((AddressFamily::Inet6, IpVersion::V6));
    [(AddressFamily::Inet, IpVersion::V4)].into_iter().chain(v6)
}

pub(super) fn is(error: &Error, errno: Errno) -> bool {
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
