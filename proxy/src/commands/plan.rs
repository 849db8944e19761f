//! `portway plan`: what would be programmed.

use serde_json::{Value, json};

use super::output;
use crate::{
    catalog::{Catalog, Dependency, ThisNode},
    cli::{Output, PlanArgs},
    config::Config,
    model::{ServiceKey, TrafficPolicy, Update},
    plan::{Backend, Front, PortPlan, ServicePlan},
    source::manifests,
};

pub fn plan(arguments: &PlanArgs, config: Config) -> anyhow::Result<()> {
    let mut catalog = Catalog::new(config.policy);
    for object in manifests::read(&arguments.files)? {
        catalog.apply(Update::Apply(object));
    }
    let mut addresses = catalog.policy().node_ips.clone();
    addresses.extend(catalog.own_node().iter().flat_map(|node| &node.addresses));
    addresses.sort();
    addresses.dedup();
    catalog.set_this_node(ThisNode {
        addresses,
        ..ThisNode::default()
    });

    let mut keys: Vec<_> = catalog.services().map(|service| &service.key).collect();
    keys.sort();
    let plans: Vec<_> = keys
        .into_iter()
        .map(|key| (key, crate::plan::plan(&catalog, key, None)))
        .collect();
    match arguments.output {
        Output::Json => {
            let services: Vec<_> = plans
                .iter()
                .map(|(key, plan)| service_json(key, plan))
                .collect();
            output::print(&format!("{:#}\n", json!({ "services": services })))?;
        }
        Output::Table => {
            let heading = [
                "SERVICE",
                "FRONT",
                "TYPE",
                "POLICY",
                "SCHEDULER",
                "BACKEND",
                "WEIGHT",
                "NOTE",
            ];
            output::print(&output::table(
                heading,
                plans
                    .iter()
                    .flat_map(|(key, plan)| rows(key, plan))
                    .collect(),
            ))?;
            for (key, plan) in &plans {
                plan.warnings
                    .iter()
                    .for_each(|it| eprintln!("warning: {} {key}: {}", key.kind, it.message));
                host_names(plan).iter().for_each(|it| {
                    eprintln!(
                        "note: {} {key}: {it} is resolved only by the running proxy",
                        key.kind
                    )
                });
            }
        }
    }
    Ok(())
}

fn host_names(plan: &ServicePlan) -> std::collections::BTreeSet<&str> {
    (plan.dependencies.iter())
        .filter_map(|dependency| match dependency {
            Dependency::HostName(name) => Some(&**name),
            _ => None,
        })
        .collect()
}

fn rows(key: &ServiceKey, plan: &ServicePlan) -> Vec<[String; 8]> {
    let mut rows = Vec::new();
    for (port, front) in plan
        .ports
        .iter()
        .flat_map(|port| port.fronts.iter().map(move |front| (port, front)))
    {
        let mut backends: Vec<_> = (port.backends.iter())
            .map(|it| {
                [
                    it.address.to_string(),
                    it.weight(front.policy).to_string(),
                    note(front, it),
                ]
            })
            .collect();
        if backends.is_empty() {
            backends.push([
                "<none>".into(),
                String::new(),
                "connections are refused".into(),
            ]);
        }
        let affinity = port
            .affinity
            .map_or(String::new(), |seconds| format!(", sticky {seconds}s"));
        let mut lead = [
            key.to_string(),
            front.socket.to_string(),
            json!(front.kind).as_str().unwrap_or_default().to_owned(),
            format!("{:?}", front.policy),
            format!("{}{affinity}", port.scheduler),
        ];
        for [backend, weight, note] in backends {
            let [service, front, kind, policy, scheduler] = std::mem::take(&mut lead);
            rows.push([
                service, front, kind, policy, scheduler, backend, weight, note,
            ]);
        }
    }
    rows
}

fn note(front: &Front, backend: &Backend) -> String {
    let out = match (backend.weight(front.policy), &backend.out) {
        (0, Some(why)) => Some(why.to_string()),
        (0, None) if front.policy == TrafficPolicy::Local => Some("not on this node".into()),
        _ => None,
    };
    let cluster = backend
        .cluster
        .as_ref()
        .map(|name| format!("cluster {name}"));
    let masquerade = (backend.masquerade || front.masquerade_pods).then(|| "masqueraded".into());
    [out, cluster, masquerade]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(", ")
}

fn service_json(key: &ServiceKey, plan: &ServicePlan) -> Value {
    json!({
        "kind": key.kind.to_string(),
        "namespace": key.namespace,
        "name": key.name,
        "ports": plan.ports.iter().map(port_json).collect::<Vec<_>>(),
        "healthCheck": plan.health_check,
        "unresolved": host_names(plan),
        "warnings": plan.warnings,
    })
}

fn port_json(port: &PortPlan) -> Value {
    let front = |front: &Front| {
        json!({
            "address": front.socket.address,
            "port": front.socket.port,
            "type": front.kind,
            "policy": front.policy,
            "insidePolicy": front.inside_policy,
            "masqueradePods": front.masquerade_pods,
            "masqueradeOutsiders": front.masquerade_outsiders,
            "sourceRanges": front.source_ranges,
        })
    };
    let backend = |backend: &Backend| {
        json!({
            "address": backend.address.ip(),
            "port": backend.address.port(),
            "weight": backend.cluster_weight,
            "localWeight": backend.local_weight,
            "out": backend.out.as_ref().map(ToString::to_string),
            "masquerade": backend.masquerade,
            "cluster": backend.cluster,
        })
    };
    json!({
        "name": port.name,
        "protocol": port.protocol,
        "port": port.port,
        "family": port.family,
        "scheduler": port.scheduler,
        "affinitySeconds": port.affinity,
        "maxConnections": port.max_connections,
        "fronts": port.fronts.iter().map(front).collect::<Vec<_>>(),
        "backends": port.backends.iter().map(backend).collect::<Vec<_>>(),
    })
}
