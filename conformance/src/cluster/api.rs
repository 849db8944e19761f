//! An administrator's client that speaks plain JSON.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::TryFutureExt;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
    PostParams,
};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::Request;
use serde_json::{Value, json};

use super::control_plane::{ADMIN_TOKEN, kubeconfig};
use crate::support::wait::{answer, block_on, eventually, within};

const RBAC_KINDS: [&str; 5] = [
    "ServiceAccount",
    "ClusterRole",
    "ClusterRoleBinding",
    "Role",
    "RoleBinding",
];

/// Methods that take an `object` read its `apiVersion`, `kind`, namespace and name.
#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    /// Where the server listens, seen from the lab's own namespace.
    pub address: SocketAddr,
    /// The certificate that signed the server's.
    pub authority: PathBuf,
}

impl Api {
    /// Waits for a server that may still be starting.
    pub fn connect(address: SocketAddr, authority: &Path) -> Result<Self> {
        let config: Kubeconfig =
            serde_json::from_value(kubeconfig(address, authority, ADMIN_TOKEN))?;
        let client = block_on(async {
            let config =
                kube::Config::from_custom_kubeconfig(config, &KubeConfigOptions::default()).await?;
            anyhow::Ok(kube::Client::try_from(config)?)
        })?;
        let api = Self {
            client,
            address,
            authority: authority.to_owned(),
        };
        within(Duration::from_secs(300), || {
            let request = Request::new("").get("readyz", &Default::default())?;
            answer(api.client.request_text(request))
        })
        .context("the API server should become ready")?;
        Ok(api)
    }

    /// For requests that the methods here are too slow for.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// Creates the accounts that proxies run as, with the rights that `deploy` gives and no more.
    pub fn grant_rights(&self, deploy: &Path) -> Result<()> {
        for entry in
            fs::read_dir(deploy).with_context(|| format!("reading {}", deploy.display()))?
        {
            let path = entry?.path();
            if path
                .extension()
                .is_some_and(|extension| extension == "yaml")
            {
                let objects = parse_yaml(&fs::read_to_string(&path)?)
                    .with_context(|| path.display().to_string())?;
                for object in objects
                    .iter()
                    .filter(|object| RBAC_KINDS.iter().any(|kind| object["kind"] == *kind))
                {
                    self.apply(object)?;
                }
            }
        }
        let account = json!({ "name": "kube-proxy", "namespace": "kube-system" });
        self.apply(&json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": account }))?;
        self.apply(&json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding",
            "metadata": { "name": "lab:kube-proxy" },
            "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "system:node-proxier" },
            "subjects": [{ "kind": "ServiceAccount", "name": "kube-proxy", "namespace": "kube-system" }],
        }))?;
        Ok(())
    }

    /// A token for a ServiceAccount of `kube-system`.
    pub fn token(&self, account: &str) -> Result<String> {
        let body = json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": { "expirationSeconds": 86_400 } });
        let request = Request::new("/api/v1/namespaces/kube-system/serviceaccounts")
            .create_subresource(
                "token",
                account,
                &PostParams::default(),
                serde_json::to_vec(&body)?,
            )?;
        let issued: Value = answer(self.client.request(request))
            .with_context(|| format!("getting a token for {account}"))?;
        Ok(issued["status"]["token"]
            .as_str()
            .context("no token")?
            .to_owned())
    }

    fn collection(&self, object: &Value) -> Result<kube::Api<DynamicObject>> {
        let api_version = object["apiVersion"].as_str().context("no apiVersion")?;
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(
            group,
            version,
            object["kind"].as_str().context("no kind")?,
        ));
        Ok(match object["metadata"]["namespace"].as_str() {
            Some(namespace) => {
                kube::Api::namespaced_with(self.client.clone(), namespace, &resource)
            }
            None => kube::Api::all_with(self.client.clone(), &resource),
        })
    }

    fn call<T>(
        &self,
        verb: &str,
        object: &Value,
        call: impl AsyncFnOnce(kube::Api<DynamicObject>, &str) -> kube::Result<T>,
    ) -> Result<T> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let in_brief = |error| match error {
            kube::Error::Api(status) => anyhow::anyhow!(status.message),
            other => other.into(),
        };
        answer(call(self.collection(object)?, name).map_err(in_brief))
            .with_context(|| format!("{verb} {} {name}", object["kind"]))
    }

    /// Creates or updates; fields that an earlier call gave and this one omits are removed.
    pub fn apply(&self, object: &Value) -> Result<Value> {
        let params = PatchParams::apply("lab").force();
        let stored = self.call("applying", object, async |api, name| {
            api.patch(name, &params, &Patch::Apply(object)).await
        })?;
        Ok(serde_json::to_value(stored)?)
    }

    /// A JSON merge patch.
    pub fn patch(&self, object: &Value, patch: Value) -> Result<Value> {
        let stored = self.call("patching", object, async |api, name| {
            api.patch(name, &PatchParams::default(), &Patch::Merge(patch))
                .await
        })?;
        Ok(serde_json::to_value(stored)?)
    }

    /// Merges `status` into the object's.
    pub fn set_status(&self, object: &Value, status: Value) -> Result<Value> {
        let patch = Patch::Merge(json!({ "status": status }));
        let stored = self.call("setting the status of", object, async |api, name| {
            api.patch_status(name, &PatchParams::default(), &patch)
                .await
        })?;
        Ok(serde_json::to_value(stored)?)
    }

    pub fn get(&self, object: &Value) -> Result<Option<Value>> {
        let stored = self.call("getting", object, async |api, name| api.get_opt(name).await)?;
        Ok(stored.map(serde_json::to_value).transpose()?)
    }

    pub fn list(&self, api_version: &str, kind: &str, namespace: &str) -> Result<Vec<Value>> {
        let like = json!({ "apiVersion": api_version, "kind": kind, "metadata": { "namespace": namespace } });
        let list = self.call("listing", &like, async |api, _| {
            api.list(&ListParams::default()).await
        })?;
        let with_type = |item| {
            let mut item = serde_json::to_value(item)?;
            (item["apiVersion"], item["kind"]) = (api_version.into(), kind.into());
            Ok(item)
        };
        list.items.into_iter().map(with_type).collect()
    }

    /// Deletes with no grace period. An object that is gone already is fine.
    pub fn delete(&self, object: &Value) -> Result<()> {
        self.call("deleting", object, async |api, name| {
            match api
                .delete(name, &DeleteParams::default().grace_period(0))
                .await
            {
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
                result => result.map(drop),
            }
        })
    }

    /// Deletes, overriding finalizers, and waits until the object is gone.
    pub fn purge(&self, object: &Value) -> Result<()> {
        eventually(|| {
            self.delete(object)?;
            if self.get(object)?.is_some() {
                // A CRD's finalizer deletes its objects, which would otherwise stay in etcd.
                if object["kind"] != "CustomResourceDefinition" {
                    self.patch(object, json!({ "metadata": { "finalizers": null } }))?;
                }
                anyhow::bail!("{} is still there", object["metadata"]["name"]);
            }
            Ok(())
        })
    }
}

/// The objects in a file of several YAML documents.
pub fn parse_yaml(text: &str) -> Result<Vec<Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(text)?;
    Ok(documents.into_iter().filter(Value::is_object).collect())
}
