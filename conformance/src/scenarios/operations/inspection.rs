//! `status`, `explain` and `plan` tell the truth about packets and about the kernel.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::scenarios::prelude::*;
use crate::world::{has_line, items};

const PROBLEM: i32 = 3;
const NOT_FOUND: i32 = 4;
const AS_NOBODY: &str = "setpriv --reuid=65534";

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario(explain_foretells_what_packets_do),
        scenario(status_shows_health_and_live_connections).covers(Mechanism::Statistics),
        scenario(the_kernel_is_compared_with_the_plan).own_world(),
    ];
    all.map(Scenario::portway_only).into()
}

fn explain_foretells_what_packets_do(t: &Case) -> Result<()> {
    let (a, b, idle) = (
        t.backend(A, "a")?,
        t.backend(B, "b")?,
        t.backend(A, "idle")?,
    );
    let (pod, outside, friend) = (t.pod(A)?, t.outside()?, t.outside()?);
    let service = |name| t.service(name).named_port("http", Tcp, 80).exposed();
    let web = service("web").backed_by(&[&a, &b, &idle.not_ready()])?;
    let local = service("local").external_local();
    let local = (local.source_ranges(&[friend.ips.range()])).backed_by(&[&a, &b])?;
    let far = service("far").external_local().backed_by(&[&b])?;
    let down = service("down").backed_by(&[&idle.not_ready()])?;
    t.settle()?;

    let node = t.node(A);
    let questions = [
        (&web, &pod, pod.ips.v4, 0),
        (&web, &a.host, a.host.ips.v6, 0),
        (&web, &outside, outside.ips.v4, 0),
        (&local, &friend, friend.ips.v6, 0),
        (&local, &pod, pod.ips.v4, PROBLEM),
        (&far, node, node.ips.v4, 0),
        (&far, &outside, outside.ips.v4, PROBLEM),
        (&down, &pod, pod.ips.v4, PROBLEM),
    ];
    in_parallel(questions, |(service, client, from, code)| {
        let question = format!("explain {}/{} --from {from}", t.namespace, service.name());
        let answer = node.portway_json(&question, code)?;
        ensure!(
            answer["kernel"]["state"] == "agrees",
            "{question}: {answer:#}"
        );
        let frontends = service.every_frontend(80);
        let frontends = frontends.filter(|target| target.address.is_ipv4() == from.is_ipv4());
        in_parallel(frontends.targets()?, |target| {
            let is_it = |frontend: &Value| {
                frontend["address"] == json!(target.address.ip())
                    && frontend["port"] == target.address.port()
            };
            let mut routes = items(&answer["services"][0]["routes"]);
            let route = routes.find(|route| items(&route["fronts"]).any(is_it));
            let route = route.with_context(|| format!("{question} omits {target}"))?;
            comes_true(route, client, &target.into(), &[&a, &b, &idle])
                .with_context(|| format!("{question} said {route:#}"))
        })
    })?;

    let address = web.cluster_ip(80).v4().targets()?[0].address;
    let text = node.portway(&format!("explain {address}"), 0)?;
    has_line(&text, &["forwarded to 2 of 3 backends"])?;
    has_line(&text, &[&idle.host.ips.v4.to_string(), "not ready"])?;
    let text = node.portway(&format!("explain {}:81", address.ip()), NOT_FOUND)?;
    has_line(&text, &["/web, which has 80/TCP"])
}

fn comes_true(
    route: &Value,
    client: &Host,
    frontend: &Frontend,
    backends: &[&Backend],
) -> Result<()> {
    match route["outcome"].as_str() {
        Some("refused") => return client.is_refused(frontend),
        Some("dropped") => return client.is_dropped(frontend),
        _ => {}
    }
    let chosen: Vec<_> = (backends.iter().copied())
        .filter_map(|backend| {
            let addresses = backend.host.ips.both().map(|ip| json!(ip));
            let mut choices = items(&route["backends"]).filter(|backend| backend["out"].is_null());
            Some((
                backend,
                choices.find(|choice| addresses.contains(&choice["address"]))?,
            ))
        })
        .collect();
    let replies = client.still_reaches(
        frontend,
        &Vec::from_iter(chosen.iter().map(|choice| choice.0)),
    )?;
    for (backend, choice) in chosen {
        match choice["masquerade"].is_null() {
            true => replies.of(backend).seen_from(client)?,
            false => replies.of(backend).masqueraded_by(A)?,
        }
    }
    Ok(())
}

