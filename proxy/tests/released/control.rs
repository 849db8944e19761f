//! `portway::control` as released.

use std::fmt::{Debug, Display};

use portway::catalog::Catalog;
use portway::control::{Engine, Error, Explained, Queries, explain, proxy, serve, status};
use portway::inspect::explain::{Explanation, Question};
use portway::inspect::{ProxyView, Selector, ServiceView};
use portway::kernel::Linux;
use portway::reconciler::{Facts, Reconciler};
use tokio::sync::mpsc::Receiver;

aliases! {
    Queries = Receiver<Box<dyn FnOnce(&Catalog, &Reconciler<Linux>) + Send>>;
    Explained = (Explanation, Facts);
}

enums! {
    Error { NotRunning, NotRoot, Impostor(u32), Silent, Version(String), Broken(std::io::Error) }
}

implements! {
    Error: Debug, Display, std::error::Error, From<std::io::Error>, Send, Sync;
    Engine: Clone, Send, Sync;
}

functions! {
    async fn explain(question: Question) -> Result<(ProxyView, Explained), Error>;
    async fn proxy() -> Result<ProxyView, Error>;
    async fn status(selector: Option<Selector>) -> Result<(ProxyView, Vec<ServiceView>), Error>;
    fn Engine::channel() -> (Engine, Queries);
    async fn Engine::read[T: Send + 'static](this: &Engine,
        read: impl FnOnce(&Catalog, &Reconciler<Linux>) -> T + Send + 'static) -> anyhow::Result<T>;
    async fn serve(engine: Engine, describe: impl Fn() -> ProxyView + Send + Sync + 'static);
}
