//! The status as people read it: a line for each port, or all about one Service.

use std::collections::BTreeMap;

use super::Status;
use crate::{
    commands::output::{self, BAD, Cell, DOUBTFUL, GOOD, STRONG, plain, styled},
    inspect::{BackendView, FrontView, PortView, Selector, ServiceView, traffic::Traffic},
    model::TrafficPolicy::{Cluster, Local},
    reconciler::DataPath,
};

pub(super) fn render(status: &Status, selector: Option<&Selector>) -> String {
    let mut parts = vec![headline(status)];
    match (selector, &status.services[..]) {
        (Some(it @ Selector { name: Some(_), .. }), []) => {
            parts.push(format!("There is no Service {}.\n", plain(it)))
        }
        (None, []) => parts.push("It serves no Service.\n".into()),
        (Some(selector), []) => {
            parts.push(format!("It serves no Service in {}.\n", plain(selector)))
        }
        (Some(Selector { name: Some(_), .. }), services) => {
            parts.extend(services.iter().map(detail))
        }
        (_, services) => parts.push(overview(services)),
    }
    let has_ports = status.services.iter().any(|it| !it.ports.is_empty());
    if let Some(error) = &status.traffic_error {
        parts.push(format!(
            "Traffic figures are not available: {}\n",
            plain(error)
        ));
    } else if has_ports && status.proxy.data_path == DataPath::Nftables {
        parts.push("Rates are not available: the nftables path has no counters.\n".into());
    }
    parts.join("\n")
}

fn headline(Status { proxy, .. }: &Status) -> String {
    let state = match proxy.trouble() {
        Some(trouble) => styled(BAD, format!("NOT WELL: {trouble}; run portway doctor")),
        None => styled(GOOD, "healthy"),
    };
    let role = match proxy.companion {
        true => "beside kube-proxy",
        false => "in kube-proxy's place",
    };
    let (node, version) = (styled(STRONG, &proxy.node), plain(&proxy.version));
    let path = proxy.data_path.name();
    format!("{node}: {state} (portway {version} on {path}, {role})\n")
}

fn overview(services: &[ServiceView]) -> String {
    let mut rows = Vec::new();
    for service in services {
        let warnings = (!service.warnings.is_empty())
            .then(|| output::count(service.warnings.len(), "warning"));
        for port in &service.ports {
            let Some((first, others)) = port.fronts.split_first() else {
                continue;
            };
            let mut front = port.socket(first).to_string();
            if !others.is_empty() {
                front += &format!(" +{}", others.len());
            }
            let backends = format!("{}/{}", port.in_use(Cluster), port.backends.len());
            let [open, connections, received, sent] = figures(port.traffic);
            rows.push([
                plain(&service.id),
                plain(front),
                plain(backends),
                open,
                connections,
                received,
                sent,
                state(port, warnings.clone()),
            ]);
        }
        if service.ports.is_empty() {
            let mut row: [Cell; 8] = Default::default();
            let state = format!("not served, {}", warnings.unwrap_or_default());
            (row[0], row[1], row[7]) = (plain(&service.id), plain("-"), styled(BAD, state));
            rows.push(row);
        }
    }
    let heading = [
        "SERVICE", "FRONT", "BACKENDS", "OPEN", "CONN/S", "IN/S", "OUT/S", "STATE",
    ];
    output::table(heading, rows)
}

/// What is wrong with a port, such as `2 not ready, 1 probe failed`.
fn state(port: &PortView, warnings: Option<String>) -> Cell {
    let mut reasons = BTreeMap::<_, usize>::new();
    for backend in &port.backends {
        let failing = failing_probe(backend).map(|_| "failing but in use");
        if let Some(reason) = backend.out.as_deref().or(failing) {
            let reason = reason.split(':').next().unwrap_or(reason);
            *reasons.entry(reason).or_default() += 1;
        }
    }
    let refused = port.in_use(Cluster) == 0 && port.in_use(Local) == 0;
    let starved = !refused && port.fronts.iter().any(|it| port.in_use(it.policy) == 0);
    let parts: Vec<_> = (refused.then(|| "REFUSED: no usable backend".to_owned()))
        .into_iter()
        .chain(starved.then(|| "no local backend".into()))
        .chain(reasons.iter().map(|(why, count)| format!("{count} {why}")))
        .chain(warnings)
        .collect();
    match &parts[..] {
        [] => styled(GOOD, "ok"),
        _ => styled(if refused { BAD } else { DOUBTFUL }, parts.join(", ")),
    }
}