fn status_shows_health_and_live_connections(t: &Case) -> Result<()> {
    let (client, node) = (t.pod(A)?, t.node(A));
    let (a, dead) = (t.backend(A, "a")?, t.backend(B, "dead")?);
    dead.stop();
    let web = t.service("web").named_port("http", Tcp, 80);
    let web = web.single_stack("IPv4").annotate("probe", "tcp");
    let web = web.backed_by(&[&a, &dead])?;
    t.service("empty").named_port("", Tcp, 80).apply()?;
    t.settle()?;
    let name = format!("{}/web", t.namespace);
    let watch = t.spawn(
        node,
        "status",
        &[
            "env",
            "PORTWAY_TEST_WATCH_INTERVAL=300ms",
            "portway",
            "status",
            &name,
            "-w",
            "-o",
            "json",
        ],
    )?;
    let shows = |check: &dyn Fn(&Value) -> bool| {
        eventually(|| {
            let log = watch.log();
            let last = log
                .lines()
                .rev()
                .find_map(|line| serde_json::from_str(line).ok());
            let last: Value = last.with_context(|| format!("the watch printed {log:?}"))?;
            ensure!(check(&last["services"][0]["ports"][0]), "{last:#}");
            Ok(())
        })
    };
    let of = |port: &Value, backend: &Backend| {
        let found =
            items(&port["backends"]).find(|entry| entry["address"] == json!(backend.host.ips.v4));
        found.cloned().unwrap_or_default()
    };

    let frontend = web.cluster_ip(80);
    let flows = [client.open(&frontend)?, client.open(&frontend)?];
    flows[0].carry(1000, 5000)?;
    shows(&|port| {
        let total = &of(port, &a)["traffic"]["total"];
        let counted = match t.kind.uses_ipvs() {
            true => total["bytesOut"].as_u64() >= Some(5000),
            false => total.is_null(),
        };
        let failed = of(port, &dead)["out"].to_string().contains("refused");
        counted && failed && port["traffic"]["open"] == 2 && of(port, &a)["probe"] == "passing"
    })?;

    shows(&|port| of(port, &a)["weight"] == 1 && of(port, &dead)["weight"] == 0)?;
    if t.kind.uses_ipvs() {
        shows(&|port| {
            let rate = &port["traffic"]["perSecond"]["bytesOut"];
            flows[0].carry(1000, 5000).is_ok() && rate.as_u64() > Some(0)
        })?;
    }

    let text = node.portway(&format!("status {}", t.namespace), 0)?;
    has_line(&text, &["/web", "1/2", "1 probe failed"])?;
    has_line(&text, &["/empty", "REFUSED"])?;
    ensure!(!text.contains('\x1b'), "colour in a pipe: {text:?}");
    ensure!(text.contains("CONN/S") == t.kind.uses_ipvs(), "{text}");

    web.endpoints(&[&dead])?;
    shows(&|port| of(port, &a)["out"] == "removed, draining")?;
    let text = node.portway(&format!("status {name}"), PROBLEM)?;
    has_line(&text, &[&dead.host.ips.v4.to_string(), "probe failed"])?;
    drop(flows);
    shows(&|port| port["traffic"]["open"] == 0)?;

    node.portway(&format!("status {name}x"), NOT_FOUND)?;
    let (_, complaint) = node.exits_with(&format!("{AS_NOBODY} portway status"), 1)?;
    has_line(&complaint, &["only to root"])
}

