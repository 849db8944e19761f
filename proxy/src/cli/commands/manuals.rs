//! `portway completions` and `portway man`, both made from the command line's definition.

use std::io;

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::{
    Man,
    roff::{Roff, bold, roman},
};

use super::{Exit, output};
use crate::cli::Cli;

pub fn completions(shell: Shell) -> io::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(
        shell,
        &mut <Cli as CommandFactory>::command(),
        "portway",
        &mut script,
    );
    output::print(&String::from_utf8_lossy(&script))
}

pub fn man() -> io::Result<()> {
    output::print(&page()?)
}

/// One page for all commands, so that installing it is one copy.
fn page() -> io::Result<String> {
    let command = <Cli as CommandFactory>::command().disable_help_subcommand(true);
    let man = Man::new(command.clone()).section("8");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    let mut synopsis = Roff::new();
    synopsis
        .control("SH", ["SYNOPSIS"])
        .text([bold("portway"), roman(" [COMMAND] [FLAGS]")])
        .to_writer(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;

    for subcommand in command.get_subcommands() {
        let mut subcommand = subcommand.clone().disable_help_flag(true);
        let usage = subcommand.render_usage().to_string();
        let about = subcommand.get_long_about().or(subcommand.get_about());
        let title = format!("PORTWAY {}", subcommand.get_name().to_uppercase());
        Roff::new()
            .control("SH", [title.as_str()])
            .text([bold(usage.replace("Usage:", "portway"))])
            .control("PP", [])
            .text([roman(about.map(ToString::to_string).unwrap_or_default())])
            .to_writer(&mut page)?;
        let mut options = Vec::new();
        Man::new(subcommand).render_options_section(&mut options)?;
        let options = String::from_utf8_lossy(&options);
        page.extend(options.replace(".SH OPTIONS\n", "").bytes());
    }

    let mut statuses = Roff::new();
    statuses.control("SH", ["EXIT STATUS"]);
    for (exit, meaning) in Exit::MEANINGS {
        statuses
            .control("TP", [])
            .text([bold((exit as u8).to_string())])
            .text([roman(meaning)]);
    }
    statuses.to_writer(&mut page)?;
    Ok(String::from_utf8_lossy(&page).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_man_page_has_every_command_and_flag() {
        let page = page().unwrap().replace("\\-", "-");
        let command = <Cli as CommandFactory>::command();
        for command in command.get_subcommands().chain([&command]) {
            assert!(page.contains(command.get_name()));
            let shown = command
                .get_arguments()
                .filter(|argument| !argument.is_hide_set());
            for flag in shown.filter_map(|argument| argument.get_long()) {
                assert!(page.contains(&format!("--{flag}")), "no --{flag}");
            }
        }
    }
}
