//! kube-proxy's configuration file, its logs, and the node-wide settings that it makes.

use std::io::Read;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::{fs, os::unix::fs::symlink};

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(the_file_that_kubeadm_writes_is_enough).own_world(),
        scenario(a_changed_file_ends_the_process_and_no_connection)
            .own_world()
            .portway_only(),
        scenario(a_wrong_value_stops_the_start_by_name).portway_only(),
        scenario(logs_can_be_json).own_world(),
        scenario(half_closed_connections_are_tracked_for_an_hour).own_world(),
        scenario(ipvs_sysctls_and_timeouts_are_set)
            .covers(Mechanism::Sysctls)
            .own_world()
            .ipvs_only(),
        scenario(idle_connections_outlast_the_keepalive_interval)
            .own_world()
            .portway_only()
            .ipvs_only(),
        scenario(a_companion_leaves_kube_proxy_its_ports_and_sysctls)
            .own_world()
            .portway_only()
            .ipvs_only(),
        scenario(read_only_sysctls_are_explained)
            .portway_only()
            .ipvs_only(),
    ]
}

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

/// kubeadm's document with only what a node in a namespace must change.
fn kubeadm_file(t: &Case) -> Result<String> {
    let printed = t
        .gateway
        .sh("kubeadm config print init-defaults --component-configs KubeProxyConfiguration")?;
    let mut file = printed
        .split("---\n")
        .find(|document| document.contains("kind: KubeProxyConfiguration"))
        .context("kubeadm printed none")?
        .to_owned();
    let mode = match t.kind {
        Kind::PortwayNftables | Kind::KubeProxyNftables => "nftables",
        Kind::KubeProxyIpvs => "ipvs",
        Kind::Portway | Kind::KubeProxyIptables => "",
    };
    for (written, wanted) in [
        (
            "/var/lib/kube-proxy/kubeconfig.conf",
            t.kubeconfig(t.kind.program())?,
        ),
        ("clusterCIDR: \"\"", format!("clusterCIDR: {CLUSTER_CIDR}")),
        ("\nmode: \"\"", format!("\nmode: \"{mode}\"")),
        ("maxPerCore: null", "maxPerCore: 0".into()),
        ("oomScoreAdj: null", "oomScoreAdj: 0".into()),
    ] {
        ensure!(file.contains(written), "kubeadm no longer writes {written}");
        file = file.replace(written, &wanted);
    }
    Ok(file)
}

fn sysctls_are(host: &Host, expected: &[(&str, &str)]) -> Result<()> {
    eventually(|| {
        for (name, value) in expected {
            let found = host.sysctl(name)?;
            ensure!(found == *value, "{name} is {found}, not {value}");
        }
        Ok(())
    })
}

fn ipvs_timeouts_are(host: &Host, expected: &str) -> Result<()> {
    eventually(|| {
        let found = host.run(&["ipvsadm", "-L", "--timeout"])?;
        ensure!(found.trim().ends_with(&format!(": {expected}")), "{found}");
        Ok(())
    })
}

fn the_file_that_kubeadm_writes_is_enough(t: &Case) -> Result<()> {
    let file = t.write("config.conf", kubeadm_file(t)?)?;
    // The file must win over this flag, or the pod below would be masqueraded.
    t.proxy(A)
        .flags(&["--config", &file, "--masquerade-all"])
        .start()?;
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web").port(80).node_port().backed_by(&[&b])?;
    client
        .reaches(&web.cluster_ip(80), &[&b])?
        .seen_from(&client)?;
    t.outside()?
        .reaches(&web.node_port(A, 80), &[&b])?
        .masqueraded_by(A)?;

    let configz = t.node(A).http_get((Pair::LOOPBACK.v4, 10249), "/configz")?;
    ensure!(
        configz.json()?["kubeproxy.config.k8s.io"]
            .to_string()
            .contains(&CLUSTER_CIDR.v4.to_string()),
        "{configz:?}"
    );
    Ok(())
}

