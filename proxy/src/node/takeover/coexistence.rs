//! Follows the kube-proxy on this node, and removes what it left once that is safe.

use std::{collections::HashSet, sync::Arc, time::Duration};

use ipnet::IpNet;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::{info, warn};

use super::{KubeProxy, Leftovers};
use crate::{
    config::Config,
    model::{DataPath, Socket},
    node::kernel::TABLE,
    support::{Backoff, timer},
};

const QUICK_POLL: Duration = Duration::from_millis(400);
const WATCH_POLL: Duration = Duration::from_secs(2);
/// How long rules that already carry traffic may go stale while kube-proxy stops.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a companion waits for a kube-proxy to appear before it lets Services go anyway.
const APPEAR_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(300);

/// What the proxy must allow for on account of kube-proxy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KubeProxyState {
    /// Its rules are in the kernel and will be removed. Until then they turn some Services away.
    pub has_leftovers: bool,
    /// The frontends of the virtual servers among those, which may be adopted.
    pub fronts: Arc<HashSet<Socket>>,
    /// If it may be running: the ranges in which its IPVS mode leaves our virtual servers alone.
    pub excluded: Option<Vec<IpNet>>,
    /// It may not yet serve the Services that an earlier portway did.
    pub starting: bool,
}

pub struct CoexistingKubeProxy {
    updates: watch::Receiver<KubeProxyState>,
    state: KubeProxyState,
    /// The last state under which every Service was written.
    programmed: watch::Sender<Option<KubeProxyState>>,
}

impl CoexistingKubeProxy {
    /// Before a takeover, this waits for a running kube-proxy to stop.
    pub async fn meet(config: &Config, path: DataPath) -> Self {
        let (programmed, acknowledged) = watch::channel(None);
        let mut task = Task {
            config: config.clone(),
            path,
            state: watch::Sender::default(),
        };
        let mut updates = task.state.subscribe();
        if !config.takes_over() {
            task.state.send_modify(|state| {
                state.excluded = Some(config.excluded_cidrs.clone());
                state.starting = true;
            });
            task.look().await;
            tokio::spawn(task.accompany());
        } else if task.prepare().await {
            tokio::spawn(task.take_over(acknowledged));
        }
        let state = updates.borrow_and_update().clone();
        Self {
            updates,
            state,
            programmed,
        }
    }

    /// For a node that never had kube-proxy.
    #[cfg(test)]
    pub(crate) fn absent() -> Self {
        Self {
            updates: watch::Sender::default().subscribe(),
            state: KubeProxyState::default(),
            programmed: watch::Sender::default(),
        }
    }

    /// What is known of kube-proxy now.
    pub fn situation(&self) -> &KubeProxyState {
        &self.state
    }

    /// Resolves when the state has changed. Safe to cancel.
    pub async fn changed(&mut self) {
        if self.updates.changed().await.is_err() {
            return std::future::pending().await;
        }
        self.state = self.updates.borrow_and_update().clone();
    }

    /// Every Service is in the kernel, as the current state requires.
    pub fn all_programmed(&self) {
        if self.state.has_leftovers {
            self.programmed.send_replace(Some(self.state.clone()));
        }
    }
}

struct Task {
    config: Config,
    path: DataPath,
    state: watch::Sender<KubeProxyState>,
}

impl Task {
    fn update(&self, change: impl FnOnce(&mut KubeProxyState)) {
        self.state.send_if_modified(|state| {
            let before = state.clone();
            change(state);
            *state != before
        });
    }

    /// Keeps what is known while kube-proxy does not answer, as during its restart.
    /// Returns whether it did.
    async fn look(&self) -> bool {
        let Some(found) = KubeProxy::find_answering(&self.config).await else {
            return false;
        };
        let starting = self.state.borrow().starting;
        let starting = starting && !found.has_synced().await;
        let excluded = found.excluded_cidrs().await;
        self.update(|state| {
            state.starting = starting;
            state.excluded = excluded.or(state.excluded.take());
        });
        true
    }

    async fn accompany(self) {
        let mut last_seen = Instant::now();
        while self.path == DataPath::Ipvs || self.state.borrow().starting {
            let starting = self.state.borrow().starting;
            sleep(if starting { QUICK_POLL } else { WATCH_POLL }).await;
            if self.look().await {
                last_seen = Instant::now();
            }
            self.update(|state| state.starting &= last_seen.elapsed() < APPEAR_TIMEOUT);
        }
    }

    /// Returns whether there is anything to take over.
    async fn prepare(&mut self) -> bool {
        // Anyone can listen on kube-proxy's ports, but only root can have written its rules.
        let mut survey = Leftovers::survey().await;
        if survey.as_ref().is_ok_and(Leftovers::is_empty) {
            return false;
        }
        if let Some(running) = KubeProxy::find(&self.config).await {
            warn!(
                "{running} is still running, so nothing of it is removed; waiting for it to stop. To run beside it, pass --companion"
            );
            // Neither an earlier run's rules nor a file's VIP can wait for ever.
            let exists = portway_nft::Table::open(TABLE).and_then(|mut table| table.exists());
            let bounded = exists.unwrap_or(true) || !self.config.manifests.is_empty();
            let limit = if bounded {
                timer("STOP_TIMEOUT", STOP_TIMEOUT)
            } else {
                Duration::MAX
            };
            if (tokio::time::timeout(limit, self.until_stopped()).await).is_err() {
                warn!("{running} has not stopped; serving every Service ahead of its rules");
                self.update(|state| state.excluded = Some(Vec::new()));
            }
            survey = Leftovers::survey().await;
        }
        let frontends = survey
            .map(|leftovers| leftovers.frontends())
            .unwrap_or_default();
        self.update(|state| (state.has_leftovers, state.fronts) = (true, frontends.into()));
        true
    }

    async fn until_stopped(&self) {
        while KubeProxy::find(&self.config).await.is_some() {
            sleep(QUICK_POLL).await;
        }
    }

    async fn take_over(self, mut programmed: watch::Receiver<Option<KubeProxyState>>) {
        let mut retry = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
        loop {
            self.until_stopped().await;
            self.update(|state| state.excluded = None);
            let state = Some(self.state.borrow().clone());
            if programmed
                .wait_for(|written| *written == state)
                .await
                .is_err()
            {
                return;
            }
            if let Some(running) = KubeProxy::find(&self.config).await {
                warn!("{running} is running, so nothing of it is removed");
                self.update(|state| state.excluded = Some(Vec::new()));
                continue;
            }
            match Leftovers::remove(self.path, self.config.drain_timeout).await {
                Ok(removed) => {
                    info!("took over from kube-proxy; removed {}", removed.join(", "));
                    return self.update(|state| *state = KubeProxyState::default());
                }
                Err(error) => {
                    warn!("cannot remove all that kube-proxy left; will retry: {error:#}")
                }
            }
            sleep(retry.advance()).await;
        }
    }
}