fn detail(service: &ServiceView) -> String {
    let name = format!("{} {}", service.id.kind, service.id);
    let mut parts: Vec<_> = service.ports.iter().map(|it| port(&name, it)).collect();
    parts.extend(service.unserved.iter().map(|reason| {
        let name = styled(STRONG, &name);
        format!("{name} is not served here: {}.\n", plain(reason))
    }));
    let warnings = (service.warnings.iter().map(|it| it.message.clone()))
        .chain((service.unresolved.iter()).map(|host| format!("{host} has not been resolved")))
        .map(|it| format!("{} {}\n", styled(DOUBTFUL, "Warning:"), plain(it)));
    parts.extend(Some(warnings.collect::<String>()).filter(|it| !it.is_empty()));
    parts.join("\n")
}

fn port(service: &str, port: &PortView) -> String {
    let name = Some(&*port.name).filter(|it| !it.is_empty());
    let name = name.map_or(port.port.to_string(), Into::into);
    let title = styled(STRONG, format!("{service}, port {name}, {}", port.family));
    let settings = [
        Some(format!("scheduler {}", port.scheduler)),
        port.affinity_seconds.map(|it| format!("sticky {it}s")),
        port.max_connections
            .map(|it| format!("max-connections {it}")),
    ];
    let settings: Vec<_> = settings.into_iter().flatten().collect();

    let heading = [
        "  FRONT", "TYPE", "POLICY", "OPEN", "CONN/S", "IN/S", "OUT/S", "STATE",
    ];
    let fronts = port.fronts.iter().map(|it| front(port, it)).collect();
    let fronts = output::table(heading, fronts);
    let mut text = format!("{title} ({})\n{fronts}", settings.join(", "));
    if !port.backends.is_empty() {
        let has_local = port.fronts.iter().any(|it| it.policy == Local);
        let heading = [
            "  BACKEND",
            "CLUSTER",
            "WEIGHT",
            "LOCAL",
            "OPEN",
            "CONN/S",
            "IN/S",
            "OUT/S",
            "HEALTH",
        ];
        let rows = port.backends.iter().map(|it| backend(it, has_local));
        text += "\n";
        text += &output::table(heading, rows.collect());
    }
    text
}

fn front(port: &PortView, front: &FrontView) -> [Cell; 8] {
    let state = match (port.in_use(front.policy), port.in_use(Cluster)) {
        (0, 0) => styled(BAD, "REFUSED: no usable backend"),
        (0, _) => styled(DOUBTFUL, "DROPPED: no local backend"),
        _ => styled(GOOD, "ok"),
    };
    let [open, connections, received, sent] = figures(front.traffic);
    [
        plain(format!("  {}", port.socket(front))),
        plain(output::word(front.kind)),
        plain(output::word(front.policy)),
        open,
        connections,
        received,
        sent,
        state,
    ]
}

fn backend(backend: &BackendView, has_local: bool) -> [Cell; 9] {
    let health = match (&backend.out, failing_probe(backend), &backend.probe) {
        (Some(reason), ..) => styled(DOUBTFUL, reason),
        (None, Some(reason), _) => styled(BAD, format!("in use, though a probe fails: {reason}")),
        (None, None, Some(_)) => styled(GOOD, "in use, probe passing"),
        (None, None, None) => styled(GOOD, "in use"),
    };
    let local = match backend.local_weight {
        _ if !has_local => "",
        0 => "no",
        _ => "yes",
    };
    let [open, connections, received, sent] = figures(backend.traffic);
    [
        plain(format!("  {}", backend.socket_addr())),
        plain(backend.cluster.as_deref().unwrap_or_default()),
        plain(backend.weight),
        plain(local),
        open,
        connections,
        received,
        sent,
        health,
    ]
}

fn failing_probe(backend: &BackendView) -> Option<&str> {
    (backend.probe.as_deref()).filter(|it| *it != BackendView::PASSING)
}

/// What is not known stays empty, and its column is then left out.
fn figures(traffic: Option<Traffic>) -> [Cell; 4] {
    let rates = traffic.and_then(|it| it.per_second);
    [
        traffic.map(|it| it.open.to_string()),
        rates.map(|it| it.connections.to_string()),
        rates.map(|it| bytes(it.bytes_in)),
        rates.map(|it| bytes(it.bytes_out)),
    ]
    .map(|it| plain(it.unwrap_or_default()))
}

fn bytes(count: u64) -> String {
    let units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|(size, _)| count as f64 >= *size) {
        Some((size, unit)) => format!("{:.1}{unit}", count as f64 / size),
        None => format!("{count}B"),
    }
}
