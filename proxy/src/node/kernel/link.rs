//! The dummy link `kube-ipvs0`, which carries our routes.
//!
//! Calico handles IPVS traffic only where it finds a link of this name, and takes the address of a
//! `local` route on any other link for the host's own, to which no policy for pods applies.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::atomic::Ordering,
};

use anyhow::{Context, bail};
use futures::TryStreamExt;
use nix::errno::Errno;
use rtnetlink::{
    LinkDummy, LinkUnspec,
    packet_route::{
        AddressFamily,
        address::{AddressAttribute, AddressMessage},
        link::{LinkAttribute, LinkFlags, LinkMessage},
    },
};

use super::{
    Routing,
    routing::{LOOPBACK_INDEX, OURS, allow, is},
};

pub(super) const LINK: &str = "kube-ipvs0";
/// The kernel flushes a link's IPv4 routes when its last IPv4 address goes, so this one takes the
/// place of kube-proxy's. kube-proxy and the kubelet ignore a loopback address.
const PLACEHOLDER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, OURS);

impl Routing {
    pub(super) async fn link(&self) -> anyhow::Result<Option<LinkMessage>> {
        let request = self.handle.link().get().match_name(LINK.to_owned());
        let found = request.execute().try_next().await;
        allow(Errno::ENODEV, found).with_context(|| format!("cannot look for the link {LINK}"))
    }

    /// The link, if we made it and kube-proxy has not started using it.
    pub(super) async fn own_link(&self) -> anyhow::Result<Option<u32>> {
        let link = self.link().await?;
        match link.filter(|link| link.attributes.contains(&LinkAttribute::Group(OURS.into()))) {
            Some(link) if self.interfaces().await?.bound_by_kube_proxy.is_empty() => {
                Ok(Some(link.header.index))
            }
            _ => Ok(None),
        }
    }

    /// Returns whether anything had to be written.
    pub(super) async fn write_link(&self, wanted: bool) -> anyhow::Result<bool> {
        let write = async {
            if !wanted {
                let Some(index) = self.own_link().await? else {
                    return Ok(false);
                };
                allow(Errno::ENODEV, self.handle.link().del(index).execute().await)?;
                return Ok(true);
            }
            if self.lacks_dummy_links() || self.link().await?.is_some() {
                return Ok(false);
            }
            let mut link = LinkDummy::new(LINK).down().build();
            link.attributes.push(LinkAttribute::Group(OURS.into()));
            match self.handle.link().add(link).execute().await {
                Err(error) if is(&error, Errno::EOPNOTSUPP) => {
                    self.no_dummy_links.store(true, Ordering::Relaxed);
                    tracing::warn!(
                        "the kernel has no dummy links, so routes go on lo, where Calico applies no policy to IPVS traffic; if you run Calico, `modprobe dummy` and restart portway"
                    );
                    Ok(false)
                }
                result => anyhow::Ok(allow(Errno::EEXIST, result.map(|()| true))?),
            }
        };
        (write.await).with_context(|| format!("cannot change the link {LINK}"))
    }

    pub(super) fn lacks_dummy_links(&self) -> bool {
        self.no_dummy_links.load(Ordering::Relaxed)
    }

    /// The index of the link for new routes. An IPv6 route needs it to be up.
    pub(super) async fn link_for_routes(&self, ipv6: bool) -> anyhow::Result<u32> {
        self.write_link(true).await?;
        let header = match self.link().await? {
            Some(link) => link.header,
            None if self.lacks_dummy_links() => return Ok(LOOPBACK_INDEX),
            None => bail!("another program has just deleted the link {LINK}"),
        };
        if ipv6 && !header.flags.contains(LinkFlags::Up) {
            let up = LinkUnspec::new_with_index(header.index).up().build();
            let raised = self.handle.link().set(up).execute().await;
            raised.with_context(|| format!("cannot bring the link {LINK} up"))?;
        }
        Ok(header.index)
    }

    /// Takes Service addresses off kube-proxy's link.
    pub async fn unbind(&self, addresses: &[IpAddr]) -> anyhow::Result<()> {
        let Some(index) = self.link().await?.map(|link| link.header.index) else {
            return Ok(());
        };
        if addresses.iter().any(IpAddr::is_ipv4) {
            let mut request = self.handle.address().add(index, PLACEHOLDER.into(), 32);
            request.message_mut().header.scope = nix::libc::RT_SCOPE_HOST.into();
            allow(Errno::EEXIST, request.execute().await)
                .with_context(|| format!("cannot put {PLACEHOLDER} on {LINK}"))?;
        }
        for &address in addresses {
            let mut message = AddressMessage::default();
            message.header.index = index;
            (message.header.family, message.header.prefix_len) = match address {
                IpAddr::V4(_) => (AddressFamily::Inet, 32),
                IpAddr::V6(_) => (AddressFamily::Inet6, 128),
            };
            message.attributes.push(AddressAttribute::Local(address));
            let deleted = self.handle.address().del(message).execute().await;
            allow(Errno::EADDRNOTAVAIL, deleted)
                .with_context(|| format!("cannot take {address} off {LINK}"))?;
        }
        Ok(())
    }

    /// Makes the link that kube-proxy left ours, or deletes it if we need none.
    pub async fn inherit_link(&self, needed: bool) -> anyhow::Result<()> {
        let Some(index) = self.link().await?.map(|link| link.header.index) else {
            return Ok(());
        };
        let result = if needed {
            let mut link = LinkUnspec::new_with_index(index).build();
            link.attributes.push(LinkAttribute::Group(OURS.into()));
            self.handle.link().set(link).execute().await
        } else {
            self.handle.link().del(index).execute().await
        };
        allow(Errno::ENODEV, result).with_context(|| format!("cannot change the link {LINK}"))
    }
}
