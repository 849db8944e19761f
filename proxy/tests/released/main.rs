//! Every public item of this crate as it was released in commit 7af6423.
//!
//! The test is that this compiles: it stops compiling when a released item is removed or changed.
//! Never edit the list to make a change pass. Re-export what moved, and leave a deprecated shim
//! for what was deleted.

#![allow(deprecated, dead_code, unused_imports, unused_qualifications)]
#![allow(clippy::type_complexity, clippy::too_many_arguments)]

#[macro_use]
#[path = "../../../ipvs/tests/released/macros.rs"]
mod macros;

mod catalog;
mod cli;
mod commands;
mod config;
mod control;
mod controller;
mod daemon;
mod doctor;
mod events;
mod host;
mod http;
mod inspect;
mod kernel;
mod logging;
mod model;
mod plan;
mod probe;
mod reconciler;
mod resolver;
mod source;
mod takeover;
mod telemetry;

use macros::any;
