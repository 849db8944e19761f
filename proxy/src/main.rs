//! The `portway` binary.

use std::process::ExitCode;

use portway::{
    cli::{Cli, Command},
    commands::{self, Exit},
    config::{self, Config},
    controller, daemon, logging,
};

fn main() -> ExitCode {
    let cli = Cli::from_env();
    let config = cli.config();
    let settings = (config.as_ref()).map_or_else(|_| cli.logging(), |config| config.logging);
    logging::init(&settings, cli.is_question());
    let outcome = match &cli.write_config_to {
        Some(path) => (config::write_defaults(path).map(|()| Exit::Success)).map_err(Into::into),
        None => (config.map_err(Into::into)).and_then(|config| run(&cli, config)),
    };
    let exit = outcome.unwrap_or_else(|error| {
        logging::fatal(settings.format, &error);
        Exit::Failure
    });
    exit.into()
}

fn run(cli: &Cli, config: Config) -> anyhow::Result<Exit> {
    // The reconciler runs on this thread, where a long kernel call delays no watch or probe.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        match cli.command() {
            None if cli.init_only => daemon::init_only(&config).await?,
            None => daemon::run(config).await?,
            Some(Command::Status(arguments)) => return commands::status(&arguments).await,
            Some(Command::Explain(arguments)) => {
                return commands::explain(&arguments, config).await;
            }
            Some(Command::Doctor(format)) => return commands::doctor(&format, cli).await,
            Some(Command::Plan(arguments)) => return commands::plan(&arguments, cli).await,
            Some(Command::Cleanup(arguments)) => commands::cleanup(&arguments, &config).await?,
            Some(Command::Leftovers) => commands::leftovers(&config).await?,
            Some(Command::Controller(arguments)) => controller::run(arguments, config).await?,
            Some(Command::Completions { shell }) => commands::completions(shell)?,
            Some(Command::Man) => commands::man()?,
        }
        Ok(Exit::Success)
    });
    runtime.shutdown_background();
    outcome
}
