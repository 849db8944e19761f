//! `portway::probe` as released.

use portway::model::{ProbeTarget, Verdict};
use portway::probe::Prober;
use prometheus_client::registry::Registry;
use tokio::sync::mpsc::UnboundedSender;

implements! {
    Prober: Send, Sync;
}

functions! {
    fn Prober::new(results: UnboundedSender<(ProbeTarget, Verdict)>) -> Prober;
    fn Prober::register(this: &Prober, registry: &mut Registry);
    fn Prober::start(this: &mut Prober, target: ProbeTarget);
    fn Prober::stop(this: &mut Prober, target: &ProbeTarget);
}
