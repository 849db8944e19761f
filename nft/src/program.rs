//! Runs `nft`. The `nftables` crate's own runner loses the error text and has no timeout.

use std::{io, os::unix::process::ExitStatusExt, time::Duration};

use crate::{Error, monitor::Children, process};

/// nft quotes the offending input, which can be the whole script.
const MAX_ERROR_TEXT: usize = 2000;

/// An old nft crashes on the sets that a newer one wrote, even in other tables. It reads only one
/// table if its last command lists that table, so a crash is retried with such a `listing`.
pub(crate) async fn load(
    arguments: &[&str],
    input: &[u8],
    listing: impl FnOnce() -> Vec<u8>,
    timeout: Duration,
    children: &Children,
) -> Result<(), Error> {
    match run("nft", arguments, input, timeout, children).await {
        Err(Error::Crashed(_)) => {
            run(
                "nft",
                &[&["--terse"], arguments].concat(),
                &listing(),
                timeout,
                children,
            )
            .await
        }
        outcome => outcome,
    }
}

async fn run(
    program: &str,
    arguments: &[&str],
    input: &[u8],
    timeout: Duration,
    children: &Children,
) -> Result<(), Error> {
    let child = process::spawn(program, arguments).map_err(Error::Spawn)?;
    let id = child.id().unwrap_or_default();
    children.add(id);
    let output = process::finish(child, input, timeout).await;
    let output = output.map_err(|error| match error.kind() {
        io::ErrorKind::TimedOut => Error::Timeout(timeout),
        _ => Error::Spawn(error),
    })?;
    if output.status.success() {
        return Ok(());
    }
    children.remove(id);
    if let Some(signal) = output.status.signal() {
        return Err(Error::Crashed(signal));
    }
    let text = String::from_utf8_lossy(&output.stderr);
    let text: String = text.trim().chars().take(MAX_ERROR_TEXT).collect();
    Err(Error::Rejected(format!("{text} ({})", output.status)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failure_carries_the_error_text() {
        let script = ["-c", "cat >&2; exit 1"];
        let error = run(
            "sh",
            &script,
            b"Error: no such set",
            Duration::from_secs(60),
            &Children::default(),
        )
        .await;
        assert_eq!(
            error.unwrap_err().to_string(),
            "nft failed: Error: no such set (exit status: 1)"
        );
    }

    #[tokio::test]
    async fn a_program_that_hangs_is_given_up_on() {
        let error = run(
            "sleep",
            &["600"],
            &vec![0; 1 << 20],
            Duration::from_millis(50),
            &Children::default(),
        )
        .await;
        assert!(matches!(error, Err(Error::Timeout(_))), "{error:?}");
    }

    #[tokio::test]
    async fn a_missing_program_names_the_remedy() {
        let error = run(
            "/nonexistent/nft",
            &[],
            b"",
            Duration::from_secs(60),
            &Children::default(),
        )
        .await;
        assert!(error.unwrap_err().to_string().contains("install nftables"));
    }
}
