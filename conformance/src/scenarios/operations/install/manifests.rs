//! The files in `deploy/`, installed with kubectl.

use super::checks::*;
use super::step;
use crate::guest_cluster::{GuestCluster, NODE_NAME};
use crate::scenarios::prelude::*;
use crate::world::has_line;

const BESIDE: [&str; 4] = [KUBE_PROXY, COMPANION, CONTROLLER, CONTROLLER];

pub fn swap_the_proxy_by_a_label(cluster: &GuestCluster) -> Result<()> {
    step("kube-proxy serves", || start_with_kube_proxy(cluster))?;
    step("kubectl apply", || {
        cluster.sh("kubectl apply -f deploy")?;
        patch_kube_proxy(cluster)?;
        cluster.runs(&BESIDE)?;
        portway_serves(cluster)?;
        publishes_a_name(cluster, "by-kubectl")?;
        // On the node, the companion's file is not there, and its role must be found all the same.
        let report = cluster.node.sh("portway doctor || true")?;
        has_line(&report, &["ok", "kube-proxy", "beside portway"])
    })?;
    step("the takeover", || {
        under_traffic(cluster, || {
            take_over(cluster, &[PROXY, CONTROLLER, CONTROLLER])?;
            portway_serves(cluster)
        })
    })?;
    step("questions in the pod", || answers_questions(cluster))?;
    step("the label is removed", || {
        under_traffic(cluster, || {
            cluster.stops(
                &[PROXY],
                &format!("kubectl label node {NODE_NAME} {LABEL}-"),
            )?;
            cluster.runs(&BESIDE)?;
            portway_serves(cluster)
        })
    })?;
    step("the hand-back", || {
        under_traffic(cluster, || {
            let script = "kubectl delete --ignore-not-found -f deploy
                kubectl apply -f deploy/uninstall/hand-back.yaml";
            cluster.stops(&[COMPANION, CONTROLLER], script)?;
            cluster.runs(&[KUBE_PROXY, HAND_BACK])
        })
    })?;
    step("kubectl delete", || {
        cluster.sh("kubectl delete -f deploy/uninstall/hand-back.yaml")?;
        is_uninstalled(cluster)
    })
}
