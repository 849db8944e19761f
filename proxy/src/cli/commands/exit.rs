//! Exit codes, which tell a command that could not answer from an answer that is bad news.

use std::process::ExitCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Failure = 1,
    /// clap's own.
    Usage = 2,
    Problem = 3,
    NotFound = 4,
}

impl Exit {
    pub(super) const MEANINGS: [(Self, &str); 5] = [
        (Self::Success, "All is well."),
        (Self::Failure, "The command could not do its work."),
        (Self::Usage, "The command line is wrong."),
        (
            Self::Problem,
            "The command found a problem or a difference.",
        ),
        (Self::NotFound, "No Service matches."),
    ];

    /// Success if all is well, and otherwise a problem.
    pub(super) fn judge(is_well: bool) -> Self {
        if is_well {
            Self::Success
        } else {
            Self::Problem
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}
