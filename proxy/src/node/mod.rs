//! All that reads or changes this node.
//!
//! [`kernel`] is the interface to it. [`reconciler`] alone writes portway's entries, [`host`] makes
//! the node-wide settings, and [`takeover`] deals with kube-proxy.

pub mod host;
pub mod kernel;
pub mod reconciler;
pub mod takeover;
