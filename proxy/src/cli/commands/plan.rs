//! `portway plan`: what would be programmed.

use serde::Serialize;

use super::{
    Exit, diff, objects, output,
    output::{BAD, Cell, DOUBTFUL, plain, styled},
};
use crate::{
    admin::inspect::{BackendView, FrontendView, ServiceView},
    cli::{Cli, Output, PlanArgs},
    model::TrafficPolicy,
};

#[derive(Serialize)]
struct PlanOutput {
    services: Vec<ServiceView>,
}

pub async fn plan(arguments: &PlanArgs, cli: &Cli) -> anyhow::Result<Exit> {
    let files = &arguments.files.paths;
    let proxy = match files.is_empty() || arguments.diff {
        true => objects::running_proxy().await,
        false => None,
    };
    let config = objects::config_of(cli, proxy.as_ref())?;
    let catalog = match files.is_empty() {
        true => objects::from_cluster(&config).await?,
        false => objects::from_files(&config, files)?,
    };
    if arguments.diff {
        return diff::diff(catalog, &config, arguments.format.output).await;
    }

    let mut keys: Vec<_> = catalog.services().map(|service| &service.key).collect();
    keys.sort();
    let view = |key| {
        ServiceView::new(
            &catalog,
            key,
            &crate::desired::plan::plan(&catalog, key, None),
        )
    };
    let services: Vec<_> = keys.into_iter().map(view).collect();
    if arguments.format.output == Output::Json {
        output::print_json(&PlanOutput { services })?;
        return Ok(Exit::Success);
    }
    let heading = [
        "SERVICE",
        "FRONTEND",
        "TYPE",
        "POLICY",
        "SCHEDULER",
        "BACKEND",
        "WEIGHT",
        "NOTE",
    ];
    output::print(&output::table(
        heading,
        services.iter().flat_map(rows).collect(),
    ))?;
    services.iter().for_each(remarks);
    Ok(Exit::Success)
}

pub(super) fn remarks(service: &ServiceView) {
    let name = format!("{} {}", service.id.kind, service.id);
    for warning in &service.warnings {
        output::remark("warning", format!("{name}: {}", warning.message));
    }
    for host in &service.unresolved {
        let note = format!("{name}: {host} is resolved only by the running proxy");
        output::remark("note", note);
    }
}

fn rows(service: &ServiceView) -> Vec<[Cell; 8]> {
    let mut rows = Vec::new();
    for (port, frontend) in (service.ports.iter())
        .flat_map(|port| port.fronts.iter().map(move |frontend| (port, frontend)))
    {
        let mut backends: Vec<_> = (port.backends.iter())
            .map(|backend| {
                let weight = backend.weight(frontend.policy);
                [
                    plain(backend.socket_addr()),
                    plain(weight),
                    note(frontend, backend),
                ]
            })
            .collect();
        if backends.is_empty() {
            let refused = styled(BAD, "connections are refused");
            backends.push([plain("<none>"), Cell::default(), refused]);
        }
        let affinity =
            (port.affinity_seconds).map_or(String::new(), |seconds| format!(", sticky {seconds}s"));
        let mut lead = [
            plain(&service.id),
            plain(port.socket(frontend)),
            plain(output::word(frontend.kind)),
            plain(output::word(frontend.policy)),
            plain(format!("{}{affinity}", port.scheduler)),
        ];
        for [backend, weight, note] in backends {
            let [service, frontend, kind, policy, scheduler] = std::mem::take(&mut lead);
            rows.push([
                service, frontend, kind, policy, scheduler, backend, weight, note,
            ]);
        }
    }
    rows
}

fn note(frontend: &FrontendView, backend: &BackendView) -> Cell {
    let is_out = backend.weight(frontend.policy) == 0;
    let elsewhere = (frontend.policy == TrafficPolicy::Local).then(|| "not on this node".into());
    let out = backend.out.clone().or(elsewhere).filter(|_| is_out);
    let cluster = (backend.cluster.as_ref()).map(|name| format!("cluster {name}"));
    let masquerade = (backend.masquerade || frontend.masquerade_pods).then(|| "masqueraded".into());
    let parts: Vec<_> = [out, cluster, masquerade].into_iter().flatten().collect();
    match is_out {
        true => styled(DOUBTFUL, parts.join(", ")),
        false => plain(parts.join(", ")),
    }
}
