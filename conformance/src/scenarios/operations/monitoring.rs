//! A real Prometheus scrapes the proxy, and runs the alert rules and the dashboard's queries.

use std::fs;

use crate::scenarios::prelude::*;
use crate::world::{has_line, items};

const PROMETHEUS_PORT: u16 = 9090;
const METRICS_PORT: u16 = 10249;
/// What the dashboard says of the panels that stay empty on the nftables path.
const NEEDS_IPVS: &str = "IPVS data path";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(prometheus_has_all_that_the_alerts_and_the_dashboard_ask)
            .own_world()
            .portway_only(),
        scenario(services_have_no_series_unless_asked).portway_only(),
    ]
}

fn services_have_no_series_unless_asked(t: &Case) -> Result<()> {
    t.settle()?;
    let metrics = t
        .node(A)
        .http_get((Pair::LOOPBACK.v4, METRICS_PORT), "/metrics")?
        .body;
    has_line(&metrics, &["portway_build_info"])?;
    ensure!(!metrics.contains("portway_service_"), "{metrics}");
    Ok(())
}

fn prometheus_has_all_that_the_alerts_and_the_dashboard_ask(t: &Case) -> Result<()> {
    let (node, client) = (t.node(A), t.pod(A)?);
    t.proxy(A)
        .flags(&["--service-metrics", "--service-metrics-limit=1"])
        .start()?;
    let target = json!({ "targets": [format!("127.0.0.1:{METRICS_PORT}")] });
    let config = json!({
        "global": { "scrape_interval": "2s", "evaluation_interval": "1s" },
        "rule_files": [checkout("deploy/monitoring/alerts.yaml")],
        "scrape_configs": [{ "job_name": "portway", "static_configs": [target] }],
    });
    let arguments = [
        "prometheus",
        "--scrape.discovery-reload-interval=200ms",
        &format!(
            "--config.file={}",
            t.write("prometheus.yaml", config.to_string())?
        ),
        &format!("--storage.tsdb.path={}/data", t.directory().display()),
        &format!("--web.listen-address=127.0.0.1:{PROMETHEUS_PORT}"),
    ];
    let _prometheus = t.spawn(node, "prometheus", &arguments)?;
    let has = |expression: &str| {
        eventually(|| {
            let answer = ask(node, &format!("query?query={}", escape(expression)))?;
            ensure!(
                items(&answer["result"]).count() > 0,
                "{expression} gives nothing"
            );
            Ok(())
        })
    };

    let (a, dead) = (t.backend(A, "a")?, t.backend(B, "dead")?);
    dead.stop();
    let service = |name| {
        t.service(name)
            .named_port("", Tcp, 80)
            .annotate("probe", "tcp")
    };
    let first = service("first").backed_by(&[&a, &dead])?;
    let second = service("second").backed_by(&[&a])?;
    let flows = client.open(&first.cluster_ip(80))?;
    flows.carry(1000, 50_000)?;
    let of = |name| {
        format!(
            r#"{{service_namespace="{}",service_name="{name}"}}"#,
            t.namespace
        )
    };
    has(&format!(
        "portway_service_open_connections{} == 2",
        of("first")
    ))?;
    if t.kind.uses_ipvs() {
        has(&format!(
            "portway_service_connections_total{} >= 2",
            of("first")
        ))?;
        has(&format!(
            "portway_service_sent_bytes_total{} > 100000",
            of("first")
        ))?;
        has(&format!(
            "2000 < portway_service_received_bytes_total{} < 100000",
            of("first")
        ))?;
    }

    // Past the limit, a Service is counted and not listed.
    let more = client.open(&second.cluster_ip(80))?;
    has(
        "portway_service_metrics_omitted == 1 and on () count(portway_service_open_connections) == 1",
    )?;
    for alert in [
        "PortwayServiceMetricsIncomplete",
        "PortwayBackendFailsProbe",
    ] {
        has(&format!(r#"ALERTS{{alertname="{alert}"}}"#))?;
    }

    let groups = ask(node, "rules")?["groups"].take();
    let rules = Vec::from_iter(items(&groups).flat_map(|group| items(&group["rules"])));
    ensure!(!rules.is_empty(), "Prometheus lists no rules");
    for rule in rules {
        ensure!(rule["health"] == "ok", "{rule:#}");
        let expression = rule["query"].as_str().unwrap_or_default();
        let mut words = expression.split(|c: char| !c.is_alphanumeric() && c != '_');
        let is_metric = |word: &&str| {
            *word == "up" || word.starts_with("portway_") || word.starts_with("kubeproxy_")
        };
        has(words
            .find(is_metric)
            .with_context(|| format!("no metric in {expression}"))?)?;
    }

    let dashboard = fs::read_to_string(checkout("deploy/monitoring/dashboard.json"))?;
    let dashboard: Value = serde_json::from_str(&dashboard)?;
    let mut queries = 0;
    for panel in items(&dashboard["panels"]) {
        for query in items(&panel["targets"]).filter_map(|target| target["expr"].as_str()) {
            let query = (query.replace("$job", "portway").replace("$instance", ".*"))
                .replace("$namespace", ".*")
                .replace("$__rate_interval", "5m");
            let is_empty =
                !t.kind.uses_ipvs() && panel["description"].to_string().contains(NEEDS_IPVS);
            has(&if is_empty {
                format!("absent({query})")
            } else {
                query
            })?;
            queries += 1;
        }
    }
    let written = dashboard.to_string().matches(r#""expr":"#).count();
    ensure!(
        queries > 0 && queries == written,
        "{queries} of the dashboard's {written} queries were run"
    );

    // A deleted Service's place goes to the next.
    first.delete()?;
    has(&format!(
        "portway_service_open_connections{} == 2",
        of("second")
    ))?;
    more.are_alive().map(drop)
}

fn ask(node: &Host, request: &str) -> Result<Value> {
    let address = (Pair::LOOPBACK.v4, PROMETHEUS_PORT);
    let mut answer = node
        .http_get(address, &format!("/api/v1/{request}"))?
        .json()?;
    ensure!(answer["status"] == "success", "{answer}");
    Ok(answer["data"].take())
}

fn escape(text: &str) -> String {
    text.bytes().map(|byte| format!("%{byte:02x}")).collect()
}
