//! Credential plugins. kube would run one three times for each client, and wait for it for ever.

use std::{
    io::IsTerminal,
    process::{Output, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use http::HeaderValue;
use jiff::Timestamp;
use kube::config::{Cluster, ExecAuthCluster, ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;
use tokio::process::Command;

use super::token;
use crate::cluster::transport::{ClientIdentity, Pem};

pub(super) const TIMEOUT: Duration = Duration::from_secs(60);
/// Credentials are replaced this long before they expire, and no more often than this.
const MARGIN: Duration = Duration::from_secs(10);

pub(super) struct ExecPlugin {
    /// Without the arguments, which may hold secrets.
    name: String,
    command: Command,
    interactive: bool,
    install_hint: Option<String>,
}

pub(super) struct Issued {
    pub bearer: Option<HeaderValue>,
    pub identity: Option<ClientIdentity>,
    pub lifetime: Option<Duration>,
}

#[derive(Deserialize)]
struct ExecCredential {
    status: ExecStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecStatus {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

impl ExecPlugin {
    pub fn new(config: ExecConfig, cluster: &Cluster) -> Result<Self> {
        let program = (config.command).context("exec has no command; name the plugin in it")?;
        let interactive = config.interactive_mode != Some(ExecInteractiveMode::Never)
            && std::io::stdin().is_terminal();
        let mut spec = json!({ "interactive": interactive });
        if config.provide_cluster_info {
            spec["cluster"] = serde_json::to_value(ExecAuthCluster::try_from(cluster)?)?;
        }
        let request =
            json!({ "apiVersion": config.api_version, "kind": "ExecCredential", "spec": spec });
        let variables = config.env.iter().flatten();
        let mut command = Command::new(&program);
        command
            .args(config.args.iter().flatten())
            .envs(variables.filter_map(|entry| entry.get("name").zip(entry.get("value"))))
            .env("KUBERNETES_EXEC_INFO", request.to_string())
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        if !interactive {
            command.stdin(Stdio::null()).stderr(Stdio::piped());
        }
        Ok(Self {
            name: format!("the exec plugin {program}"),
            command,
            interactive,
            install_hint: config.install_hint,
        })
    }

    /// `timeout` does not apply while a person may be answering the plugin.
    pub async fn run(mut self, timeout: Duration) -> Result<Issued> {
        let name = self.name;
        let child = self.command.spawn().map_err(|error| {
            let hint = self.install_hint.as_deref();
            let remedy = hint.unwrap_or("install it where portway runs");
            anyhow!("cannot start {name} ({error}); {remedy}")
        })?;
        let output = match self.interactive {
            true => child.wait_with_output().await?,
            false => (tokio::time::timeout(timeout, child.wait_with_output()).await)
                .map_err(|_| anyhow!("{name} did not finish within {timeout:?}"))??,
        };
        read_answer(&name, &output)
    }
}

fn read_answer(name: &str, output: &Output) -> Result<Issued> {
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{name} failed with {}: {:.300}",
        output.status,
        complaint.trim().lines().last().unwrap_or_default()
    );
    // The parser's error would quote the secret.
    let ExecCredential { status } = serde_saphyr::from_slice(&output.stdout)
        .map_err(|_| anyhow!("{name} did not print an ExecCredential with a status"))?;
    let given = |field: Option<String>| field.filter(|text| !text.is_empty());
    let pem = |part, text: String| Pem {
        origin: format!("the {part} from {name}"),
        text: text.into(),
    };
    let pair = given(status.client_certificate_data).zip(given(status.client_key_data));
    let identity = pair.map(|(certificate, key)| ClientIdentity {
        certificate: pem("certificate", certificate),
        key: pem("key", key),
    });
    let origin = format!("the token from {name}");
    let bearer = given(status.token).map(|token| token::header(&token, &origin));
    ensure!(
        bearer.is_some() || identity.is_some(),
        "{name} printed neither a token nor a certificate with its key"
    );
    let lifetime = given(status.expiration_timestamp).map(|text| {
        let expiry: Timestamp = text.parse().with_context(|| {
            format!("{name} printed the expirationTimestamp {text:?}; expected an RFC 3339 time")
        })?;
        let left = Duration::try_from(expiry.duration_since(Timestamp::now()));
        anyhow::Ok(left.unwrap_or_default().saturating_sub(MARGIN).max(MARGIN))
    });
    Ok(Issued {
        bearer: bearer.transpose()?,
        identity,
        lifetime: lifetime.transpose()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn run(script: &str, timeout: Duration) -> Result<Issued> {
        let config = json!({
            "command": "sh", "args": ["-c", script], "interactiveMode": "Never",
            "env": [{"name": "TOKEN", "value": "secret"}],
        });
        let plugin = ExecPlugin::new(serde_json::from_value(config)?, &Cluster::default())?;
        plugin.run(timeout).await
    }

    #[tokio::test]
    async fn a_token_lasts_until_shortly_before_its_expiry() {
        let hour = Duration::from_secs(3600);
        for (expiry, lifetime) in [
            (Timestamp::now() + hour, hour / 2..=hour - MARGIN),
            (Timestamp::UNIX_EPOCH, MARGIN..=MARGIN),
        ] {
            let status = format!("token: $TOKEN, expirationTimestamp: '{expiry}'");
            let script = format!("echo \"status: {{{status}}}\"");
            let issued = run(&script, TIMEOUT).await.unwrap();
            assert_eq!(issued.bearer.unwrap(), "Bearer secret");
            assert!(lifetime.contains(&issued.lifetime.unwrap()));
        }
    }

    #[tokio::test]
    async fn a_failure_names_the_plugin_and_no_secret() {
        for (script, timeout, words) in [
            ("echo $TOKEN; echo denied >&2; exit 3", TIMEOUT, "3: denied"),
            ("echo $TOKEN", TIMEOUT, "did not print an ExecCredential"),
            ("echo 'status: {}'", TIMEOUT, "neither a token"),
            ("exec sleep 600", Duration::from_millis(50), "not finish"),
        ] {
            let message = format!("{:#}", run(script, timeout).await.err().unwrap());
            assert!(message.contains("the exec plugin sh"), "{message}");
            assert!(message.contains(words), "{message}");
            assert!(!message.contains("secret"), "{message}");
        }
    }
}
