use std::process::ExitCode;

use clap::Parser;
use portway_conformance::lab;

fn main() -> ExitCode {
    match lab::run(&lab::Options::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
