//! HTTP probes. One request and the head of its reply need only a parser, not a client.

use std::{io::Write, net::SocketAddr};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    check::{MAX_REPLY, Stream, USER_AGENT},
    failure::{Cause, Outcome},
};
use crate::model::HttpProbe;

/// Judges the status alone: the body is not read and a redirect is not followed.
pub async fn check(mut stream: impl Stream, address: SocketAddr, probe: &HttpProbe) -> Outcome {
    stream.write_all(&request(address, probe)?).await?;
    stream.flush().await?;
    let mut stream = stream.take(MAX_REPLY as u64);
    let mut reply = Vec::new();
    let status = loop {
        reply.reserve(1024);
        if stream.read_buf(&mut reply).await? == 0 {
            return Err(match stream.limit() {
                0 => Cause::Protocol.because("the reply's head is too long"),
                _ => Cause::Closed.because("connection closed before a whole reply"),
            });
        }
        if let Some(status) = final_status(&reply)? {
            break status;
        }
    };
    if !probe.statuses.iter().any(|range| range.contains(&status)) {
        return Err(Cause::Reply.because(format!("HTTP status {status}")));
    }
    Ok(())
}

/// The annotation's parser has checked that no part can break out of its line.
fn request(address: SocketAddr, probe: &HttpProbe) -> std::io::Result<Vec<u8>> {
    let mut text = Vec::with_capacity(256);
    let path = probe.path.split('#').next().unwrap_or_default();
    write!(text, "{} {path} HTTP/1.1\r\n", probe.method)?;
    match &probe.host {
        Some(host) => write!(text, "host: {host}\r\n")?,
        None => write!(text, "host: {address}\r\n")?,
    }
    for (name, value) in &probe.headers {
        write!(text, "{name}: {value}\r\n")?;
    }
    for (name, value) in [("user-agent", USER_AGENT), ("accept", "*/*")] {
        if probe.headers.iter().all(|(given, _)| given != name) {
            write!(text, "{name}: {value}\r\n")?;
        }
    }
    if !probe.body.is_empty() || matches!(&*probe.method, "POST" | "PUT" | "PATCH") {
        write!(text, "content-length: {}\r\n", probe.body.len())?;
    }
    text.extend(b"connection: close\r\n\r\n");
    text.extend(&probe.body);
    Ok(text)
}

/// `None` until the head is whole. Interim replies are passed over.
fn final_status(mut reply: &[u8]) -> Outcome<Option<u16>> {
    loop {
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut head = httparse::Response::new(&mut headers);
        match (head.parse(reply), head.code) {
            (Ok(httparse::Status::Partial), _) => return Ok(None),
            (Ok(httparse::Status::Complete(length)), Some(100 | 102..200)) => {
                reply = reply.get(length..).unwrap_or_default()
            }
            (Ok(httparse::Status::Complete(_)), code) => return Ok(code),
            (Err(_), _) => return Err(Cause::Protocol.because("the reply is not HTTP")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_final_head_has_a_status() {
        let reply = b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\nHTTP/1.0 503 No\r\n\r\n";
        for end in 0..=reply.len() {
            let status = final_status(&reply[..end]).ok().unwrap();
            assert_eq!(status, (end == reply.len()).then_some(503));
        }
        assert!(final_status(b"-ERR unknown command\r\n").is_err());
    }
}
