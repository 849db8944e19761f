//! What the kernel should hold, worked out in three pure steps with no I/O.
//!
//! [`catalog`] indexes the objects, [`plan`] decides one Service's frontends and backends, and
//! [`datapath`] renders that plan as kernel entries.

pub mod catalog;
pub mod datapath;
pub mod plan;
