//! Turns the table of settings into command line flags.

use std::collections::{BTreeMap, BTreeSet};

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::{
    LogFormat, settings,
    settings::{Setting, Syntax},
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    /// The text of each flag that was given, by its setting's name.
    pub(super) given: BTreeMap<&'static str, Vec<String>>,
    /// Those that count even beside `--config`.
    pub(super) overriding: BTreeSet<&'static str>,
}

impl Flags {
    /// These flags, and those of `base` that they leave open. These also win over its file.
    pub fn over(&self, mut base: Self) -> Self {
        base.given.extend(self.given.clone());
        base.overriding.extend(self.given.keys());
        base
    }

    pub fn without_file(mut self) -> Self {
        self.given.remove("config");
        self
    }

    /// The format that the flags alone ask for, to report a configuration that cannot be loaded.
    pub fn log_format(&self) -> LogFormat {
        match self
            .given
            .get("logging.format")
            .and_then(|texts| texts.last())
        {
            Some(text) if text.trim().eq_ignore_ascii_case("json") => LogFormat::Json,
            _ => LogFormat::Text,
        }
    }
}

fn argument(setting: &Setting) -> Arg {
    let help = match (setting.kind, setting.default) {
        (Syntax::Switch, _) | (_, "" | "0s") => setting.help.to_owned(),
        (_, default) => format!("{} [default: {default}]", setting.help),
    };
    let argument = Arg::new(setting.flag)
        .long(setting.flag)
        .short((setting.flag == "v").then_some('v'))
        .help(help)
        .hide(setting.help.is_empty())
        .global(setting.shared);
    match setting.kind {
        // As in Go, a switch takes its value only after an equals sign.
        Syntax::Switch => argument
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
            .value_name("BOOL"),
        Syntax::Number => argument.value_name("N").allow_negative_numbers(true),
        Syntax::Duration => argument.value_name("DURATION"),
        Syntax::Text(placeholder) => argument.value_name(placeholder),
        Syntax::List(placeholder) => argument.value_name(placeholder).action(ArgAction::Append),
        Syntax::Gates => argument.value_name("GATE=BOOL").action(ArgAction::Append),
        Syntax::Paths => argument.value_name("PATH").action(ArgAction::Append),
    }
}

fn has_flag(setting: &&Setting) -> bool {
    !setting.flag.is_empty()
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        let own = settings::OWN.iter().map(argument);
        let inherited = settings::KUBE_PROXY.iter().chain(settings::IGNORED);
        command
            .next_help_heading("portway's flags")
            .args(own)
            .next_help_heading("kube-proxy's flags (the others are accepted and ignored)")
            .args(inherited.filter(has_flag).map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = settings::all().filter(has_flag).filter_map(|setting| {
            let texts = matches.get_many::<String>(setting.flag)?;
            Some((setting.name(), texts.cloned().collect()))
        });
        Ok(Self {
            given: given.collect(),
            overriding: BTreeSet::new(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.given.extend(Self::from_arg_matches(matches)?.given);
        Ok(())
    }
}
