//! The `portway` binary.

use std::process::ExitCode;

use portway::{
    cli::{Cli, Command},
    commands, config, controller, daemon, logging,
};

fn main() -> ExitCode {
    match run(&Cli::from_env()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("portway: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: &Cli) -> anyhow::Result<()> {
    if let Some(path) = &cli.write_config_to {
        return Ok(config::write_defaults(path)?);
    }
    let config = cli.config()?;
    logging::init(&config.logging);
    // The reconciler runs on this thread, where a long kernel call delays no watch or probe.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        match cli.command() {
            None if cli.init_only => daemon::init_only(&config).await,
            None => daemon::run(config).await,
            Some(Command::Plan(arguments)) => commands::plan(&arguments, config),
            Some(Command::Cleanup(arguments)) => commands::cleanup(&arguments, &config).await,
            Some(Command::Leftovers) => commands::leftovers(&config).await,
            Some(Command::Controller(arguments)) => controller::run(arguments, config).await,
            Some(Command::Completions { shell }) => Ok(commands::completions(shell)?),
            Some(Command::Man) => Ok(commands::man()?),
        }
    });
    runtime.shutdown_background();
    outcome
}
