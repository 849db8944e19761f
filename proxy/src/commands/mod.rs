//! The subcommands that do one thing and exit.

mod cleanup;
mod output;
mod plan;

pub use cleanup::cleanup;
pub use plan::plan;
