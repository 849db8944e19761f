//! A first question to the API server, for commands that should fail rather than retry.

use anyhow::{Context, bail};

use super::{
    describe,
    location::{NODES, SERVICES, SLICES},
    watch::{Refusal, explain},
};
use crate::cluster::Api;

impl Api {
    /// Whether the kinds that every cluster has can be listed.
    pub async fn check(&self) -> anyhow::Result<()> {
        let server = format!("the API server at {} port {}", self.server.0, self.server.1);
        for location in [SERVICES, SLICES, NODES] {
            let request = http::Request::get(format!("{}?limit=1", location.path()));
            let answer = self.client.request_text(request.body(Vec::new())?);
            let answer = tokio::time::timeout(self.timeouts.answer, answer).await;
            let Err(error) = (answer.ok()).with_context(|| format!("{server} does not answer"))?
            else {
                continue;
            };
            if let Some(rejection) = self.rejection() {
                bail!("cannot use {server}: {rejection}");
            }
            if let kube::Error::Api(status) = &error
                && let Some(refusal) = Refusal::of(Some(status.code))
            {
                bail!(explain(refusal, location));
            }
            bail!("cannot use {server}: {}", describe(&error));
        }
        Ok(())
    }
}
