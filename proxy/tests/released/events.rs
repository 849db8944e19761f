//! `portway::events` as released.

use kube::Client;
use portway::events::Events;
use portway::model::{Service, ServiceKey, Warning};

implements! {
    Events: Clone, Send, Sync;
}

functions! {
    fn Events::new(client: Option<Client>, reporter: &str) -> Events;
    fn Events::report(this: &Events, service: &Service, warnings: &[Warning]);
    fn Events::forget(this: &Events, key: &ServiceKey);
}
