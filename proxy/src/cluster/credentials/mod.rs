//! Where the API server is and who portway is to it. Everything here can be read again.

mod exec;
mod kubeconfig;
mod token;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use http::{HeaderValue, Uri};
use kube::{Config, config::AuthInfo};

use self::kubeconfig::CurrentContext;
pub(super) use self::token::FiledToken;
use super::transport::TransportSettings;

/// How often files are read again while the server takes what was in them.
const FILE_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) struct CredentialSource {
    store: CredentialStore,
    /// Overrides the server's address.
    master: Option<Uri>,
}

/// Chosen once, so that a file that is missing for a moment does not make portway anonymous.
#[derive(Clone)]
enum CredentialStore {
    Kubeconfig(PathBuf),
    Pod,
    Nowhere,
}

pub(super) struct Credentials {
    pub transport: TransportSettings,
    pub bearer: Option<HeaderValue>,
    pub filed_token: Option<FiledToken>,
    /// What is left to kube: impersonation, a password, and an `auth-provider`.
    pub user: AuthInfo,
    pub namespace: Option<String>,
    /// `None` if they serve until they are refused.
    pub lifetime: Option<Duration>,
}

impl CredentialSource {
    pub fn choose(kubeconfig: Option<PathBuf>, master: Option<&str>) -> Result<Self> {
        let master = master.map(|url| server_url(url, "https").context("cannot use --master"));
        let master = master.transpose()?;
        let store = match kubeconfig {
            Some(path) => CredentialStore::Kubeconfig(path),
            None => match Config::incluster() {
                Ok(_) => CredentialStore::Pod,
                Err(error) if master.is_some() => {
                    tracing::warn!(
                        "no --kubeconfig and not in a pod ({error}); connecting without credentials"
                    );
                    CredentialStore::Nowhere
                }
                Err(error) => return Err(error).context(
                    "not running in a pod; pass --kubeconfig, or --manifests to run without a cluster",
                ),
            },
        };
        Ok(Self { store, master })
    }

    pub fn name(&self) -> String {
        match &self.store {
            CredentialStore::Kubeconfig(path) => format!("the kubeconfig {}", path.display()),
            CredentialStore::Pod => "the pod's service account".to_owned(),
            CredentialStore::Nowhere => "--master without a --kubeconfig".to_owned(),
        }
    }

    /// `filed_token` is that of the last reading.
    pub async fn read(&self, filed_token: Option<FiledToken>) -> Result<Credentials> {
        let source = self.clone();
        let files = tokio::task::spawn_blocking(move || source.read_files(filed_token));
        let (mut credentials, plugin) = files.await??;
        if let Some(plugin) = plugin {
            let issued = plugin.run(exec::TIMEOUT).await?;
            credentials.bearer = issued.bearer;
            credentials.lifetime = issued.lifetime;
            let identity = &mut credentials.transport.identity;
            *identity = issued.identity.or(identity.take());
        }
        Ok(credentials)
    }

    fn read_files(
        &self,
        filed_token: Option<FiledToken>,
    ) -> Result<(Credentials, Option<exec::ExecPlugin>)> {
        let mut current = match &self.store {
            CredentialStore::Kubeconfig(path) => CurrentContext::from_file(path)?,
            CredentialStore::Pod => CurrentContext::from_pod()?,
            CredentialStore::Nowhere => CurrentContext::default(),
        };
        let server = current.settle_server(self.master.as_ref())?;
        let transport = current.transport(server)?;
        let (bearer, filed_token) = token::read(&mut current.user, filed_token)?;
        let mut user = current.user;
        let has_provider = user.auth_provider.is_some();
        let has_other = bearer.is_some() || has_provider || user.password.is_some();
        let plugin = user.exec.take().filter(|_| !has_other);
        let plugin = plugin.map(|config| exec::ExecPlugin::new(config, &current.cluster));
        let credentials = Credentials {
            transport,
            bearer,
            filed_token,
            user,
            namespace: current.namespace,
            // kube renews a provider's token.
            lifetime: (!has_provider).then_some(FILE_LIFETIME),
        };
        Ok((credentials, plugin.transpose()?))
    }
}

/// `scheme` is for an address that has none.
fn server_url(text: &str, scheme: &str) -> Result<Uri> {
    let whole = match text.contains("://") {
        true => text.trim().to_owned(),
        false => format!("{scheme}://{}", text.trim()),
    };
    let remedy = "expected a URL such as https://192.0.2.1:6443";
    let Ok(url) = whole.parse::<Uri>() else {
        bail!("the server's address is {text:?}; {remedy}");
    };
    ensure!(
        matches!(url.scheme_str(), Some("http" | "https"))
            && super::transport::host_and_port(&url).is_some(),
        "the server's address is {text:?}; {remedy}"
    );
    Ok(url)
}
