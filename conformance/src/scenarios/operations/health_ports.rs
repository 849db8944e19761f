//! What load balancers, the kubelet and Prometheus read from the proxy's own ports.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, TcpListener};

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(the_urls_have_kube_proxys_bodies),
        scenario(a_node_on_its_way_out_fails_healthz_only).own_world(),
        scenario(readiness_waits_for_the_first_sync)
            .own_world()
            .portway_only(),
        scenario(a_taken_port_is_retried_or_fatal).own_world(),
        scenario(metrics_match_the_real_kube_proxys)
            .own_world()
            .portway_only(),
    ]
}

const HEALTH: u16 = 10256;
const METRICS: u16 = 10249;
const LOCALHOST: IpAddr = Pair::LOOPBACK.v4;

/// Waits for a status from node A's health port, and returns the body.
fn answers(client: &Host, path: &str, status: u16) -> Result<String> {
    eventually(|| {
        let response = client.http_get((A.ips().v4, HEALTH), path)?;
        ensure!(response.status == status, "{path}: {response:?}");
        Ok(response.body)
    })
}

fn keys(object: &Value) -> Vec<&str> {
    let keys: BTreeSet<_> = object
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, _)| key.as_str())
        .collect();
    keys.into_iter().collect()
}

fn the_urls_have_kube_proxys_bodies(t: &Case) -> Result<()> {
    t.settle()?;
    let balancer = t.outside()?;
    for (ip, path, expected) in [
        (
            A.ips().v4,
            "/healthz",
            &[
                "currentTime",
                "healthy",
                "lastUpdated",
                "nodeEligible",
                "status",
            ][..],
        ),
        (
            A.ips().v6,
            "/livez",
            &["currentTime", "healthy", "lastUpdated", "status"],
        ),
    ] {
        let response = balancer.http_get((ip, HEALTH), path)?;
        let body = response.json()?;
        ensure!(
            response.status == 200 && body["healthy"] == true && keys(&body) == expected,
            "{response:?}"
        );
        ensure!(
            response.header("Content-Type") == Some("application/json"),
            "{response:?}"
        );
        ensure!(
            response.header("X-Content-Type-Options") == Some("nosniff"),
            "{response:?}"
        );
        for family in ["IPv4", "IPv6"] {
            ensure!(
                keys(&body["status"][family]) == ["healthy", "lastUpdated"],
                "{body}"
            );
        }
    }

    let get = |path| {
        t.node(A)
            .http_get((LOCALHOST, METRICS), path)
            .map(|response| response.body)
    };
    let mode = match t.kind {
        Kind::Portway | Kind::KubeProxyIpvs => "ipvs",
        Kind::PortwayNftables | Kind::KubeProxyNftables => "nftables",
        Kind::KubeProxyIptables => "iptables",
    };
    ensure!(get("/proxyMode")? == mode && get("/healthz")? == "ok");
    ensure!(get("/metrics")?.contains("kubeproxy_proxy_healthz_total{code=\"200\"}"));
    balancer.is_refused(&A.ips().port(METRICS).tcp())
}

fn a_node_on_its_way_out_fails_healthz_only(t: &Case) -> Result<()> {
    t.proxy(A).start()?;
    let (balancer, b) = (t.outside()?, t.backend(B, "b")?);
    let web = t.service("web").port(80).node_port().backed_by(&[&b])?;
    balancer.reaches(&web.node_port(A, 80), &[&b])?;
    let is_draining = || {
        let body: Value = serde_json::from_str(&answers(&balancer, "/healthz", 503)?)?;
        ensure!(body["nodeEligible"] == false, "{body}");
        answers(&balancer, "/livez", 200)?;
        balancer.still_reaches(&web.node_port(A, 80), &[&b])
    };
    let taint = |key| {
        t.api.patch(
            &A.object(),
            json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}),
        )
    };

    taint("ToBeDeletedByClusterAutoscaler")?;
    is_draining()?;
    taint("example.com/other")?;
    answers(&balancer, "/healthz", 200)?;

    t.api.patch(
        &A.object(),
        json!({"metadata": {"finalizers": ["example.com/hold"]}}),
    )?;
    t.api.delete(&A.object())?;
    let draining = is_draining();
    t.api.purge(&A.object())?;
    draining.map(drop)
}

fn readiness_waits_for_the_first_sync(t: &Case) -> Result<()> {
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web").port(80).backed_by(&[&b])?;
    t.cut_api();
    t.proxy(A)
        .env("PORTWAY_TEST_API_LONGEST_RETRY", "1s")
        .start()?;
    answers(&client, "/livez", 200)?;
    throughout(Duration::from_secs(2), || {
        let response = client.http_get((A.ips().v4, HEALTH), "/readyz")?;
        ensure!(response.status == 503, "ready with no API server");
        Ok(())
    })?;

    t.restore_api()?;
    answers(&client, "/readyz", 200)?;
    client.still_reaches(&web.cluster_ip(80), &[&b]).map(drop)
}

