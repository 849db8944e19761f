//! Brings the objects of one parent name to what its claims ask. Reads are live and every write
//! names the version it read, so an object that someone else made or took over is never touched.

use std::fmt::Debug;

use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, PostParams, Preconditions},
};
use serde::de::DeserializeOwned;

use super::{
    claims::{NameClaim, Parent},
    objects,
};

/// Returns the object of someone else's that is in the way, if there is one.
pub async fn write(
    client: &Client,
    parent: &Parent,
    claims: &[&NameClaim],
) -> kube::Result<Option<String>> {
    let services = Api::<Service>::namespaced(client.clone(), &parent.namespace);
    let slices = Api::<EndpointSlice>::namespaced(client.clone(), &parent.namespace);
    let service = services.get_opt(&parent.name).await?;
    let selector = ListParams::default().labels(&objects::slice_selector(parent));
    let mut stale = slices.list(&selector).await?.items;

    let mut obstacle = None;
    match service {
        Some(service) if !objects::service_is_ours(&service) => {
            obstacle = Some(format!("Service {parent}"))
        }
        Some(service) if claims.is_empty() => delete(&services, &service).await?,
        None if !claims.is_empty() => {
            services
                .create(&PostParams::default(), &objects::service(parent))
                .await?;
            tracing::info!(%parent, "created a headless Service");
        }
        _ => {}
    }

    let claims = if obstacle.is_some() { &[] } else { claims };
    for wanted in claims
        .iter()
        .flat_map(|claim| objects::slices(parent, claim))
    {
        let name = wanted.name_any();
        let Some(found) = stale
            .extract_if(.., |slice| slice.name_any() == name)
            .next()
        else {
            if slices.get_opt(&name).await?.is_some() {
                obstacle = Some(format!("EndpointSlice {}/{name}", parent.namespace));
            } else {
                slices.create(&PostParams::default(), &wanted).await?;
            }
            continue;
        };
        let mut updated = EndpointSlice {
            metadata: found.metadata.clone(),
            ..wanted
        };
        updated
            .labels_mut()
            .extend(wanted.metadata.labels.into_iter().flatten());
        if updated != found {
            slices
                .replace(&name, &PostParams::default(), &updated)
                .await?;
        }
    }
    for slice in stale {
        delete(&slices, &slice).await?;
    }
    Ok(obstacle)
}

async fn delete<K>(api: &Api<K>, object: &K) -> kube::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let preconditions = Preconditions {
        uid: object.uid(),
        resource_version: object.resource_version(),
    };
    let name = object.name_any();
    api.delete(&name, &DeleteParams::default().preconditions(preconditions))
        .await?;
    tracing::info!(kind = %K::kind(&()), namespace = object.namespace(), name, "removed what no dns-name needs");
    Ok(())
}
