//! Runs another program to its end, within a time limit.
//!
//! This is public only so that portway's other crates can share it. It is outside this crate's
//! promise of compatibility, and may change in any release.

use std::{
    io,
    process::{Output, Stdio},
    time::Duration,
};

use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};

/// Gives a program its input, and collects its output and exit status. One that outlasts the
/// timeout is killed, and the error is then of the kind [`io::ErrorKind::TimedOut`].
pub async fn run(
    program: &str,
    arguments: &[&str],
    input: &[u8],
    timeout: Duration,
) -> io::Result<Output> {
    finish(spawn(program, arguments)?, input, timeout).await
}

/// The first half of [`run`], for a caller that needs the process id.
pub(crate) fn spawn(program: &str, arguments: &[&str]) -> io::Result<Child> {
    Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
}

pub(crate) async fn finish(
    mut child: Child,
    input: &[u8],
    timeout: Duration,
) -> io::Result<Output> {
    let stdin = child.stdin.take();
    let feed = async {
        if let Some(mut stdin) = stdin {
            // If it stops reading, its exit status and error text say why.
            let _ = stdin.write_all(input).await;
        }
    };
    let finished = async { tokio::join!(feed, child.wait_with_output()).1 };
    tokio::time::timeout(timeout, finished).await?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn input_and_output_may_both_be_larger_than_a_pipe() {
        let input = vec![b'x'; 1 << 20];
        let output = run("cat", &[], &input, Duration::from_secs(60)).await;
        assert!(output.unwrap().stdout == input);
    }
}
