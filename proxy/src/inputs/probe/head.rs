//! Finds the status in an HTTP/1 reply, as tolerantly as the Go client of the kubelet's probes.
//!
//! hyper is stricter, and holds a whole head in memory. This keeps only the start of one line, so
//! that thousands of probes can each be sent megabytes.

use super::failure::{Cause, ProbeResult};

/// Go's limit.
const MAX_HEAD: usize = 10 << 20;
/// Enough of a line for the version and the status.
const KEPT: usize = 64;
const PROTOCOL: &[u8] = b"HTTP/";

#[derive(Default)]
pub struct ReplyHead {
    length: usize,
    line: Vec<u8>,
    has_colon: bool,
    /// Set while the headers are being read.
    status: Option<u16>,
}

impl ReplyHead {
    /// Takes the reply's next bytes, and gives the final status once its head is whole.
    pub fn feed(&mut self, bytes: &[u8]) -> ProbeResult<Option<u16>> {
        let not_http = || Cause::Protocol.because("the reply is not HTTP");
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.length += piece.len();
            if self.length > MAX_HEAD {
                return Err(Cause::Protocol.because("the reply's head is longer than 10 MiB"));
            }
            self.has_colon |= piece.contains(&b':');
            self.line.extend(piece.iter().take(KEPT - self.line.len()));
            if !piece.ends_with(b"\n") {
                break;
            }
            match (self.status, &self.line[..]) {
                // An interim reply. After 101, no other follows.
                (None | Some(100 | 102..200), b"\n" | b"\r\n") => self.status = None,
                (Some(status), b"\n" | b"\r\n") => return Ok(Some(status)),
                (None, line) => self.status = Some(status(line).ok_or_else(not_http)?),
                // The rest of a folded header.
                (Some(_), [b' ' | b'\t', ..]) => {}
                (Some(_), _) if self.has_colon => {}
                (Some(_), _) => return Err(not_http()),
            }
            self.line.clear();
            self.has_colon = false;
        }
        // Another protocol may never end its line.
        let mut start = self.line.trim_ascii_start().iter().zip(PROTOCOL);
        if self.status.is_none() && start.any(|(found, expected)| found != expected) {
            return Err(not_http());
        }
        Ok(None)
    }
}

fn status(line: &[u8]) -> Option<u16> {
    let [b'0'..=b'9', b'.', b'0'..=b'9', b' ', rest @ ..] = line.strip_prefix(PROTOCOL)? else {
        return None;
    };
    match rest.trim_ascii_start().split_first_chunk::<3>()? {
        (code, [b' ' | b'\r' | b'\n', ..]) => str::from_utf8(code).ok()?.parse().ok(),
        _ => None,
    }
}
