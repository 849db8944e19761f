//! The guest and its control plane, each started when a walk first needs it.

use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;

use super::step;
use crate::guest_cluster::{GuestCluster, GuestNode, Materials};
use crate::net::Host;

pub struct Machines<'a> {
    materials: &'a Materials,
    outside: &'a Host,
    logs: PathBuf,
    cluster: Option<GuestCluster>,
    node: Option<Rc<GuestNode>>,
}

impl<'a> Machines<'a> {
    pub fn new(materials: &'a Materials, outside: &'a Host, logs: PathBuf) -> Self {
        Self {
            materials,
            outside,
            logs,
            cluster: None,
            node: None,
        }
    }

    pub(super) fn node(&mut self) -> Result<Rc<GuestNode>> {
        let boot = || GuestNode::boot(self.materials, self.outside, &self.logs);
        let node = match self.node.take() {
            Some(node) => node,
            None => step("the node boots", boot)?.into(),
        };
        Ok(self.node.insert(node).clone())
    }

    pub(super) fn cluster(&mut self) -> Result<&GuestCluster> {
        let node = self.node()?;
        let cluster = match self.cluster.take() {
            Some(cluster) => cluster,
            None => step("the cluster starts", || GuestCluster::start(node))?,
        };
        Ok(self.cluster.insert(cluster))
    }

    /// Saves the logs of whatever runs, and stops it.
    pub fn shut_down(self) {
        let of_node = self.node.iter().map(|node| node.save_evidence());
        let of_cluster = self.cluster.iter().map(GuestCluster::save_evidence);
        for error in of_node.chain(of_cluster).filter_map(Result::err) {
            println!("warning: some logs are missing: {error:#}");
        }
    }
}
