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
const STOP_PATIENCE: Duration = Duration::from_secs(10);
/// How long a companion waits for a kube-proxy to appear before it lets Services go anyway.
const APPEAR_PATIENCE: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(300);

/// What the proxy must allow for on account of kube-proxy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KubeProxyState {
    /// Its rules are in the kernel and will be removed. Until then they turn some Services away.
    pub has_leftovers: bool,
    /// The virtual servers among those, which may be adopted.
    pub fronts: Arc<HashSet<Socket>>,
    /// If it may be running: the ranges in which its IPVS mode spares our virtual servers.
    pub excluded: Option<Vec<IpNet>>,
    /// It may not yet serve the Services that an earlier portway did.
    pub starting: bool,
}

pub struct CoexistingKubeProxy {
    news: watch::Receiver<KubeProxyState>,
    situation: KubeProxyState,
    /// The last situation under which every Service was written.
    programmed: watch::Sender<Option<KubeProxyState>>,
}

impl CoexistingKubeProxy {
    /// Before a takeover, this waits for a running kube-proxy to stop.
    pub async fn meet(config: &Config, path: DataPath) -> Self {
        let (programmed, acknowledged) = watch::channel(None);
        let mut task = Task {
            config: config.clone(),
            path,
            situation: watch::Sender::default(),
        };
        let mut news = task.situation.subscribe();
        if !config.takes_over() {
            task.situation.send_modify(|it| {
                it.excluded = Some(config.excluded_cidrs.clone());
                it.starting = true;
            });
            task.look().await;
            tokio::spawn(task.accompany());
        } else if task.prepare().await {
            tokio::spawn(task.take_over(acknowledged));
        }
        let situation = news.borrow_and_update().clone();
        Self {
            news,
            situation,
            programmed,
        }
    }

    /// For a node that never had kube-proxy.
    #[cfg(test)]
    pub(crate) fn absent() -> Self {
        Self {
            news: watch::Sender::default().subscribe(),
            situation: KubeProxyState::default(),
            programmed: watch::Sender::default(),
        }
    }

    pub fn situation(&self) -> &KubeProxyState {
        &self.situation
    }

    /// Resolves when the situation has changed. Safe to cancel.
    pub async fn changed(&mut self) {
        if self.news.changed().await.is_err() {
            return std::future::pending().await;
        }
        self.situation = self.news.borrow_and_update().clone();
    }

    /// Every Service is in the kernel, as the current situation requires.
    pub fn all_programmed(&self) {
        if self.situation.has_leftovers {
            self.programmed.send_replace(Some(self.situation.clone()));
        }
    }
}

struct Task {
    config: Config,
    path: DataPath,
    situation: watch::Sender<KubeProxyState>,
}

impl Task {
    fn update(&self, change: impl FnOnce(&mut KubeProxyState)) {
        self.situation.send_if_modified(|situation| {
            let before = situation.clone();
            change(situation);
            *situation != before
        });
    }

    /// Keeps what is known while kube-proxy does not answer, as during its restart.
    /// Returns whether it did.
    async fn look(&self) -> bool {
        let Some(found) = KubeProxy::find_answering(&self.config).await else {
            return false;
        };
        let starting = self.situation.borrow().starting;
        let starting = starting && !found.has_synced().await;
        let excluded = found.excluded_cidrs().await;
        self.update(|it| {
            it.starting = starting;
            it.excluded = excluded.or(it.excluded.take());
        });
        true
    }

    async fn accompany(self) {
        let mut last_seen = Instant::now();
        while self.path == DataPath::Ipvs || self.situation.borrow().starting {
            let starting = self.situation.borrow().starting;
            sleep(if starting { QUICK_POLL } else { WATCH_POLL }).await;
            if self.look().await {
                last_seen = Instant::now();
            }
            self.update(|it| it.starting &= last_seen.elapsed() < APPEAR_PATIENCE);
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
            let exists = portway_nft::Table::open(TABLE).and_then(|mut it| it.exists());
            let bounded = exists.unwrap_or(true) || !self.config.manifests.is_empty();
            let limit = if bounded {
                timer("STOP_PATIENCE", STOP_PATIENCE)
            } else {
                Duration::MAX
            };
            if (tokio::time::timeout(limit, self.until_stopped()).await).is_err() {
                warn!("{running} has not stopped; serving every Service ahead of its rules");
                self.update(|it| it.excluded = Some(Vec::new()));
            }
            survey = Leftovers::survey().await;
        }
        let frontends = survey.map(|it| it.frontends()).unwrap_or_default();
        self.update(|it| (it.has_leftovers, it.fronts) = (true, frontends.into()));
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
            self.update(|it| it.excluded = None);
            let situation = Some(self.situation.borrow().clone());
            if programmed.wait_for(|it| *it == situation).await.is_err() {
                return;
            }
            if let Some(running) = KubeProxy::find(&self.config).await {
                warn!("{running} is running, so nothing of it is removed");
                self.update(|it| it.excluded = Some(Vec::new()));
                continue;
            }
            match Leftovers::remove(self.path, self.config.drain_timeout).await {
                Ok(removed) => {
                    info!("took over from kube-proxy; removed {}", removed.join(", "));
                    return self.update(|it| *it = KubeProxyState::default());
                }
                Err(error) => {
                    warn!("cannot remove all that kube-proxy left; will retry: {error:#}")
                }
            }
            sleep(retry.advance()).await;
        }
    }
}
