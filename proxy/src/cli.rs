//! The command line. The flags that configure the proxy are listed in `config::settings`.

use std::{ffi::OsString, net::IpAddr, path::PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::config::{self, Config, Flags};

/// A Kubernetes service proxy on IPVS and nftables.
///
/// With no command, runs the proxy. It takes kube-proxy's flags and configuration file.
#[derive(Debug, Parser)]
#[command(name = "portway", version, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,

    /// Same as the cleanup command
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", value_parser = config::parse::boolean, value_name = "BOOL", hide_default_value = true)]
    cleanup: bool,

    /// Set the sysctls and timeouts, which takes full privileges, then exit
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", value_parser = config::parse::boolean, value_name = "BOOL", hide_default_value = true)]
    pub init_only: bool,

    /// Write a configuration file of default values, then exit
    #[arg(long, value_name = "FILE")]
    pub write_config_to: Option<PathBuf>,

    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Debug, Subcommand)]
pub enum Command {
    /// Print what would be programmed for some manifests; needs no privileges
    Plan(PlanArgs),
    /// Remove everything that portway put in this node's kernel, and nothing else
    Cleanup(CleanupArgs),
    /// List what kube-proxy has on this node, which a takeover would remove; changes nothing
    Leftovers,
    /// Publish dns-name annotations, and serve clusterset.local if asked to
    Controller(crate::controller::Args),
    /// Print a shell's completion script
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Print the manual page, portway(8)
    Man,
}

#[derive(Clone, Debug, Args)]
pub struct PlanArgs {
    /// A manifest, a folder of them, or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "PATH", required = true, num_args = 1..)]
    pub files: Vec<PathBuf>,

    /// How to print the plan
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    pub output: Output,

    /// The node's addresses, for NodePorts
    #[arg(long = "node-ip", value_name = "IP", value_delimiter = ',', value_parser = |text: &str| config::parse::ip(text.trim()))]
    pub node_ips: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Output {
    #[default]
    Table,
    Json,
}

#[derive(Clone, Debug, Default, Args)]
pub struct CleanupArgs {
    /// List what would be removed and change nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Wait until portway has stopped and kube-proxy has synced, then drain for --drain-timeout
    #[arg(long, conflicts_with = "dry_run")]
    pub after_kube_proxy: bool,
}

impl Cli {
    /// Parses the process's arguments, or exits with usage, help or the version.
    pub fn from_env() -> Self {
        Self::parse_from(std::env::args_os().map(respell))
    }

    /// `None` means: run the proxy.
    pub fn command(&self) -> Option<Command> {
        let cleanup = || {
            self.cleanup
                .then(|| Command::Cleanup(CleanupArgs::default()))
        };
        self.command.clone().or_else(cleanup)
    }

    /// Reads the configuration file, if any, and combines it with the flags.
    pub fn config(&self) -> Result<Config, config::Error> {
        let mut config = Config::load(&self.flags)?;
        if let Some(Command::Plan(plan)) = &self.command
            && !plan.node_ips.is_empty()
        {
            config.policy.node_ips.clone_from(&plan.node_ips);
        }
        Ok(config)
    }
}

/// Accepts what Kubernetes' flag parser does and clap does not: `--a_b` and `--version=raw`.
fn respell(argument: OsString) -> OsString {
    match argument.to_str() {
        Some("--version=raw" | "--version=true") => "--version".into(),
        Some(text) if text.starts_with("--") => {
            let (name, value) = text.split_at(text.find('=').unwrap_or(text.len()));
            (name.replace('_', "-") + value).into()
        }
        _ => argument,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cli(line: &str) -> Cli {
        let arguments = ["portway"].into_iter().chain(line.split(' '));
        Cli::try_parse_from(arguments.map(|argument| respell(argument.into()))).unwrap()
    }

    #[test]
    fn plan_takes_the_policy_flags_on_either_side() {
        let cli = cli(
            "--companion plan -f a b -f - --vip_cidrs=30.0.0.0/8=a-b --node-ip 10.0.0.1 -o json",
        );
        let policy = cli.config().unwrap().policy;
        assert_eq!(policy.role, crate::model::Role::Companion);
        assert_eq!(policy.vip_ranges[0].namespace.as_deref(), Some("a-b"));
        assert_eq!(policy.node_ips, [IpAddr::from([10, 0, 0, 1])]);
        let Some(Command::Plan(plan)) = cli.command() else {
            panic!("not plan")
        };
        assert_eq!((plan.files.len(), plan.output), (3, Output::Json));
    }

    #[test]
    fn cleanup_is_a_flag_too() {
        assert!(matches!(
            cli("--cleanup").command(),
            Some(Command::Cleanup(_))
        ));
        assert!(cli("--cleanup=false").command().is_none());
    }
}
