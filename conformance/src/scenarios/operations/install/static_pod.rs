//! `deploy/standalone/static-pod.yaml`.

use std::fs;

use super::checks::{holds_nothing_of_portway, serves_a_file};
use super::{Machines, step};
use crate::scenarios::prelude::*;

pub fn needs_no_api_server(machines: &mut Machines) -> Result<()> {
    let node = machines.node()?;
    step("the static pod serves a file", || {
        let manifest = fs::read_to_string(checkout("deploy/standalone/static-pod.yaml"))?;
        node.write("/etc/kubernetes/manifests", "portway.yaml", &manifest)?;
        node.runs_one_pod()?;
        serves_a_file(&node)
    })?;
    // A kubelet removes no pod until it has heard from the API server.
    let cluster = machines.cluster()?;
    step("the static pod is removed", || {
        cluster.runs(&["portway-static-node"])?;
        node.sh("rm /etc/kubernetes/manifests/portway.yaml")?;
        cluster.runs(&[])?;
        // It refuses for as long as the proxy runs.
        eventually(|| node.sh("portway cleanup"))?;
        holds_nothing_of_portway(&node)
    })
}