/// The file is replaced as the kubelet replaces a ConfigMap's, which kube-proxy does not notice.
fn a_changed_file_ends_the_process_and_no_connection(t: &Case) -> Result<()> {
    let (volume, kubeconfig) = (t.directory().join("volume"), t.kubeconfig("portway")?);
    let original = format!(
        "{HEAD}clientConnection: {{kubeconfig: {kubeconfig}}}\nclusterCIDR: {CLUSTER_CIDR}\n\
         oomScoreAdj: 0\nconntrack: {{maxPerCore: 0, udpTimeout: 0s}}\n\
         iptables: {{masqueradeAll: false}}\n"
    );
    let publish = |version: &str, content: &str| {
        fs::create_dir_all(volume.join(version))?;
        fs::write(volume.join(version).join("config.conf"), content)?;
        symlink(version, volume.join("..data_tmp"))?;
        fs::rename(volume.join("..data_tmp"), volume.join("..data"))
    };
    publish("..1", &original)?;
    symlink("..data/config.conf", volume.join("config.conf"))?;
    let flag = format!("--config={}/config.conf", volume.display());
    let spec = t.proxy(A).flags(&[&flag]);
    let proxy = spec.start()?;
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web").port(80).backed_by(&[&b])?;
    client
        .reaches(&web.cluster_ip(80), &[&b])?
        .seen_from(&client)?;
    let flows = client.open(&web.cluster_ip(80))?;

    publish(
        "..broken",
        &original.replace("udpTimeout: 0s", "udpTimeout: soon"),
    )?;
    proxy.logs(&["keeping the running settings", "udpTimeout"])?;
    ensure!(
        proxy.is_running(),
        "it exited for a file that it could not start with"
    );

    publish(
        "..2",
        &original.replace("masqueradeAll: false", "masqueradeAll: true"),
    )?;
    // A failure, so that a supervisor that restarts only on failure does so too.
    let status = proxy.exits()?;
    ensure!(status.code() == Some(1), "it ended with {status}");
    proxy.logs(&["the configuration file has changed"])?;
    flows.still_reach(&b)?;

    spec.start()?;
    eventually(|| {
        client
            .still_reaches(&web.cluster_ip(80), &[&b])?
            .masqueraded_by(A)
    })?;
    flows.still_reach(&b)
}

fn a_wrong_value_stops_the_start_by_name(t: &Case) -> Result<()> {
    let file = t.write(
        "wrong.conf",
        format!("{HEAD}conntrack:\n  udpTimeout: 30\n"),
    )?;
    let output = t.outside()?.output(&["portway", "--config", &file])?;
    let explained = ["conntrack.udpTimeout", "wrong.conf", "\"30\"", "30s"]
        .iter()
        .all(|word| output.stderr.contains(word));
    ensure!(explained && output.code != Some(0), "{output:?}");
    Ok(())
}

fn logs_can_be_json(t: &Case) -> Result<()> {
    let proxy = t
        .proxy(A)
        .flags(&["--logging-format=json", "--v=4", "--kube-api-burst=77"])
        .start()?;
    let b = t.backend(B, "b")?;
    let web = t.service("web").port(80).backed_by(&[&b])?;
    t.pod(A)?.reaches(&web.cluster_ip(80), &[&b])?;
    proxy.stop()?;

    let log = proxy.log();
    for line in log.lines() {
        let entry: Value = serde_json::from_str(line).with_context(|| line.to_owned())?;
        ensure!(
            entry["ts"].is_f64() && entry["msg"].is_string() && entry["caller"].is_string(),
            "{line}"
        );
    }
    let mentions = log.matches("--kube-api-burst").count();
    ensure!(mentions == 1, "--kube-api-burst is logged {mentions} times");
    Ok(())
}

fn half_closed_connections_are_tracked_for_an_hour(t: &Case) -> Result<()> {
    t.proxy(A)
        .flags(&[
            "--conntrack-tcp-be-liberal",
            "--conntrack-udp-timeout-stream=4m",
        ])
        .start()?;
    sysctls_are(
        t.node(A),
        &[
            (
                "net.netfilter.nf_conntrack_tcp_timeout_established",
                "86400",
            ),
            ("net.netfilter.nf_conntrack_tcp_be_liberal", "1"),
            ("net.netfilter.nf_conntrack_udp_timeout", "30"),
            ("net.netfilter.nf_conntrack_udp_timeout_stream", "240"),
        ],
    )?;
    t.settle()?;

    let (client, server) = (t.pod(A)?, t.pod(B)?);
    let listener = server.enter(|| TcpListener::bind((server.ips.v4, 9302)))?;
    let timeout = Dial::default().timeout;
    let stream =
        client.enter(|| TcpStream::connect_timeout(&(server.ips.v4, 9302).into(), timeout))?;
    let (mut accepted, _) = listener.accept()?;
    accepted.set_read_timeout(Some(timeout))?;
    stream.shutdown(Shutdown::Write)?;
    ensure!(accepted.read(&mut [0])? == 0);
    eventually(|| {
        let entry = t.node(A).run(&[
            "conntrack",
            "-L",
            "-p",
            "tcp",
            "--dport",
            "9302",
            "--state",
            "CLOSE_WAIT",
        ])?;
        let seconds: u32 = entry
            .split_whitespace()
            .nth(2)
            .context("no entry in CLOSE_WAIT")?
            .parse()?;
        ensure!((3400..=3600).contains(&seconds), "{entry}");
        Ok(())
    })
}

