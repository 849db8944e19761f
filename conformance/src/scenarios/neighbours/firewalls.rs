//! The real ufw and firewalld, with their default rules. Both stop in INPUT what IPVS would take.

use super::plumbing::package_root;
use super::trial::{ProxyMode, Trial, except_in, in_mode_iptables};
use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        in_mode_iptables(ufw_needs_no_rule_for_a_service),
        except_in(ProxyMode::Ipvs, firewalld_needs_no_open_port),
    ]
}

fn ufw_needs_no_rule_for_a_service(t: &Trial) -> Result<()> {
    let (node, outside, b) = (t.node(A), t.outside()?, t.backend(B, "b")?);
    let (web, daemon) = (t.web("web", &b)?, node.serve("daemon", 8080)?);
    let (root, data) = (package_root("ufw")?, t.directory().display());
    // What ufw runs at boot, told to set no sysctls and load no modules, and with our search path.
    node.sh(&format!(
        "mkdir -p {data}/etc/ufw {data}/etc/default
        cp {root}usr/share/ufw/iptables/*.rules {data}/etc/ufw
        printf '%s\\n' ENABLED=yes LOGLEVEL=off >{data}/etc/ufw/ufw.conf
        printf '%s\\n' IPV6=yes MANAGE_BUILTINS=no IPT_SYSCTL= IPT_MODULES= \
            DEFAULT_INPUT_POLICY=DROP DEFAULT_FORWARD_POLICY=DROP DEFAULT_OUTPUT_POLICY=ACCEPT \
            >{data}/etc/default/ufw
        DATA_DIR={data} search=$PATH
        . {root}lib/ufw/ufw-init-functions
        PATH=$search
        ufw_start"
    ))?;
    t.start()?;

    outside.reaches(&web.everywhere(), &[&b])?;
    node.reaches(&web.internal(), &[&b])?;
    outside.is_already_dropped(&daemon.direct().tcp())?;
    t.makes_way_for("ufw", &web.annotated)
}

fn firewalld_needs_no_open_port(t: &Trial) -> Result<()> {
    let (node, outside, b) = (t.node(A), t.outside()?, t.backend(B, "b")?);
    let (web, daemon) = (t.web("web", &b)?, node.serve("daemon", 8080)?);
    let (root, data) = (package_root("firewalld")?, t.directory().display());
    let bus = t.write(
        "bus.conf",
        format!(
            "<busconfig><listen>unix:path={data}/bus</listen><policy context='default'>\
             <allow own='*'/><allow send_destination='*'/><allow receive_sender='*'/>\
             </policy></busconfig>"
        ),
    )?;
    t.write("firewalld/firewalld.conf", "CleanupModulesOnExit=no\n")?;
    let arguments = [
        "dbus-daemon",
        "--nofork",
        "--print-address",
        "--config-file",
        &bus,
    ];
    let bus = t.spawn(node, "dbus", &arguments)?;
    let address = bus.logs(&["unix:path="])?;
    let script = format!(
        "export DBUS_SYSTEM_BUS_ADDRESS={address} PYTHONPATH={root}usr/lib/python3/dist-packages
        export GI_TYPELIB_PATH=$(echo {root}usr/lib/*/girepository-1.0) PATH=/usr/bin:$PATH
        exec python3 -B {root}usr/sbin/firewalld --nofork --nopid --log-target=console \
            --system-config={data}/firewalld --default-config={root}usr/lib/firewalld"
    );
    let _firewalld = t.spawn(node, "firewalld", &["sh", "-ec", &script])?;
    at_length(|| node.sh("nft list chain inet firewalld filter_IN_public"))?;
    t.start()?;

    outside.reaches(&web.everywhere(), &[&b])?;
    t.pod(A)?.reaches(&web.internal(), &[&b])?;
    outside.finds_no_way_to(&daemon.direct().tcp().v4())?;
    t.makes_way_for("firewalld", &web.annotated)
}
