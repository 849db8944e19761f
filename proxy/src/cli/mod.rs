//! The command line: its arguments, and the subcommands that they select.

mod arguments;
pub mod commands;

pub use self::arguments::*;