fn ipvs_sysctls_and_timeouts_are_set(t: &Case) -> Result<()> {
    let flags = [
        "--ipvs-strict-arp",
        "--ipvs-tcp-timeout=10m",
        "--ipvs-udp-timeout=45s",
        "--oom-score-adj=7",
    ];
    t.node(A).sysctls(&[("net.ipv4.ip_forward", "0")])?;
    let proxy = t.proxy(A).flags(&flags).start()?;
    sysctls_are(
        t.node(A),
        &[
            ("net.ipv4.vs.conntrack", "1"),
            ("net.ipv4.vs.expire_nodest_conn", "1"),
            ("net.ipv4.vs.expire_quiescent_template", "1"),
            ("net.ipv4.ip_forward", "1"),
            ("net.ipv4.conf.all.arp_ignore", "1"),
            ("net.ipv4.conf.all.arp_announce", "2"),
        ],
    )?;
    ipvs_timeouts_are(t.node(A), "600 120 45")?;
    eventually(|| {
        let score = fs::read_to_string(format!("/proc/{}/oom_score_adj", proxy.pid()))?;
        ensure!(score.trim() == "7", "oom_score_adj is {score}");
        Ok(())
    })
}

/// Starts from what an earlier proxy might leave, with the idle timer short enough to wait out.
fn idle_connections_outlast_the_keepalive_interval(t: &Case) -> Result<()> {
    t.node(A).run(&["ipvsadm", "--set", "1", "0", "0"])?;
    t.node(A).sysctls(&[
        ("net.ipv4.vs.conn_reuse_mode", "0"),
        ("net.ipv4.ip_local_port_range", "20000 60000"),
    ])?;
    let proxy = t.proxy(A).start()?;
    let b = t.backend(B, "b")?;
    let web = t.service("web").port(80).backed_by(&[&b])?;
    let (client, frontend) = (t.pod(A)?, web.cluster_ip(80).tcp());
    let flows = client.open(&frontend)?;
    throughout(Duration::from_secs(3), || {
        for target in frontend.targets()? {
            let server = t.node(A).virtual_server(target)?;
            ensure!(
                server.real_servers.iter().any(|real| real.active > 0),
                "IPVS forgot the connection: {server:?}"
            );
        }
        Ok(())
    })?;
    flows.still_reach(&b)?;
    ipvs_timeouts_are(t.node(A), "8100 120 300")?;
    sysctls_are(t.node(A), &[("net.ipv4.vs.conn_reuse_mode", "1")])?;
    proxy
        .logs(&["ip_local_port_range", "30000-32767"])
        .map(drop)
}

fn a_companion_leaves_kube_proxy_its_ports_and_sysctls(t: &Case) -> Result<()> {
    let fields = "healthzBindAddress: 0.0.0.0:10256\nmetricsBindAddress: 0.0.0.0:10249\n\
        ipvs: {strictARP: true, udpTimeout: 9s}\nconntrack: {tcpCloseWaitTimeout: 2h}\n";
    let file = t.write("kube-proxy.conf", format!("{HEAD}{fields}"))?;
    t.proxy(A)
        .flags(&["--companion", "--config", &file])
        .start()?
        .is_ready()?;

    let outside = t.outside()?;
    eventually(|| outside.http_get((A.ips().v4, 10267), "/metrics"))?;
    for port in [10256, 10249] {
        outside.is_refused(&A.ips().port(port).tcp())?;
    }
    sysctls_are(
        t.node(A),
        &[
            ("net.ipv4.vs.conntrack", "1"),
            ("net.ipv4.conf.all.arp_ignore", "0"),
            ("net.netfilter.nf_conntrack_tcp_timeout_close_wait", "60"),
        ],
    )?;
    ipvs_timeouts_are(t.node(A), "900 120 300")
}

/// `/proc/sys` is mounted as in an unprivileged container, before and after an init container ran.
fn read_only_sysctls_are_explained(t: &Case) -> Result<()> {
    let host = t.outside()?;
    let init = "portway --init-only --conntrack-max-per-core=0 --oom-score-adj=0";
    let read_only = format!("mount --bind -o ro /proc/sys /proc/sys && {init}");
    let in_container = ["unshare", "--mount", "sh", "-c", &read_only];

    let output = host.output(&in_container)?;
    let explains = |line: &str| {
        ["net.ipv4.vs.conntrack", "read-only", "masquerade"]
            .iter()
            .all(|word| line.contains(word))
    };
    ensure!(
        output.stderr.lines().any(explains) && output.code != Some(0),
        "{output:?}"
    );

    host.sh(init)?;
    // The proxy may not load these two, and IPVS must not.
    for scheduler in ["lblc", "lblcr"] {
        host.sysctl(&format!("net.ipv4.vs.{scheduler}_expiration"))?;
    }
    let output = host.output(&in_container)?;
    ensure!(
        output.code == Some(0) && !output.stderr.contains("cannot set net."),
        "{output:?}"
    );
    Ok(())
}
