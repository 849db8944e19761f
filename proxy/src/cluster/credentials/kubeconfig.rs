//! A kubeconfig's current cluster and user, taken as client-go takes them.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::Uri;
use kube::{
    Config,
    config::{AuthInfo, Cluster, Kubeconfig},
};
use secrecy::ExposeSecret;

use super::server_url;
use crate::cluster::transport::{ClientIdentity, Pem, ProxyUrl, TransportSettings};

#[derive(Default)]
pub(super) struct CurrentContext {
    pub cluster: Cluster,
    pub user: AuthInfo,
    pub namespace: Option<String>,
}

impl CurrentContext {
    /// Whatever the context does not lead to is empty, since `--master` may be all that is needed.
    pub fn from_file(path: &Path) -> Result<Self> {
        // The later lines of a syntax error quote the file, which holds secrets.
        let file = Kubeconfig::read_from(path)
            .map_err(|error| anyhow!("{}", error.to_string().lines().next().unwrap_or_default()))?;
        let Some(name) = file.current_context.filter(|name| !name.is_empty()) else {
            return Ok(Self::default());
        };
        let context = file.contexts.into_iter().find(|named| named.name == name);
        let context = context.and_then(|named| named.context).with_context(|| {
            format!("current-context is {name:?}; set it to the name of one of the contexts")
        })?;
        let cluster = (file.clusters.into_iter()).find(|named| named.name == context.cluster);
        let user =
            (file.auth_infos.into_iter()).find(|named| Some(&named.name) == context.user.as_ref());
        let mut current = Self {
            cluster: cluster.and_then(|named| named.cluster).unwrap_or_default(),
            user: user.and_then(|named| named.auth_info).unwrap_or_default(),
            namespace: context.namespace,
        };
        current.unset_empty_fields();
        Ok(current)
    }

    pub fn from_pod() -> Result<Self> {
        let config = Config::incluster()?;
        let cluster = Cluster {
            server: Some(config.cluster_url.to_string()),
            certificate_authority: (config.root_cert_file).map(|path| path.display().to_string()),
            ..Cluster::default()
        };
        Ok(Self {
            cluster,
            user: config.auth_info,
            namespace: Some(config.default_namespace),
        })
    }

    /// Go cannot tell an empty field from a missing one, so generated files have many.
    fn unset_empty_fields(&mut self) {
        let Self { cluster, user, .. } = self;
        for text in [
            &mut cluster.server,
            &mut cluster.certificate_authority_data,
            &mut cluster.proxy_url,
            &mut cluster.tls_server_name,
            &mut user.client_certificate_data,
            &mut user.username,
            &mut user.impersonate,
            &mut user.impersonate_uid,
        ] {
            text.take_if(|text| text.is_empty());
        }
        for secret in [
            &mut user.token,
            &mut user.password,
            &mut user.client_key_data,
        ] {
            secret.take_if(|secret| secret.expose_secret().is_empty());
        }
        for path in [
            &mut cluster.certificate_authority,
            &mut user.client_certificate,
            &mut user.client_key,
            &mut user.token_file,
        ] {
            // kube has turned an empty path into the kubeconfig's folder.
            path.take_if(|path| path.is_empty() || path.ends_with('/'));
        }
    }

    /// An address with no scheme means HTTPS if anything is said about TLS. Otherwise it means
    /// HTTP, and since nobody asked for that, no credentials are sent.
    pub fn settle_server(&mut self, master: Option<&Uri>) -> Result<Uri> {
        let Self { cluster, user, .. } = self;
        let mentions_tls = cluster.certificate_authority.is_some()
            || cluster.certificate_authority_data.is_some()
            || cluster.insecure_skip_tls_verify == Some(true)
            || user.client_certificate.is_some()
            || user.client_certificate_data.is_some();
        let url = match (master, &cluster.server) {
            (Some(master), _) => master.clone(),
            (None, Some(server)) if mentions_tls || server.contains("://") => {
                server_url(server, "https")?
            }
            (None, Some(server)) => {
                *user = AuthInfo::default();
                server_url(server, "http")?
            }
            (None, None) => bail!(
                "its current-context leads to no cluster with a server; add one, or pass --master"
            ),
        };
        cluster.server = Some(url.to_string());
        Ok(url)
    }

    pub fn transport(&self, server: Uri) -> Result<TransportSettings> {
        let Self { cluster, user, .. } = self;
        let certificate = pem(
            "client-certificate",
            user.client_certificate_data.as_deref(),
            user.client_certificate.as_deref(),
        )?;
        let identity = certificate.map(|certificate| {
            let data = (user.client_key_data.as_ref()).map(ExposeSecret::expose_secret);
            let key = pem("client-key", data, user.client_key.as_deref())?;
            let key =
                key.with_context(|| format!("{} has no key; add client-key", certificate.origin))?;
            anyhow::Ok(ClientIdentity { certificate, key })
        });
        Ok(TransportSettings {
            server,
            proxy: (cluster.proxy_url.as_deref().map(ProxyUrl::parse)).transpose()?,
            authority: pem(
                "certificate-authority",
                cluster.certificate_authority_data.as_deref(),
                cluster.certificate_authority.as_deref(),
            )?,
            insecure: cluster.insecure_skip_tls_verify == Some(true),
            server_name: cluster.tls_server_name.clone(),
            identity: identity.transpose()?,
        })
    }
}

/// The contents of the field `<field>-data`, or else of the file that `field` names.
fn pem(field: &str, data: Option<&str>, path: Option<&str>) -> Result<Option<Pem>> {
    let (origin, text) = match (data, path) {
        (Some(data), _) => {
            let text = STANDARD.decode(data.replace(['\r', '\n'], "")).ok();
            let text = text.with_context(|| {
                format!("{field}-data is not base64; give it what `base64 -w0 FILE` prints")
            })?;
            (format!("{field}-data"), text)
        }
        (None, Some(path)) => {
            let origin = format!("{field} {path}");
            let text = std::fs::read(path).with_context(|| format!("cannot read {origin}"))?;
            (origin, text)
        }
        (None, None) => return Ok(None),
    };
    Ok(Some(Pem { origin, text }))
}
