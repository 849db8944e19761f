//! ServiceImports, whose CRD may be missing, forbidden, or come and go while we run.

use futures::StreamExt;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    core::PartialObjectMeta,
    runtime::watcher::{self, Event},
};

use super::{
    item::{Location, SERVICES},
    retry::jittered,
    watch::{Listing, Refusal, Watch, describe, explain, status_code},
};
use crate::source::wire;

const CRD: &str = "serviceimports.multicluster.x-k8s.io";
/// The preferred one first.
pub const VERSIONS: [Location; 2] = [at("v1beta1"), at("v1alpha1")];

const fn at(version: &'static str) -> Location {
    Location {
        group: "multicluster.x-k8s.io",
        version,
        plural: "serviceimports",
    }
}

pub async fn run(mut watch: Watch) {
    // The refusal for which an empty list has been sent.
    let mut announced = None;
    let mut may_watch_crd = true;
    loop {
        let refusal = match look(&watch, announced).await {
            Ok(Ok(location)) => {
                tracing::info!("watching ServiceImports at {}", location.version);
                announced = None;
                watch.follow::<wire::Import>(location).await;
                watch.retry.wait().await;
                continue;
            }
            Ok(Err(refusal)) => refusal,
            Err(cause) => {
                tracing::debug!("cannot tell whether ServiceImports are served: {cause}");
                watch.retry.wait().await;
                continue;
            }
        };
        if announced.replace(refusal) != Some(refusal) {
            match refusal {
                Refusal::NotServed => {
                    tracing::info!("no ServiceImports: the CRD {CRD} is not installed")
                }
                Refusal::Forbidden => {
                    tracing::warn!("no ServiceImports: {}", explain(refusal, VERSIONS[0]))
                }
            }
            watch.replace(Listing::default()).await;
        }
        if refusal == Refusal::NotServed && may_watch_crd {
            may_watch_crd = wait_for_crd(&watch).await;
        }
        tokio::time::sleep(jittered(watch.timeouts.poll)).await;
    }
}

/// Where imports are served, or why not. The outer error is an outage, which proves nothing.
async fn look(
    watch: &Watch,
    announced: Option<Refusal>,
) -> Result<Result<Location, Refusal>, String> {
    let found = find_version(watch).await?;
    if found.is_ok() || found.err() == announced {
        return Ok(found);
    }
    // A server that is starting refuses everything until it has loaded its RBAC rules, and a
    // balancer with no server behind it may answer 404. Believe only one that lists Services.
    match ask(watch, SERVICES).await? {
        None => find_version(watch).await,
        Some(refusal) => Err(explain(refusal, SERVICES)),
    }
}

async fn find_version(watch: &Watch) -> Result<Result<Location, Refusal>, String> {
    for location in VERSIONS {
        match ask(watch, location).await? {
            None => return Ok(Ok(location)),
            Some(Refusal::Forbidden) => return Ok(Err(Refusal::Forbidden)),
            Some(Refusal::NotServed) => {}
        }
    }
    Ok(Err(Refusal::NotServed))
}

/// Lists one object of a kind.
async fn ask(watch: &Watch, location: Location) -> Result<Option<Refusal>, String> {
    let request = http::Request::get(format!("{}?limit=1", location.path()));
    let request = request
        .body(Vec::new())
        .map_err(|error| error.to_string())?;
    match tokio::time::timeout(watch.timeouts.answer, watch.client.request_text(request)).await {
        Ok(Ok(_)) => Ok(None),
        Ok(Err(kube::Error::Api(status))) => Refusal::of(Some(status.code))
            .map(Some)
            .ok_or(status.message),
        Ok(Err(error)) => Err(describe(&error)),
        Err(_) => Err("no answer".to_owned()),
    }
}

/// Most clusters never get the CRD, and one idle watch costs them less than every node polling.
/// Returns once it is worth looking again, with whether we are allowed to wait this way.
async fn wait_for_crd(watch: &Watch) -> bool {
    let api = kube::Api::<PartialObjectMeta<CustomResourceDefinition>>::all(watch.client.clone());
    let config = watcher::Config::default().fields(&format!("metadata.name={CRD}"));
    let mut events = watcher::watcher(api, config).boxed();
    let mut listed = false;
    loop {
        let event = if listed {
            events.next().await
        } else {
            tokio::time::timeout(watch.timeouts.answer, events.next())
                .await
                .ok()
                .flatten()
        };
        match event {
            Some(Ok(Event::Init)) => {}
            Some(Ok(Event::InitDone)) => listed = true,
            Some(Err(error)) => return listed || status_code(&error) != Some(403),
            Some(Ok(_)) | None => return true,
        }
    }
}
