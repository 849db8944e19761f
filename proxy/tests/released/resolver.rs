//! `portway::resolver` as released.

use std::net::IpAddr;

use portway::model::Name;
use portway::resolver::Resolver;
use tokio::sync::mpsc::UnboundedSender;

implements! {
    Resolver: Send, Sync;
}

functions! {
    fn Resolver::new(results: UnboundedSender<(Name, Vec<IpAddr>)>) -> Resolver;
    fn Resolver::start(this: &mut Resolver, name: Name);
    fn Resolver::stop(this: &mut Resolver, name: &Name);
}
