//! Finds the bridge that a network plugin has put pods on.

use std::net::IpAddr;

use futures::TryStreamExt;
use rtnetlink::packet_route::{
    address::AddressAttribute,
    link::{InfoKind, LinkAttribute, LinkInfo},
};

use super::Routing;

impl Routing {
    /// Whether any bridge has such an address.
    pub async fn has_bridge_with(&self, wanted: impl Fn(IpAddr) -> bool) -> anyhow::Result<bool> {
        let addresses: Vec<_> = self.handle.address().get().execute().try_collect().await?;
        let is_wanted =
            |attribute: &_| matches!(attribute, AddressAttribute::Address(ip) if wanted(*ip));
        let is_bridge = |attribute: &_| matches!(attribute, LinkAttribute::LinkInfo(info) if info.contains(&LinkInfo::Kind(InfoKind::Bridge)));
        for address in addresses {
            if address.attributes.iter().any(is_wanted) {
                let request = self.handle.link().get().match_index(address.header.index);
                let link = request.execute().try_next().await?;
                if link.is_some_and(|link| link.attributes.iter().any(is_bridge)) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
