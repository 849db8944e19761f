//! Which data path a node gets.

use crate::scenarios::prelude::*;
use crate::support::process::Process;

pub fn scenarios() -> Vec<Scenario> {
    [
        scenario(with_no_mode_the_kernel_decides).covers(Mechanism::PathChoice),
        scenario(ipvs_that_cannot_masquerade_is_passed_over).ipvs_only(),
    ]
    .map(|scenario| scenario.own_world().portway_only())
    .into()
}

/// Only a masqueraded connection can come back from the other node.
fn serves_on(t: &Case, proxy: &Process, path: &str, reason: &str) -> Result<()> {
    let b = t.backend(B, "b")?;
    let web = t.service("web").port(80).node_port().backed_by(&[&b])?;
    (t.outside()?.reaches(&web.node_port(A, 80), &[&b])?).masqueraded_by(A)?;
    proxy.logs(&[reason])?;
    let mode = (t.node(A)).http_get((Pair::LOOPBACK.v4, 10249), "/proxyMode")?;
    ensure!(mode.body == path, "{mode:?}");
    Ok(())
}

fn with_no_mode_the_kernel_decides(t: &Case) -> Result<()> {
    let spec = t.proxy(A).kind(Kind::Portway).without("--proxy-mode");
    let proxy = spec.clone().flags(&["--ipvs-scheduler=lc"]).start()?;
    if t.node(A).run(&["ipvsadm", "-L"]).is_ok() {
        return serves_on(t, &proxy, "ipvs", "has IPVS");
    }
    serves_on(t, &proxy, "nftables", "has no IPVS")?;
    proxy.logs(&["ipvs.scheduler lc needs IPVS"])?;

    let refused = spec.flags(&["--proxy-mode=ipvs"]).start()?;
    ensure!(!refused.exits()?.success(), "it exited with success");
    (refused.logs(&["modprobe ip_vs", "--proxy-mode nftables"])).map(drop)
}

/// As when an edited ConfigMap restarts the proxy's container, and not the one that tunes the node.
fn ipvs_that_cannot_masquerade_is_passed_over(t: &Case) -> Result<()> {
    t.node(A).sysctls(&[("net.ipv4.vs.conntrack", "0")])?;
    let script = format!(
        "mount --bind -o ro /proc/sys /proc/sys && exec portway --kubeconfig={} \
         --hostname-override={} --cluster-cidr={CLUSTER_CIDR} --conntrack-max-per-core=0 \
         --oom-score-adj=0 --proxy-mode=ipvs --ipvs-scheduler=lc",
        t.kubeconfig("portway")?,
        A.name()
    );
    let contained = ["unshare", "--mount", "sh", "-c", &script];
    let proxy = t.spawn(t.node(A), "portway", &contained)?;
    serves_on(t, &proxy, "nftables", "net.ipv4.vs.conntrack is 0")?;
    proxy.logs(&["ipvs.scheduler lc needs IPVS"]).map(drop)
}
