//! The process itself in trouble: a panic, a log that nobody reads, and too few descriptors.

use std::fs::OpenOptions;
use std::io::Read;
use std::net::TcpStream;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;

use nix::libc::O_NONBLOCK;
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;

use crate::scenarios::prelude::*;
use crate::support::process::Process;
use crate::world::has_line;

pub fn scenarios() -> Vec<Scenario> {
    [
        scenario(a_panic_in_a_task_ends_the_process_and_leaves_the_rules),
        scenario(a_log_that_nobody_reads_stops_nothing),
        scenario(health_check_ports_and_idle_clients_leave_descriptors_for_the_rest),
    ]
    .map(|scenario| scenario.own_world().portway_only().whatever_the_path())
    .into()
}

const PANIC: &str = "PORTWAY_TEST_PANIC_ON_SIGUSR1";

fn a_panic_in_a_task_ends_the_process_and_leaves_the_rules(t: &Case) -> Result<()> {
    let dies_of_a_panic = |process: &Process| {
        process.signal(Signal::SIGUSR1)?;
        let status = process.exits()?;
        ensure!(status.code() == Some(1), "it ended with {status}");
        has_line(&process.log(), &["panic", "a test asked for it", "exiting"])
    };
    let (client, backend) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web").port(80).backed_by(&[&backend])?;
    let proxy = t.proxy(A).env(PANIC, "1").start()?;
    client.reaches(&web.cluster_ip(80), &[&backend])?;
    dies_of_a_panic(&proxy)?;
    client.still_reaches(&web.cluster_ip(80), &[&backend])?;

    let kubeconfig = format!("--kubeconfig={}", t.kubeconfig("portway-controller")?);
    let mut command = Command::new("portway");
    command.args(["controller", &kubeconfig]).env(PANIC, "1");
    let controller = t.spawn_command(t.node(B), "controller", &mut command)?;
    controller.logs(&["read the cluster"])?;
    dies_of_a_panic(&controller)
}

fn a_log_that_nobody_reads_stops_nothing(t: &Case) -> Result<()> {
    let (node, client, backend) = (t.node(A), t.pod(A)?, t.backend(B, "b")?);
    let path = t.directory().join("log");
    nix::unistd::mkfifo(&path, Mode::S_IRWXU)?;
    let mut pipe = (OpenOptions::new().read(true).custom_flags(O_NONBLOCK)).open(&path)?;
    // Each misspelt annotation is a line, and together they are about two megabytes.
    let padding = "x".repeat(50);
    let keys = String::from_iter((0..16).map(|n| format!("portway.dev/{padding}{n}: a, ")));
    let noisy = |n| {
        let ip = VIP_CIDR.nth(n).v4;
        format!(
            "---\nkind: Service\nmetadata: {{name: {padding}{n}, annotations: {{{keys}}}}}\n\
             spec: {{clusterIP: {ip}, ports: [{{port: 80}}]}}\n"
        )
    };
    let file = t.write("noisy.yaml", String::from_iter((1..=500).map(noisy)))?;
    let spec = t.proxy(A).flags(&[&format!("--manifests={file}")]);
    let spec = spec.after_shell(&format!("exec >{} 2>&1", path.display()));
    let start = || {
        let proxy = spec.start()?;
        proxy.is_ready()?;
        let dropped = node.metric("portway_log_lines_dropped_total")?;
        ensure!(dropped > 0.0, "no line was dropped");
        Ok(proxy)
    };

    let proxy = start()?;
    let web = t.service("web").port(80).backed_by(&[&backend])?;
    client.reaches(&web.cluster_ip(80), &[&backend])?;
    let status = proxy.stop()?;
    ensure!(status.success(), "it ended with {status}");

    start()?;
    let mut log = Vec::new();
    eventually(|| {
        // It ends with an error whenever the pipe is empty.
        let _ = pipe.read_to_end(&mut log);
        let text = String::from_utf8_lossy(&log);
        let reports = text
            .lines()
            .filter(|line| line.contains("dropped log lines"));
        let counts = reports.filter_map(|line| line.rsplit_once("lines=")?.1.parse::<f64>().ok());
        let (said, dropped) = (
            counts.sum::<f64>(),
            node.metric("portway_log_lines_dropped_total")?,
        );
        ensure!(
            said == dropped,
            "the log tells of {said} of {dropped} lost lines"
        );
        Ok(())
    })
}

fn health_check_ports_and_idle_clients_leave_descriptors_for_the_rest(t: &Case) -> Result<()> {
    let (node, client, backend) = (t.node(A), t.pod(A)?, t.backend(B, "b")?);
    let balancer = |n| {
        let (ip, port) = (VIP_CIDR.nth(n).v4, 20_000 + n);
        format!(
            "---\nkind: Service\nmetadata: {{name: s{n}}}\nspec: {{type: LoadBalancer, clusterIP: {ip}, \
             externalTrafficPolicy: Local, healthCheckNodePort: {port}, ports: [{{port: 80}}]}}\n"
        )
    };
    let file = t.write("all.yaml", String::from_iter((1..=1100).map(balancer)))?;
    let spec = t.proxy(A).flags(&[&format!("--manifests={file}")]);
    let proxy = spec.after_shell("ulimit -n 1024; ulimit -Sn 256").start()?;
    proxy.is_ready()?;
    proxy.logs(&["limit of 392 health check listeners", "ulimit", "1024"])?;

    let at = |port: u16| match port {
        10249 => (Pair::LOOPBACK.v4, port),
        _ => (A.ips().v4, port),
    };
    let connect = |port| node.enter(|| TcpStream::connect(at(port)));
    let idle = (0..100).flat_map(|_| [10256, 10249]).map(connect);
    let _idle = idle.collect::<Result<Vec<_>>>()?;
    proxy.logs(&["limit of 56 connections", "oldest are closed"])?;
    let status = node.http_get(at(10256), "/livez")?.status;
    ensure!(status == 200, "/livez says {status}");
    let web = t.service("web").port(80).backed_by(&[&backend])?;
    client.reaches(&web.cluster_ip(80), &[&backend])?;

    // A port that had to wait opens once others have closed.
    let closed = (1..=1100).find(|n| connect(20_000 + n).is_err());
    let closed = closed.context("every port is open")?;
    t.write("all.yaml", balancer(closed.into()))?;
    eventually(|| node.http_get(at(20_000 + closed), "/")).map(drop)
}
