//! HTTP probes.

use std::{
    error::Error as _,
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Request, header};
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, Take};

use super::{
    check::{MAX_REPLY, Stream, USER_AGENT, drive},
    failure::{Cause, ProbeResult},
};
use crate::model::HttpProbe;

/// Judges the status alone: the body is not read and a redirect is not followed.
pub async fn check(stream: impl Stream, address: SocketAddr, probe: &HttpProbe) -> ProbeResult {
    let mut stream = RequestFirst {
        stream: stream.take(MAX_REPLY as u64),
        has_written: false,
    };
    let (mut sender, connection) = http1::handshake(TokioIo::new(&mut stream)).await?;
    let status = match drive(connection, sender.send_request(request(address, probe)?)).await {
        Ok(response) => response.status().as_u16(),
        Err(error) if error.is_parse() => {
            return Err(Cause::Protocol.because("the reply is not HTTP"));
        }
        Err(_) if stream.stream.limit() == 0 => {
            return Err(Cause::Protocol.because("the reply's head is too long"));
        }
        Err(error) => {
            let socket = error
                .source()
                .and_then(|cause| cause.downcast_ref::<io::Error>());
            return Err(socket.map(Into::into).unwrap_or_else(|| error.into()));
        }
    };
    if !probe.statuses.iter().any(|range| range.contains(&status)) {
        return Err(Cause::Reply.because(format!("HTTP status {status}")));
    }
    Ok(())
}

fn request(address: SocketAddr, probe: &HttpProbe) -> http::Result<Request<Full<Bytes>>> {
    let host = probe.host.clone().unwrap_or_else(|| address.to_string());
    let mut request = Request::builder()
        .method(&*probe.method)
        .uri(&probe.path)
        .header(header::HOST, host);
    for (name, value) in &probe.headers {
        request = request.header(name, value);
    }
    for (name, value) in [("user-agent", USER_AGENT), ("accept", "*/*")] {
        if probe.headers.iter().all(|(given, _)| given != name) {
            request = request.header(name, value);
        }
    }
    if !probe.body.is_empty() || matches!(&*probe.method, "POST" | "PUT" | "PATCH") {
        request = request.header(header::CONTENT_LENGTH, probe.body.len());
    }
    (request.header(header::CONNECTION, "close")).body(probe.body.clone().into())
}

/// Holds the reply back until the request is on its way. A health script behind inetd answers
/// without reading, and hyper takes bytes that come before its request for an error.
struct RequestFirst<S> {
    stream: Take<S>,
    has_written: bool,
}

impl<S: Stream> AsyncRead for RequestFirst<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.has_written {
            true => Pin::new(&mut self.stream).poll_read(context, buffer),
            // The same task writes, and wakes itself then.
            false => Poll::Pending,
        }
    }
}

impl<S: Stream> AsyncWrite for RequestFirst<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(self.stream.get_mut()).poll_write(context, bytes));
        self.has_written = true;
        context.waker().wake_by_ref();
        Poll::Ready(written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.stream.get_mut()).poll_flush(context)
    }

    /// A probe's connection ends with a reset when it is dropped, which leaves no TIME_WAIT socket.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncWriteExt, duplex};

    use super::*;

    /// The request, and why the probe fails, against a server that has answered before it is asked.
    async fn against(reply: &[u8], probe: &HttpProbe) -> (String, Option<String>) {
        let (client, mut server) = duplex(1 << 20);
        server.write_all(reply).await.unwrap();
        server.shutdown().await.unwrap();
        let outcome = check(client, ([192, 0, 2, 1], 80).into(), probe).await;
        let mut request = String::new();
        server.read_to_string(&mut request).await.unwrap();
        (request, outcome.err().map(|failure| failure.detail))
    }

    #[tokio::test]
    async fn only_a_whole_final_head_has_a_status() {
        let failure = async |reply: &[u8]| against(reply, &HttpProbe::default()).await.1.unwrap();
        let reply = b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\nHTTP/1.0 503 No\r\n\r\n";
        for end in 0..reply.len() {
            assert_eq!(
                failure(&reply[..end]).await,
                "connection closed before a whole reply"
            );
        }
        assert_eq!(failure(reply).await, "HTTP status 503");
        assert_eq!(
            failure(b"-ERR unknown command\r\n").await,
            "the reply is not HTTP"
        );
        let endless = b"HTTP/1.1 100 Continue\r\n\r\n".repeat(1000);
        assert_eq!(failure(&endless).await, "the reply's head is too long");
    }

    #[tokio::test]
    async fn a_request_says_what_the_probe_does_and_no_more() {
        let probe = HttpProbe {
            method: "POST".into(),
            path: "//a?b#c".into(),
            headers: vec![("accept".into(), "text/plain".into())],
            ..HttpProbe::default()
        };
        let request = format!(
            "POST //a?b HTTP/1.1\r\nhost: 192.0.2.1:80\r\naccept: text/plain\r\n\
             user-agent: {USER_AGENT}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
        );
        assert_eq!(
            against(b"HTTP/1.1 200 OK\r\n\r\n", &probe).await,
            (request, None)
        );
    }

    #[tokio::test]
    async fn a_reset_is_named() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let stream = tokio::net::TcpStream::connect(address).await.unwrap();
        // Closing a socket that has unread bytes resets its connection.
        let reset = async { listener.accept().await.unwrap().0.readable().await };
        let probe = HttpProbe::default();
        let (outcome, _) = tokio::join!(check(stream, address, &probe), reset);
        assert_eq!(outcome.unwrap_err().detail, "connection reset by peer");
    }
}
