//! A kube-proxy on this node, and what living with it takes.

use super::{Check, Finding};
use crate::{
    config::Config,
    model::{DataPath, Role},
    node::takeover::{KubeProxy, Leftovers},
};

const CHECK: Check = Check("kube-proxy");

pub(super) async fn check(config: &Config, path: DataPath) -> Finding {
    let is_companion = config.policy.role == Role::Companion;
    let Some(found) = KubeProxy::find(config).await else {
        let survey = Leftovers::survey()
            .await
            .ok()
            .filter(|_| config.takes_over());
        if let Some(leftovers) = survey.filter(|leftovers| !leftovers.is_empty()) {
            return CHECK.warn(
                format!("none was found, but it has left {}", leftovers.describe().join(", ")),
                "a running portway removes that within one sync period; if it comes back, keep kube-proxy's DaemonSet off this node",
            );
        }
        return match is_companion && config.uses_api() {
            true => CHECK.warn(
                "none was found, and a companion serves only annotated or labelled Services",
                "start kube-proxy on this node, or run portway without --companion",
            ),
            false => CHECK.ok("none is running"),
        };
    };
    if config.takes_over() {
        return CHECK.fail(
            format!("{found} is running, and portway cannot take over until it stops"),
            "keep kube-proxy's DaemonSet off this node; if it is a static pod or part of another program, turn it off there, or run portway with --companion",
        );
    }
    if found.mode == Some("ipvs") && path == DataPath::Ipvs {
        let excluded = found.excluded_cidrs().await;
        let excluded = excluded.as_ref().unwrap_or(&config.excluded_cidrs);
        let missing: Vec<_> = (config.policy.vip_ranges.iter())
            .filter(|range| !excluded.iter().any(|wider| wider.contains(&range.cidr)))
            .map(|range| range.cidr.to_string())
            .collect();
        if !missing.is_empty() {
            return CHECK.warn(
                format!("{found} would delete the virtual servers of VIPs, so nftables balances them instead"),
                format!("add {} to kube-proxy's ipvs.excludeCIDRs", missing.join(",")),
            );
        }
    }
    CHECK.ok(format!("{found} is running beside portway"))
}
