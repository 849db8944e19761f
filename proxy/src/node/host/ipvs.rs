//! IPVS's module, sysctls and timeouts.

use portway_ipvs::{Client, Error, Timeouts};
use tracing::{info, warn};

use super::sysctls::Sysctls;
use crate::{config::HostSettings, model::Role, node::kernel::load_module};

/// Linux sends the first keepalive probe after two hours and gives up 11 minutes later.
const TCP_TIMEOUT: u32 = 2 * 3600 + 15 * 60;
const CONNTRACK: &str = "net.ipv4.vs.conntrack";
const CONN_REUSE_MODE: &str = "net.ipv4.vs.conn_reuse_mode";
/// Before this, rescheduling a reused port dropped its SYN and cost the client a second.
const REUSE_FIXED: [u32; 2] = [5, 9];

/// Those that must be 1, and what happens otherwise.
pub(crate) const SYSCTLS: [(&str, &str); 3] = [
    (CONNTRACK, "masqueraded connections will fail"),
    (
        "net.ipv4.vs.expire_nodest_conn",
        "flows to a removed backend will hang",
    ),
    (
        "net.ipv4.vs.expire_quiescent_template",
        "session affinity will stick to draining backends",
    ),
];

/// Connects to IPVS, loading its module if the kernel has not.
pub async fn connect_ipvs() -> Result<Client, Error> {
    match Client::connect().await {
        Err(Error::Unavailable) => {
            load_module("ip_vs").await;
            Client::connect().await
        }
        result => result,
    }
}

/// Whether IPVS keeps its connections in conntrack, or can be told to.
pub fn ipvs_can_masquerade() -> bool {
    let sysctls = Sysctls::under("/");
    sysctls.number(CONNTRACK) != Some(0) || sysctls.is_writable(CONNTRACK)
}

pub(super) fn tune_sysctls(sysctls: &mut Sysctls, host: &HostSettings, role: Role) {
    for (name, effect) in SYSCTLS {
        sysctls.set(name, 1, effect);
    }
    let effect = "a client that reuses a port may reach a removed backend or wait a second";
    if let Some(mode) = host
        .conn_reuse_mode
        .or_else(|| choose_reuse_mode(sysctls, role))
    {
        sysctls.set(CONN_REUSE_MODE, mode.into(), effect);
    }
}

/// `None` keeps the current mode.
fn choose_reuse_mode(sysctls: &Sysctls, role: Role) -> Option<u8> {
    let reschedules = sysctls.number(CONN_REUSE_MODE)? != 0;
    let release = sysctls.text("kernel.osrelease")?;
    if super::version(&release)? < REUSE_FIXED {
        warn!(
            "before Linux 5.9, a client that reuses a port either reaches its old backend \
             (conn_reuse_mode 0) or waits a second (1); if {release} has the fix backported, pass \
             --ipvs-conn-reuse-mode=1"
        );
        return (role == Role::Replace).then_some(0);
    }
    if !reschedules && role == Role::Companion {
        warn!(
            "{CONN_REUSE_MODE} is 0, so a client that reuses a port may reach a removed backend; \
             --ipvs-conn-reuse-mode=1 corrects that for the whole node"
        );
    }
    (!reschedules && role == Role::Replace).then_some(1)
}

pub(super) async fn tune_timeouts(client: &mut Client, host: &HostSettings, role: Role) -> bool {
    let result = set_timeouts(client, host.ipvs_timeouts, role).await;
    result
        .inspect_err(|error| warn!(%error, "cannot set the IPVS timeouts"))
        .is_ok()
}

async fn set_timeouts(client: &mut Client, mut wanted: Timeouts, role: Role) -> Result<(), Error> {
    let current = client.timeouts().await?;
    if wanted.tcp == 0 && current.tcp < TCP_TIMEOUT {
        match role {
            Role::Replace => wanted.tcp = TCP_TIMEOUT,
            // No warning, since most companions have no Service on IPVS.
            Role::Companion => info!(
                "IPVS drops TCP connections that are idle for {} s, which can be before their \
                 first keepalive; --ipvs-tcp-timeout=2h15m raises that for the whole node",
                current.tcp
            ),
        }
    }
    client.set_timeouts(wanted).await?;
    let now = client.timeouts().await?;
    if now != current {
        info!(
            tcp = now.tcp,
            tcp_fin = now.tcp_fin,
            udp = now.udp,
            "set the node's IPVS timeouts"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::host::sysctls::tests::fake_kernel;

    #[test]
    fn the_reuse_mode_follows_the_kernel_unless_overridden() {
        for (release, role, flag, before, after) in [
            ("6.12.0-cloud", Role::Replace, None, "0", 1),
            ("5.10.0", Role::Replace, None, "2", 2),
            ("5.8.18", Role::Replace, None, "1", 0),
            ("4.18.0-553.el8", Role::Replace, Some(1), "0", 1),
            ("6.12.0", Role::Companion, None, "0", 0),
        ] {
            let (_root, mut sysctls) =
                fake_kernel(&[("kernel.osrelease", release), (CONN_REUSE_MODE, before)]);
            tune_sysctls(
                &mut sysctls,
                &HostSettings {
                    conn_reuse_mode: flag,
                    ..HostSettings::default()
                },
                role,
            );
            assert_eq!(
                sysctls.number(CONN_REUSE_MODE),
                Some(after),
                "{release} {role:?}"
            );
        }
    }
}
