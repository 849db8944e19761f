//! Reads IPVS back. It has no notifications, so virtual servers are compared in turn.

use std::time::Duration;

use portway_ipvs::{Error, RealServer, ServerEntry, VirtualServer};

use super::{ActualServer, EDITED, VirtualServers};
use crate::{
    desired::datapath::{AddrPort, TAG, frontend_of, service_id},
    model::Socket,
    node::kernel::Kernel,
    support::collections::{HashMap, HashSet},
};

/// Keeps an idle node idle, at the price of a longer round in a large cluster.
const CHEAP_CHECKS: usize = 8;
const CHEAP_LIST: usize = 64;
const LONGEST_ROUND_SECONDS: usize = 600;

impl VirtualServers {
    /// Lists the virtual servers and reads those that are not as thought; returns how many.
    pub async fn observe(&mut self, kernel: &mut impl Kernel) -> Result<usize, Error> {
        let listed: HashMap<Socket, VirtualServer> = (kernel.virtual_servers().await?.into_iter())
            .filter_map(|entry| Some((frontend_of(entry.service.id)?, entry.service)))
            .collect();
        self.unlisted_for = 0;
        let is_tagged = |frontend: &Socket| {
            listed
                .get(frontend)
                .is_some_and(|service| service.flags.contains(TAG))
        };
        self.ceded.retain(is_tagged);
        let is_ours = |frontend: &Socket| {
            self.actual.contains_key(frontend)
                || is_tagged(frontend) && !self.ceded.contains(frontend)
        };
        let foreign: HashSet<_> = listed
            .keys()
            .filter(|frontend| !is_ours(frontend))
            .copied()
            .collect();
        let mut suspects: Vec<_> = (listed.keys().filter(|frontend| is_ours(frontend)))
            .chain(
                self.actual
                    .keys()
                    .filter(|frontend| !listed.contains_key(frontend)),
            )
            .filter(|frontend| {
                self.actual.get(frontend).map(|actual| &actual.service) != listed.get(frontend)
            })
            .copied()
            .collect();
        self.requeue.extend(self.foreign.difference(&foreign));
        self.foreign = foreign;
        let mut wrong = 0;
        if listed.is_empty() {
            // After a flush there is nothing to read, and every moment counts.
            wrong = std::mem::take(&mut self.actual).len();
            self.pending.extend(suspects.drain(..));
        }
        for frontend in suspects {
            wrong += usize::from(self.reload(kernel, frontend).await?);
        }
        Ok(wrong)
    }

    /// Comparisons a second, so that a round takes about `period`.
    fn pace(&self, period: Duration) -> usize {
        let total = self.actual.len();
        (total.div_ceil(period.as_secs().max(1) as usize))
            .min(CHEAP_CHECKS.max(total / LONGEST_ROUND_SECONDS))
    }

    /// Compares one second's share of the virtual servers. One that is wrong has all the others
    /// listed at once, since a flush takes them all.
    pub async fn verify(
        &mut self,
        kernel: &mut impl Kernel,
        period: Duration,
    ) -> Result<usize, Error> {
        let count = self.pace(period);
        if self.unverified.len() > self.actual.len() {
            (self.unverified).retain(|frontend| self.actual.contains_key(frontend));
        }
        let new_round = self.unverified.len() < count.max(1);
        if new_round {
            let round = self.frontends().collect();
            let rest = std::mem::replace(&mut self.unverified, round);
            self.unverified.extend(rest);
        }
        let (mut checked, mut wrong) = (0, 0);
        while checked < count
            && let Some(frontend) = self.unverified.pop()
        {
            let Some(actual) = self.actual.get(&frontend) else {
                continue;
            };
            // The virtual server's own settings are in the list, which is read once a round.
            let found = kernel.real_servers(service_id(frontend)).await;
            if !found.is_ok_and(|found| weights(found) == actual.servers) {
                wrong += usize::from(self.reload(kernel, frontend).await?);
            }
            checked += 1;
        }
        // A round over few of ours is short, but a list has all of kube-proxy's too.
        self.unlisted_for += 1;
        let is_due =
            self.foreign.len() <= CHEAP_LIST || self.unlisted_for as u64 >= period.as_secs();
        if wrong > 0 || new_round && is_due {
            wrong += self.observe(kernel).await?;
        }
        Ok(wrong)
    }

    /// Reads one virtual server, and returns whether another program has changed it.
    pub(super) async fn reload(
        &mut self,
        kernel: &mut impl Kernel,
        frontend: Socket,
    ) -> Result<bool, Error> {
        let id = service_id(frontend);
        let mut found = None;
        if let Some(entry) = kernel.virtual_server(id).await? {
            // `ipvsadm -E` clears the tag, but not our memory of it.
            if entry.service.flags.contains(TAG)
                || self.exists(frontend)
                || self.is_adopting(frontend)
            {
                let servers = weights(kernel.real_servers(id).await?);
                found = Some(ActualServer {
                    service: entry.service,
                    servers,
                });
                self.foreign.remove(&frontend);
            } else {
                self.foreign.insert(frontend);
            }
        }
        let is_own_doing = self.unanswered.remove(&frontend);
        if self.actual.get(&frontend) == found.as_ref() {
            return Ok(false);
        }
        // One that nobody has asked for yet may be an earlier run's; pruning decides about it.
        if self.wanted.contains_key(&frontend) || self.draining.contains_key(&frontend) {
            self.pending.insert(frontend);
        }
        match found {
            Some(found) => self.actual.insert(frontend, found),
            None => self.actual.remove(&frontend),
        };
        Ok(!is_own_doing)
    }

    /// Our virtual servers that are neither wanted nor already on their way out.
    pub fn unwanted(&self) -> Vec<Socket> {
        let accounted = |frontend: &Socket| {
            self.wanted.contains_key(frontend)
                || self.draining.contains_key(frontend)
                || self.pending.contains(frontend)
        };
        self.frontends()
            .filter(|frontend| !accounted(frontend))
            .collect()
    }
}

fn weights(servers: Vec<ServerEntry>) -> Vec<(AddrPort, u32)> {
    let weigh = |server: RealServer| match server == RealServer::nat(server.address, server.weight)
    {
        true => server.weight,
        false => EDITED,
    };
    let mut weights: Vec<_> = (servers.into_iter())
        .map(|entry| (entry.server.address.into(), weigh(entry.server)))
        .collect();
    weights.sort_unstable();
    weights
}
