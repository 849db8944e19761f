//! The virtual servers of kube-proxy's IPVS mode, and the addresses that it bound for them.

use std::{
    collections::HashSet,
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::Context;
use portway_ipvs::{Client, Error, Request};
use tracing::info;

use super::{count, ipsets::Ipsets};
use crate::{
    desired::datapath::{TAG, frontend_of, service_id},
    model::Socket,
    node::kernel::{Routing, ipvs_if_loaded},
};

/// Also long enough for a connection that was being set up to show as open.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct IpvsLeftovers {
    /// Without those that we have adopted.
    pub frontends: Vec<Socket>,
    bound: HashSet<IpAddr>,
    routing: Routing,
    client: Option<Client>,
}

impl IpvsLeftovers {
    pub async fn survey(ipsets: &Ipsets) -> anyhow::Result<Self> {
        let routing = Routing::open()?;
        let interfaces = routing.interfaces().await?;
        let is_in_ipsets = |frontend: &Socket| {
            let node_port = (frontend.family(), frontend.protocol, frontend.port);
            ipsets.frontends.contains(frontend)
                || ipsets.node_ports.contains(&node_port)
                    && interfaces.addresses.contains(&frontend.address)
        };
        let (mut frontends, mut client) = (Vec::new(), None);
        if !ipsets.frontends.is_empty() {
            client = ipvs_if_loaded().await?;
        }
        if let Some(client) = &mut client {
            let servers = client
                .services()
                .await?
                .into_iter()
                .map(|entry| entry.service);
            let untagged = servers.filter(|server| !server.flags.contains(TAG));
            frontends.extend(
                untagged
                    .filter_map(|server| frontend_of(server.id))
                    .filter(is_in_ipsets),
            );
        }
        Ok(Self {
            frontends,
            bound: interfaces.bound_by_kube_proxy,
            routing,
            client,
        })
    }

    pub fn describe(&self) -> Vec<String> {
        let servers = count(self.frontends.len(), "virtual server");
        let addresses = format!("{} on kube-ipvs0", count(self.bound.len(), "address"));
        [
            (servers, self.frontends.len()),
            (addresses, self.bound.len()),
        ]
        .into_iter()
        .filter_map(|(line, number)| (number > 0).then_some(line))
        .collect()
    }

    /// A virtual server goes once its connections have ended, or after `drain`. An address goes
    /// with its last virtual server.
    pub async fn remove(mut self, drain: Duration) -> anyhow::Result<()> {
        let (deadline, mut said) = (Instant::now() + drain, false);
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if let Some(client) = &mut self.client {
                let overdue = Instant::now() >= deadline;
                for frontend in std::mem::take(&mut self.frontends) {
                    match delete_if_drained(client, frontend, overdue).await {
                        Ok(true) | Err(Error::NoSuchService) => {}
                        Ok(false) => self.frontends.push(frontend),
                        Err(error) => {
                            return Err(error).context(format!("cannot delete {frontend}"));
                        }
                    }
                }
            }
            let needed: HashSet<_> = self
                .frontends
                .iter()
                .map(|frontend| frontend.address)
                .collect();
            let unneeded: Vec<_> = self
                .bound
                .extract_if(|address| !needed.contains(address))
                .collect();
            self.routing.unbind(&unneeded).await?;
            if self.frontends.is_empty() {
                // It may carry our routes. If not, the reconciler deletes it.
                return self.routing.inherit_link(true).await;
            }
            if !std::mem::replace(&mut said, true) {
                let servers = count(self.frontends.len(), "virtual server");
                info!(
                    "waiting up to {drain:?} for the connections through {servers} of kube-proxy's"
                );
            }
        }
    }
}

/// Returns false if it must stay for its connections.
async fn delete_if_drained(
    client: &mut Client,
    frontend: Socket,
    overdue: bool,
) -> Result<bool, Error> {
    let id = service_id(frontend);
    if !overdue
        && client
            .servers(id)
            .await?
            .iter()
            .any(|server| server.active > 0)
    {
        return Ok(false);
    }
    // A new Service may have adopted it meanwhile.
    if (client.service(id).await?).is_none_or(|entry| entry.service.flags.contains(TAG)) {
        return Ok(true);
    }
    let failures = client.apply(&[Request::DeleteService(id)]).await?;
    (failures.into_iter().next()).map_or(Ok(true), |(_, error)| Err(error))
}
