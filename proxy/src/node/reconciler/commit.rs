//! Writes what is staged.

use std::time::Instant;

use super::{Reconciler, SyncReport, report::Scope, table::Stage};
use crate::{
    desired::datapath::{IpvsRouting, ruleset::Spared},
    node::kernel::Kernel,
};

impl<K: Kernel> Reconciler<K> {
    /// Whatever fails stays staged, and holds up only its own frontend.
    pub async fn commit(&mut self, report: &mut SyncReport) {
        self.prepare(report).await;
        if self.servers.is_settled() && self.routes.is_settled() {
            self.table
                .write(&mut self.kernel, Stage::Prepare..=Stage::Switch, report);
        } else {
            self.table
                .write(&mut self.kernel, Stage::Prepare..=Stage::Prepare, report);
            self.write_routes(true, report).await;
            self.servers.add_capacity(&mut self.kernel, report).await;
            self.table
                .write(&mut self.kernel, Stage::Switch..=Stage::Switch, report);
            let deadline = Instant::now() + self.settings.drain_timeout;
            self.servers
                .remove_capacity(&mut self.kernel, deadline, report)
                .await;
            self.write_routes(false, report).await;
        }
        // Always a transaction of its own: a packet that the old rules have just translated must
        // still find their masquerading at the next hook.
        self.table
            .write(&mut self.kernel, Stage::Clear..=Stage::Clear, report);

        let mut cleanup = self.flows.take(|frontend| {
            let is_pending = self.table.is_pending(frontend) || self.servers.is_pending(frontend);
            !is_pending && !self.servers.is_draining(frontend)
        });
        if report.is_node_wide() {
            self.flows.damaged = true;
        } else {
            let repaired = std::mem::take(&mut self.flows.damaged);
            if repaired {
                cleanup.repaired.extend(self.frontends.keys());
            }
            let ranges = (self.table.ranges.as_ref()).map_or(&[][..], |ranges| &ranges.services);
            if repaired || self.flows.guarded != ranges {
                self.flows.guarded = ranges.to_vec();
                cleanup.guarded.extend(ranges);
            }
        }
        if !cleanup.is_empty() {
            self.kernel.sweep(cleanup);
        }
        for frontend in std::mem::take(&mut self.servers.requeue) {
            let owner = self
                .frontends
                .get(&frontend)
                .and_then(|state| state.owner.as_ref());
            report
                .restage
                .extend(owner.or(self.waiting.get(&frontend)).cloned());
        }
    }

    /// Puts in place what elements, routes and virtual servers rely on.
    async fn prepare(&mut self, report: &mut SyncReport) {
        let routing = self.routing();
        let grown = self
            .table
            .grow(&mut self.kernel, &self.settings, routing)
            .await;
        report.check(Scope::Table, grown);
        if routing != IpvsRouting::Nothing {
            self.write_rule_and_link(routing, report).await;
        }
    }

    pub(super) fn routing(&self) -> IpvsRouting {
        if self.routes.has_counted() {
            IpvsRouting::Fwmark
        } else if self.expects_ipvs || self.needs_table() {
            IpvsRouting::Link
        } else {
            IpvsRouting::Nothing
        }
    }

    /// Returns whether anything had to be written.
    pub(super) async fn write_rule_and_link(
        &mut self,
        wanted: IpvsRouting,
        report: &mut SyncReport,
    ) -> bool {
        if self.rule_and_link == Some(wanted) || matches!(self.table.spared, Spared::Everything) {
            return false;
        }
        let mark = (wanted == IpvsRouting::Fwmark).then_some(self.settings.steering_mark);
        let result = self
            .kernel
            .plumb(wanted != IpvsRouting::Nothing, mark)
            .await;
        let wrote = matches!(result, Ok(true));
        self.rule_and_link = report.check(Scope::Node, result).then_some(wanted);
        wrote
    }

    async fn write_routes(&mut self, adding: bool, report: &mut SyncReport) {
        let mut routes = self.routes.pending(adding);
        // An address must not become local before its guard is in place, nor stop being local
        // while the table still claims it.
        routes.retain(|route| !report.blocks_address(route.address));
        if routes.is_empty() {
            return;
        }
        let results = self.kernel.write_routes(&routes, adding).await;
        for (route, result) in routes.into_iter().zip(results) {
            if report.check(Scope::Address(route.address), result) {
                self.routes.set_present(route, adding);
            }
        }
    }
}
