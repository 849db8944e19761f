use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::*;

async fn exchange(stream: &mut TcpStream, expected: &[u8], reply: &[u8]) {
    let mut seen = vec![0; expected.len()];
    within(stream.read_exact(&mut seen)).await.unwrap();
    assert_eq!(
        seen.escape_ascii().to_string(),
        expected.escape_ascii().to_string()
    );
    stream.write_all(reply).await.unwrap();
}

/// Sends a request for 127.0.0.1 through a proxy, and returns the proxy's end of the connection.
async fn through(scheme: &str) -> (TcpStream, u16, JoinHandle<kube::Result<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = listener.local_addr().unwrap();
    let cluster = json!({
        "server": format!("http://{proxy}"),
        "proxy-url": format!("{scheme}://me:p%40ss@{proxy}"),
    });
    let api = configure(cluster, json!({}), None).await.unwrap();
    let request = get(&api.client(), "/version");
    let (stream, _) = within(listener.accept()).await.unwrap();
    (stream, proxy.port(), request)
}

#[tokio::test]
async fn an_http_proxy_gets_the_password_and_the_blame() {
    let (mut stream, port, request) = through("http").await;
    let connect = format!(
        "CONNECT 127.0.0.1:{port} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n\
         Proxy-Authorization: Basic bWU6cEBzcw==\r\n\r\n"
    );
    exchange(&mut stream, connect.as_bytes(), b"HTTP/1.1 407 No\r\n\r\n").await;
    let error = anyhow::Error::from(within(request).await.unwrap().unwrap_err());
    let cause = error.root_cause().to_string();
    assert!(cause.contains("proxy-url http://127.0.0.1"), "{cause}");
    assert!(cause.contains("authorization required"), "{cause}");
}

#[tokio::test]
async fn a_socks_proxy_gets_the_password_and_then_the_request() {
    let (mut stream, port, _request) = through("socks5").await;
    exchange(&mut stream, &[5, 1, 2], &[5, 2]).await;
    exchange(&mut stream, b"\x01\x02me\x04p@ss", &[1, 0]).await;
    let connect = [&[5, 1, 0, 1, 127, 0, 0, 1][..], &port.to_be_bytes()].concat();
    exchange(&mut stream, &connect, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await;
    exchange(&mut stream, b"GET /version ", b"").await;
}
