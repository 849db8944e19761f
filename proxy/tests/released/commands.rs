//! `portway::commands` as released.

use std::fmt::Debug;
use std::process::ExitCode;

use clap_complete::Shell;
use portway::cli::{CleanupArgs, Cli, ExplainArgs, Format, PlanArgs, StatusArgs};
use portway::commands::{
    Exit, cleanup, completions, doctor, explain, leftovers, man, plan, run, status,
};
use portway::config::Config;

enums! {
    Exit { Success, Failure, Usage, Problem, NotFound }
}

implements! {
    ExitCode: From<Exit>;
    Exit: Copy, Debug, Eq, Send, Sync;
}

functions! {
    async fn cleanup(arguments: &CleanupArgs, config: &Config) -> anyhow::Result<()>;
    fn run(cli: &Cli, config: Config) -> anyhow::Result<Exit>;
    async fn doctor(format: &Format, cli: &Cli) -> anyhow::Result<Exit>;
    async fn explain(arguments: &ExplainArgs, config: Config) -> anyhow::Result<Exit>;
    async fn leftovers(config: &Config) -> anyhow::Result<()>;
    fn completions(shell: Shell) -> std::io::Result<()>;
    fn man() -> std::io::Result<()>;
    async fn plan(arguments: &PlanArgs, cli: &Cli) -> anyhow::Result<Exit>;
    async fn status(arguments: &StatusArgs) -> anyhow::Result<Exit>;
}
