//! `portway::cli` as released.

use std::fmt::Debug;
use std::net::IpAddr;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use portway::cli::{
    CleanupArgs, Cli, Command, ExplainArgs, Files, Format, Output, PlanArgs, StatusArgs,
};
use portway::config::{Config, Flags, Logging};
use portway::inspect::{Selector, Source, Target};

structs! {
    StatusArgs { selector: Option<Selector>, watch: bool, format: Format }
    ExplainArgs { target: Target, from: Option<Source>, files: Files, format: Format }
    PlanArgs { diff: bool, files: Files, format: Format }
    Files { paths: Vec<PathBuf>, node_ips: Vec<IpAddr> }
    Format { output: Output }
    CleanupArgs { dry_run: bool, after_kube_proxy: bool }
}

public_fields! {
    Cli { init_only: bool, write_config_to: Option<PathBuf> }
}

enums! {
    Command { Status(StatusArgs), Explain(ExplainArgs), Doctor(Format), Plan(PlanArgs),
        Cleanup(CleanupArgs), Leftovers, Controller(portway::controller::Args),
        Completions { shell: Shell }, Man }
    Output { Table, Json }
}

implements! {
    Cli: clap::Args, CommandFactory, Debug, FromArgMatches, Parser, Send, Sync;
    Command: Clone, Debug, FromArgMatches, Subcommand, Send, Sync;
    StatusArgs: clap::Args, Clone, Debug, FromArgMatches, Send, Sync;
    ExplainArgs: clap::Args, Clone, Debug, FromArgMatches, Send, Sync;
    PlanArgs: clap::Args, Clone, Debug, FromArgMatches, Send, Sync;
    Files: clap::Args, Clone, Debug, FromArgMatches, Send, Sync;
    Format: clap::Args, Clone, Debug, FromArgMatches, Send, Sync;
    Output: Copy, Debug, Default, Eq, ValueEnum, Send, Sync;
    CleanupArgs: clap::Args, Clone, Debug, Default, FromArgMatches, Send, Sync;
}

functions! {
    fn Cli::from_env() -> Cli;
    fn Cli::command(this: &Cli) -> Option<Command>;
    fn Cli::config(this: &Cli) -> Result<Config, portway::config::Error>;
    fn Cli::config_over(this: &Cli, base: Flags) -> Result<Config, portway::config::Error>;
    fn Cli::flags_of(arguments: &[String]) -> Result<Flags, clap::Error>;
    fn Cli::logging(this: &Cli) -> Logging;
    fn Cli::is_question(this: &Cli) -> bool;
}
