#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

mod element;
mod error;
mod layout;
mod monitor;
mod netlink;
#[doc(hidden)]
pub mod process;
mod program;
mod record;
pub mod rule;
mod script;
mod table;

pub use element::{Change, Element, Value};
pub use error::Error;
pub use layout::{Chain, Field, Layout, Rules, Set, SetKind};
pub use monitor::{Monitor, ignore_sender};
pub use record::Record;
pub use table::Table;

/// Making nfnetlink requests and reading their answers, for what lies outside the table.
pub mod wire {
    pub use crate::netlink::{Request, attributes, error_code, find, messages, text, transact};
}
