//! The kernel settings that Service traffic depends on.

use std::ops::RangeInclusive;

use super::{Check, Finding, Level};
use crate::{
    config::Config,
    model::{DataPath, DetectLocal, Role},
    node::{host, host::Sysctls, kernel::Routing},
};

const CHECK: Check = Check("sysctls");
const CONNTRACK_WARNING_PERCENT: u64 = 80;

pub(super) struct NodeSetup<'a> {
    pub config: &'a Config,
    pub path: DataPath,
    /// Before it has started, the settings that it makes itself prove nothing.
    pub is_running: bool,
    pub has_pod_bridge: bool,
}

pub(super) async fn has_pod_bridge(config: &Config) -> bool {
    let cidrs = &config.policy.cluster_cidrs;
    let is_pods = |address| cidrs.iter().any(|cidr| cidr.contains(&address));
    let find = async { Routing::open()?.has_bridge_with(is_pods).await };
    matches!(config.policy.detect_local, DetectLocal::BridgeInterface(_))
        || find.await.unwrap_or(false)
}

pub(super) fn check(sysctls: &Sysctls, node: &NodeSetup<'_>) -> Vec<Finding> {
    let policy = &node.config.policy;
    let has_ipv6 = (policy.cluster_cidrs.iter()).any(|range| range.addr().is_ipv6());
    let mut needs = Vec::new();
    let not_forwarded = "nothing is forwarded to backends";
    if node.is_running || policy.role == Role::Companion {
        needs.push(("net.ipv4.ip_forward", Level::Fail, not_forwarded));
    }
    if has_ipv6 {
        needs.push(("net.ipv6.conf.all.forwarding", Level::Fail, not_forwarded));
    }
    if node.is_running && node.path == DataPath::Ipvs {
        let levels = [Level::Fail, Level::Warn, Level::Warn];
        let settings = host::IPVS_SYSCTLS.into_iter().zip(levels);
        needs.extend(settings.map(|((name, effect), level)| (name, level, effect)));
    }
    if node.has_pod_bridge {
        let effect = "a pod gets no answer from a backend on its own bridge";
        needs.push(("net.bridge.bridge-nf-call-iptables", Level::Warn, effect));
        needs.extend(has_ipv6.then_some((
            "net.bridge.bridge-nf-call-ip6tables",
            Level::Warn,
            effect,
        )));
    }

    let finding = |(name, level, effect): (&str, Level, &str)| {
        let value = sysctls.number(name);
        let state = match value {
            Some(0) => "is 0",
            Some(_) => return None,
            None => "does not exist",
        };
        let module = (value.is_none() && name.starts_with("net.bridge"))
            .then(|| "modprobe br_netfilter".to_owned());
        let remedy = "set it on the node, and in /etc/sysctl.d to outlast a reboot".to_owned();
        let finding = CHECK.finding(level, format!("{name} {state}, so {effect}"), Some(remedy));
        Some(finding.with(module).with([format!("sysctl -w {name}=1")]))
    };
    let fine = match node.is_running {
        true => "all are as needed",
        false => "all are as needed, or portway sets them when it starts",
    };
    CHECK.or_ok(needs.into_iter().filter_map(finding).collect(), fine)
}

pub(super) fn conntrack(sysctls: &Sysctls) -> Finding {
    let check = Check("conntrack");
    let number = |name| sysctls.number(&format!("net.netfilter.nf_conntrack_{name}"));
    let Some((used, limit)) = number("count").zip(number("max")) else {
        return check.skip("conntrack is not loaded yet");
    };
    let message = format!("{used} of {limit} entries are in use");
    if limit == 0 || used * 100 < limit * CONNTRACK_WARNING_PERCENT {
        return check.ok(message);
    }
    check
        .warn(
            format!("{message}; when all are, new connections are dropped"),
            "raise --conntrack-min, or for now the limit itself",
        )
        .with([format!(
            "sysctl -w net.netfilter.nf_conntrack_max={}",
            limit * 2
        )])
}

pub(super) fn node_ports(sysctls: &Sysctls, range: &RangeInclusive<u16>) -> Finding {
    let (check, ports) = (
        Check("NodePorts"),
        format!("{}-{}", range.start(), range.end()),
    );
    if !host::overlaps_ephemeral_ports(sysctls, range) {
        return check.ok(format!("{ports} is clear of the ephemeral ports"));
    }
    let name = "net.ipv4.ip_local_reserved_ports";
    let reserved = sysctls.text(name).filter(|text| !text.is_empty());
    let reserved = reserved.map_or(ports.clone(), |earlier| format!("{earlier},{ports}"));
    check
        .warn(
            format!("net.ipv4.ip_local_port_range overlaps the NodePorts {ports}, so Services with a NodePort cannot use IPVS"),
            "reserve the NodePorts, and in /etc/sysctl.d too",
        )
        .with([format!("sysctl -w {name}={reserved}")])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::host::fake_kernel;

    #[test]
    fn a_conntrack_table_that_is_nearly_full_is_reported() {
        for (count, level) in [("799", Level::Ok), ("800", Level::Warn)] {
            let (_root, sysctls) = fake_kernel(&[
                ("net.netfilter.nf_conntrack_count", count),
                ("net.netfilter.nf_conntrack_max", "1000"),
            ]);
            assert_eq!(conntrack(&sysctls).level, level);
        }
    }

    #[test]
    fn a_pod_bridge_without_br_netfilter_is_told_to_load_it() {
        let (_root, sysctls) = fake_kernel(&[]);
        let node = NodeSetup {
            config: &Config::load(&Default::default()).unwrap(),
            path: DataPath::Ipvs,
            is_running: false,
            has_pod_bridge: true,
        };
        let [finding] = &check(&sysctls, &node)[..] else {
            panic!("not one finding");
        };
        assert_eq!(finding.commands[0], "modprobe br_netfilter");
    }
}
