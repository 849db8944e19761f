//! The subcommands that do one thing and exit.

mod cleanup;
mod exit;
mod leftovers;
mod manuals;
mod output;
mod plan;

pub use cleanup::cleanup;
pub use exit::Exit;
pub use leftovers::leftovers;
pub use manuals::{completions, man};
pub use plan::plan;