fn the_kernel_is_compared_with_the_plan(t: &Case) -> Result<()> {
    let (client, node) = (t.pod(A)?, t.node(A));
    let (a, b) = (t.backend(A, "a")?, t.backend(B, "b")?);
    let web = t.service("web").named_port("", Tcp, 80).backed_by(&[&a])?;
    let name = format!("{}/web", t.namespace);
    let [at_a, at_b] = [&a, &b].map(|backend| format!("{}:8080", backend.host.ips.v4));
    let mode = if t.kind.uses_ipvs() {
        "ipvs"
    } else {
        "nftables"
    };
    let flags = format!(
        "--kubeconfig={} --hostname-override={} --cluster-cidr={CLUSTER_CIDR} --proxy-mode={mode}",
        t.kubeconfig("portway")?,
        A.name()
    );

    // Before the first start.
    has_line(&node.portway("status", 1)?, &["no portway is running"])?;
    let remote = format!("env KUBECONFIG={} portway plan", t.kubeconfig("portway")?);
    has_line(&t.gateway.exits_with(&remote, 0)?.0, &[&name, &at_a])?;
    has_line(
        &node.portway(&format!("plan --diff {flags}"), PROBLEM)?,
        &["+ ", &at_a],
    )?;
    client.is_not_served(&web.cluster_ip(80))?;

    // Its socket is taken, and later it loses `nft`.
    let holder =
        node.enter(|| UnixListener::bind_addr(&SocketAddr::from_abstract_name("portway")?))?;
    for path in node.sh("command -v portway; command -v nft")?.lines() {
        symlink(
            path,
            t.directory().join(path.rsplit('/').next().unwrap_or(path)),
        )?;
    }
    let spec = t.proxy(A).env("PATH", &t.directory().to_string_lossy());
    let proxy = spec.start()?;
    client.reaches(&web.cluster_ip(80), &[&a])?;
    proxy.logs(&["cannot listen on the socket @portway"])?;
    drop(holder);
    let text = eventually(|| node.portway("plan --diff", 0))?;
    has_line(&text, &["the running proxy's flags"])?;
    // The kernel's verdict also stands where every backend fails its probe.
    let dead = t.service("dead").named_port("", Tcp, 80);
    let dead = dead.annotate("probe", "tcp port=1").backed_by(&[&a])?;
    client.is_refused(&dead.cluster_ip(80))?;
    eventually(|| node.portway("plan --diff", 0))?;
    dead.delete()?;

    fs::rename(t.directory().join("nft"), t.directory().join("hidden"))?;
    node.run(&["nft", "delete table inet portway"])?;
    has_line(
        &node.portway(&format!("explain {name}"), PROBLEM)?,
        &["missing", "frontend"],
    )?;
    eventually(|| {
        has_line(
            &node.portway("status", PROBLEM)?,
            &["NOT WELL", "cannot run nft"],
        )
    })?;
    fs::rename(t.directory().join("hidden"), t.directory().join("nft"))?;
    client.reaches(&web.cluster_ip(80), &[&a])?;

    // What changed while it was stopped.
    proxy.stop()?;
    web.endpoints(&[&b])?;
    let text = node.portway(&format!("plan --diff {flags}"), PROBLEM)?;
    has_line(&text, &["- ", &at_a])?;
    has_line(&text, &["+ ", &at_b])?;
    client.still_reaches(&web.cluster_ip(80), &[&a])?;

    // A socket that is not root's is not believed.
    fs::set_permissions(t.directory(), fs::Permissions::from_mode(0o755))?;
    let line = format!(
        "{AS_NOBODY} --inh-caps=+net_admin --ambient-caps=+net_admin portway --proxy-mode=nftables --manifests={}",
        t.directory().display()
    );
    let _other = t.spawn(t.node(B), "unprivileged", &Vec::from_iter(line.split(' ')))?;
    eventually(|| has_line(&t.node(B).portway("status", 1)?, &["held by user 65534"]))
}
