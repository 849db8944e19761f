//! The host around the data paths: its settings, its firewall and the other software on it.
//!
//! The kernel settings are made once at start, and none is undone on exit.

mod allocator;
mod data_path;
pub(crate) mod firewall;
mod ipvs;
pub(crate) mod localhost;
pub(crate) mod neighbours;
mod ports;
pub(crate) mod program;
mod sysctls;

use std::path::Path;

use nix::unistd::{SysconfVar, sysconf};
use portway_ipvs::Timeouts;

#[cfg(test)]
pub(crate) use self::sysctls::tests::fake_kernel;
pub use self::{
    allocator::tune_allocator,
    ipvs::{connect_ipvs, ipvs_can_masquerade},
};
pub(crate) use self::{
    data_path::{choose_path, wanted_ipvs, warn_of_scheduler},
    ipvs::SYSCTLS as IPVS_SYSCTLS,
    ports::overlaps as overlaps_ephemeral_ports,
    sysctls::Sysctls,
};
use crate::{
    config::{Config, HostSettings},
    model::Role,
    node::kernel::load_module,
};

/// kube-proxy's cap on the limit that it derives from the CPU count.
const CONNTRACK_CAP: u64 = 1 << 20;
const CONNTRACK_MAX: &str = "net.netfilter.nf_conntrack_max";
const CONNTRACK_COUNT: &str = "/proc/sys/net/netfilter/nf_conntrack_count";

/// Applies the configuration's settings, those of IPVS only if there is a client.
///
/// What cannot be set is logged with its consequence, and the result is then false. The proxy
/// should carry on: an init container or the node's own set-up may have done enough.
pub async fn tune(config: &Config, ipvs: Option<&mut portway_ipvs::Client>) -> bool {
    if !Path::new(CONNTRACK_COUNT).exists() {
        load_module("nf_conntrack").await;
    }
    let cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN)
        .ok()
        .flatten()
        .unwrap_or(1);
    let mut sysctls = Sysctls::under("/");
    sysctls.set_oom_score(config.host.oom_score_adj);
    tune_network(
        &mut sysctls,
        &config.host,
        config.parity.conntrack_limit_is_given,
        config.policy.role,
        cpus.try_into().unwrap_or(1),
    );
    if ipvs.is_some() {
        ports::warn_of_overlap(&sysctls, &config.node_port_range);
    }
    let mut timeouts_set = true;
    if let Some(client) = ipvs {
        ipvs::tune_sysctls(&mut sysctls, &config.host, config.policy.role);
        timeouts_set = ipvs::tune_timeouts(client, &config.host, config.policy.role).await;
    } else if config.host.ipvs_timeouts != Timeouts::default()
        || config.host.conn_reuse_mode.is_some()
    {
        tracing::warn!("ignoring the IPVS timeouts and reuse mode: IPVS is not in use");
    }
    timeouts_set && sysctls.all_set()
}

fn tune_network(
    sysctls: &mut Sysctls,
    host: &HostSettings,
    may_lower: bool,
    role: Role,
    cpus: u64,
) {
    if host.conntrack_max_per_core > 0 {
        let scaled = u64::from(host.conntrack_max_per_core) * cpus;
        let limit = scaled.min(CONNTRACK_CAP).max(host.conntrack_min.into());
        let effect = "the limit stays as it is; --conntrack-max-per-core=0 accepts that";
        // The hash table is the machine's, so a node in a namespace must leave it alone.
        let is_due = may_lower || sysctls.number(CONNTRACK_MAX) <= Some(limit);
        if is_due && sysctls.set(CONNTRACK_MAX, limit, effect) {
            sysctls.raise_conntrack_buckets(limit / 4);
        }
    }
    for (name, value) in [
        (
            "net.netfilter.nf_conntrack_tcp_timeout_established",
            host.conntrack_tcp_established,
        ),
        (
            "net.netfilter.nf_conntrack_tcp_timeout_close_wait",
            host.conntrack_tcp_close_wait,
        ),
        (
            "net.netfilter.nf_conntrack_tcp_be_liberal",
            host.conntrack_tcp_be_liberal.into(),
        ),
        ("net.netfilter.nf_conntrack_udp_timeout", host.conntrack_udp),
        (
            "net.netfilter.nf_conntrack_udp_timeout_stream",
            host.conntrack_udp_stream,
        ),
        ("net.ipv4.conf.all.arp_ignore", host.strict_arp.into()),
        (
            "net.ipv4.conf.all.arp_announce",
            2 * u32::from(host.strict_arp),
        ),
    ] {
        if value > 0 {
            sysctls.set(name, value.into(), "the node's own value stays in force");
        }
    }
    if role == Role::Replace {
        sysctls.set(
            "net.ipv4.ip_forward",
            1,
            "the node will not forward to backends",
        );
    }
}

/// The first numbers in a version such as `v1.34.3-eks` or `6.12.0-cloud`.
pub(crate) fn version<const N: usize>(text: &str) -> Option<[u32; N]> {
    let numbers =
        (text.split(|c: char| !c.is_ascii_digit())).filter_map(|digits| digits.parse().ok());
    numbers.take(N).collect::<Vec<_>>().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_conntrack_limit_follows_the_cpus_between_its_floor_and_cap() {
        let host = HostSettings {
            conntrack_max_per_core: 32768,
            conntrack_min: 131072,
            ..HostSettings::default()
        };
        for (cpus, before, may_lower, limit) in [
            (2, "65536", false, 131072),
            (8, "65536", false, 262144),
            (256, "65536", false, 1048576),
            (2, "2000000", false, 2000000),
            (2, "2000000", true, 131072),
        ] {
            let (_root, mut sysctls) = fake_kernel(&[(CONNTRACK_MAX, before)]);
            tune_network(&mut sysctls, &host, may_lower, Role::Companion, cpus);
            assert_eq!(
                sysctls.number("net.netfilter.nf_conntrack_max"),
                Some(limit)
            );
        }
    }
}
