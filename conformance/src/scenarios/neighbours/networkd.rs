//! The real systemd-networkd, which deletes other programs' routing rules when it configures a link.

use super::plumbing::package_root;
use super::trial::{Trial, in_any_mode};
use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![in_any_mode(it_removes_nothing_of_the_proxys)]
}

fn it_removes_nothing_of_the_proxys(t: &Trial) -> Result<()> {
    let (node, outside, b) = (t.node(A), t.outside()?, t.backend(B, "b")?);
    let web = t.web("web", &b)?;
    let proxy = t.start()?;
    outside.reaches(&web.everywhere(), &[&b])?;
    let rules = || node.sh("ip -4 rule; ip -6 rule");
    let before = rules()?;
    // Once this one has gone, networkd has been through the rules.
    node.ip("rule add priority 30000 lookup 300")?;

    let load = outside.load(&web.external())?;
    let script = start_script(t)?;
    let networkd = t.spawn(
        node,
        "networkd",
        &["unshare", "--mount", "sh", "-ec", &script],
    )?;
    networkd.logs(&["Enumeration completed"])?;
    node.add_idle_link("managed")?;
    eventually(|| {
        let now = rules()?;
        ensure!(now == before, "the rules were\n{before}and are\n{now}");
        Ok(())
    })?;
    outside.still_reaches(&web.everywhere(), &[&b])?;
    load.lost_nothing()?;
    if t.kind.is_portway() {
        t.settle()?;
        ensure!(!proxy.log().contains("repairing"), "it had to repair");
    }
    Ok(())
}

/// Hides the machine's own configuration and state. A read-only `/sys` says that there is no udev.
fn start_script(t: &Trial) -> Result<String> {
    let root = package_root("systemd-networkd")?;
    let files = t.directory().display();
    t.write(
        "managed.network",
        "[Match]\nName=managed\n[Network]\nConfigureWithoutCarrier=yes\nAddress=192.0.2.1/24\n\
         LinkLocalAddressing=no\nIPv6AcceptRA=no\n",
    )?;
    t.write("passwd", "systemd-network:x:998:998::/:/bin/false\n")?;
    Ok(format!(
        "mount -t sysfs -o ro sysfs /sys
        mount -t tmpfs etc /etc
        cp {files}/managed.network {files}/passwd /etc
        mount -t tmpfs run /run
        mount -t tmpfs state /var/lib
        mkdir -p /run/systemd/network
        mv /etc/managed.network /run/systemd/network
        export LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$(echo {root}usr/lib/*/systemd)
        SYSTEMD_LOG_TARGET=console exec systemd-networkd"
    ))
}
