//! `portway leftovers`: previews a takeover.

use super::output;
use crate::{
    config::Config,
    node::takeover::{KubeProxy, Leftovers},
};

pub async fn leftovers(config: &Config) -> anyhow::Result<()> {
    let found = Leftovers::survey().await?.describe();
    let mut text: String = (found.iter())
        .map(|thing| format!("a takeover would remove {thing}\n"))
        .collect();
    if found.is_empty() {
        text += "nothing of kube-proxy's is in this node's kernel\n";
    }
    if let Some(running) = KubeProxy::find(config).await {
        text += &format!("{running} is running; nothing is removed until it stops\n");
    }
    Ok(output::print(&text)?)
}
