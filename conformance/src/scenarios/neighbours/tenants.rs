//! The pods and the two NetworkPolicies that each policy engine is asked to enforce.

use super::trial::{Trial, Twins};
use crate::scenarios::prelude::*;

/// Pods on node A, whose links are named with a prefix and `client`, `server` and so on.
pub struct Tenants<'a> {
    pub client: Host,
    /// Admits only `client`.
    pub server: Backend,
    /// May send only to `dns`.
    pub confined: Host,
    pub dns: Backend,
    pub stranger: Host,
    outside: Host,
    remote: Backend,
    pub guarded: Twins<'a>,
    names: Twins<'a>,
    elsewhere: Twins<'a>,
}

impl<'a> Tenants<'a> {
    pub fn new(t: &Trial<'a>, prefix: &str) -> Result<Self> {
        let pod = |name: &str| t.routed_pod(&format!("{prefix}{name}"));
        let server = pod("server")?.serve("server", 8080)?;
        let (dns, remote) = (pod("dns")?.serve("dns", 53)?, t.backend(B, "remote")?);
        Ok(Self {
            guarded: t.web("guarded", &server)?,
            names: t.twins("dns", (Udp, 53), &dns, ServiceSpec::exposed)?,
            elsewhere: t.twins("elsewhere", (Tcp, 80), &remote, |spec| spec)?,
            client: pod("client")?,
            confined: pod("confined")?,
            stranger: pod("other")?,
            outside: t.outside()?,
            server,
            dns,
            remote,
        })
    }

    /// What the policies allow works, and the rest fails as `is_denied` requires.
    pub fn policies_hold(
        &self,
        is_denied: impl Fn(&Host, &Frontend) -> Result<()> + Sync,
    ) -> Result<()> {
        let (guarded, elsewhere) = (self.guarded.everywhere(), self.elsewhere.internal());
        self.client.reaches(&guarded, &[&self.server])?;
        self.stranger.reaches(&elsewhere, &[&self.remote])?;
        let denials = [
            (&self.stranger, &guarded),
            (&self.outside, &self.guarded.external()),
            (&self.confined, &elsewhere),
        ];
        in_parallel(denials, |(client, frontend)| is_denied(client, frontend))?;
        self.confined
            .reaches(&self.names.everywhere(), &[&self.dns])
            .map(drop)
    }
}