fn a_taken_port_is_retried_or_fatal(t: &Case) -> Result<()> {
    let squatter = t.node(A).enter(|| TcpListener::bind(("0.0.0.0", HEALTH)))?;
    let strict = t.proxy(A).flags(&["--bind-address-hard-fail"]).start()?;
    ensure!(!strict.exits()?.success());
    strict.logs(&["10256", "already in use"])?;

    t.proxy(A).env("PORTWAY_TEST_BIND_RETRY", "200ms").start()?;
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web").port(80).backed_by(&[&b])?;
    client.reaches(&web.cluster_ip(80), &[&b])?;
    drop(squatter);
    answers(&client, "/healthz", 200).map(drop)
}

/// kube-proxy's own metrics that portway has nothing to count for.
const NOT_APPLICABLE: [&str; 1] = ["kubeproxy_sync_proxy_rules_nftables_cleanup_failures_total"];
/// What kube-proxy's usual dashboard reads beside `kubeproxy_*`, but for `go_goroutines`.
const SHARED: [&str; 5] = [
    "process_cpu_seconds_total",
    "process_resident_memory_bytes",
    "process_open_fds",
    "rest_client_requests_total",
    "rest_client_request_duration_seconds",
];

/// Each series with its value. Labels that depend on the API calls made keep only their names.
fn scrape(node: &Host) -> Result<BTreeMap<String, f64>> {
    for path in ["/healthz", "/livez"] {
        node.http_get((LOCALHOST, HEALTH), path)?;
    }
    let text = node.http_get((LOCALHOST, METRICS), "/metrics")?.body;
    let mut series = BTreeMap::new();
    for line in text.lines().filter(|line| !line.starts_with("# HELP")) {
        if line.starts_with("# TYPE") {
            series.insert(line.to_owned(), 0.0);
            continue;
        }
        let (name, value) = line.rsplit_once(' ').with_context(|| line.to_owned())?;
        let (name, labels) = name
            .trim_end_matches('}')
            .split_once('{')
            .unwrap_or((name, ""));
        let varies = |label: &str| name.starts_with("rest_client") && !label.starts_with("le=");
        let labels = labels.split(',').map(|label| {
            if varies(label) {
                label.split('=').next().unwrap_or(label)
            } else {
                label
            }
        });
        series.insert(
            format!(
                "{name}{{{}}}",
                Vec::from_iter(BTreeSet::from_iter(labels)).join(",")
            ),
            value.parse()?,
        );
    }
    Ok(series)
}

fn metrics_match_the_real_kube_proxys(t: &Case) -> Result<()> {
    t.proxy(A).start()?.is_ready()?;
    t.proxy(B)
        .kind(Kind::KubeProxyNftables)
        .start()?
        .has_synced()?;
    t.settle()?;
    let elsewhere = t.outside()?.serve("elsewhere", 8080)?;
    let web = t.service("web").port(80).internal_local().apply()?;
    for mut slice in web.slices("web", None, &[&elsewhere]) {
        let now = jiff::Timestamp::now().to_string();
        slice["metadata"]["annotations"] =
            json!({"endpoints.kubernetes.io/last-change-trigger-time": now});
        t.apply(slice)?;
    }

    eventually(|| {
        let (ours, theirs) = (scrape(t.node(A))?, scrape(t.node(B))?);
        let wanted = |series: &&String| {
            let name = series.trim_start_matches("# TYPE ");
            let among = |names: &[&str]| names.iter().any(|listed| name.starts_with(listed));
            (name.starts_with("kubeproxy_") || among(&SHARED)) && !among(&NOT_APPLICABLE)
        };
        let missing: Vec<_> = theirs
            .keys()
            .filter(wanted)
            .filter(|series| !ours.contains_key(*series))
            .collect();
        ensure!(missing.is_empty(), "portway lacks {missing:#?}");

        let no_local = r#"kubeproxy_sync_proxy_rules_no_local_endpoints_total{ip_family="IPv6",traffic_policy="internal"}"#;
        ensure!(
            ours.get(no_local) == theirs.get(no_local),
            "{no_local} is {:?}, not {:?}",
            ours.get(no_local),
            theirs.get(no_local)
        );
        for moving in [
            no_local,
            r#"kubeproxy_network_programming_duration_seconds_count{ip_family="IPv4"}"#,
            r#"kubeproxy_sync_proxy_rules_duration_seconds_count{ip_family="IPv4"}"#,
            r#"kubeproxy_sync_proxy_rules_last_timestamp_seconds{ip_family="IPv4"}"#,
            r#"kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{ip_family="IPv4"}"#,
            "kubeproxy_sync_proxy_rules_service_changes_total{}",
            "kubeproxy_sync_proxy_rules_endpoint_changes_total{}",
            "process_resident_memory_bytes{}",
        ] {
            for (proxy, series) in [("kube-proxy", &theirs), ("portway", &ours)] {
                ensure!(
                    series.get(moving) > Some(&0.0),
                    "{proxy}'s {moving} has not moved"
                );
            }
        }
        Ok(())
    })
}
