use std::net::{IpAddr, Ipv4Addr};

use clap::Parser;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};

use super::*;
use crate::{
    cli::Cli,
    model::{HealthCheck, Kind, Origin, ServiceKey},
};

const DEADLINE: Duration = Duration::from_secs(30);
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// A port that no other test is given but that a server can still listen on.
fn reserve() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&SocketAddr::new(LOOPBACK, 0).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

async fn try_get(address: SocketAddr, path: &str) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(address).await?;
    stream
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .await?;
    stream.shutdown().await?;
    let mut response = String::new();
    stream.read_to_string(&mut response).await?;
    Ok(response)
}

/// The status, the headers and the body, once the port is open.
async fn get(address: SocketAddr, path: &str) -> (u16, String, Value) {
    let answered = async {
        loop {
            match try_get(address, path).await {
                Ok(response) if !response.is_empty() => return response,
                _ => sleep(Duration::from_millis(5)).await,
            }
        }
    };
    let response = timeout(DEADLINE, answered).await.unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (
        head[9..12].parse().unwrap(),
        head.into(),
        serde_json::from_str(body).unwrap_or(body.into()),
    )
}

fn health_server(
    address: SocketAddr,
    health: &Health,
) -> impl Future<Output = anyhow::Error> + use<> {
    let flags = [
        "portway",
        "--metrics-bind-address=",
        "--bind-address-hard-fail",
        &format!("--healthz-bind-address={address}"),
    ];
    serve(
        &Cli::parse_from(flags).config().unwrap(),
        "ipvs",
        health.clone(),
        Metrics::new(),
    )
}

#[tokio::test]
async fn each_health_path_watches_its_own_condition() {
    let ((_port, address), health) = (reserve(), Health::new(Duration::ZERO));
    tokio::spawn(health_server(address, &health));
    let codes = async || {
        [
            get(address, "/healthz").await.0,
            get(address, "/livez").await.0,
            get(address, "/readyz").await.0,
        ]
    };

    assert_eq!(codes().await, [200, 200, 503]);
    health.synced();
    health.set_ready(true);
    assert_eq!(codes().await, [200, 200, 200]);
    health.set_node_eligible(false);
    assert_eq!(codes().await, [503, 200, 200]);
    health.set_node_eligible(true);
    health.queued();
    assert_eq!(codes().await, [503, 200, 200]);
}

#[tokio::test]
async fn stalled_clients_make_way_for_a_health_check() {
    let (_port, address) = reserve();
    tokio::spawn(health_server(address, &Health::new(DEADLINE)));
    get(address, "/livez").await;
    let mut stalled = Vec::new();
    for _ in 0..crate::support::descriptors::Share::HTTP_CONNECTIONS.size() {
        stalled.push(TcpStream::connect(address).await.unwrap());
    }

    assert_eq!(get(address, "/livez").await.0, 200);
    // Sooner than the header timeout would close it.
    let closed = timeout(Duration::from_secs(5), stalled[0].read(&mut [0])).await;
    assert_eq!(closed.unwrap().unwrap(), 0);
}

#[tokio::test]
async fn a_client_that_never_finishes_its_request_is_closed() {
    let (_port, address) = reserve();
    tokio::spawn(health_server(address, &Health::new(DEADLINE)));
    get(address, "/livez").await;
    let mut slow = TcpStream::connect(address).await.unwrap();
    slow.write_all(b"GET /livez HTTP/1.1\r\n").await.unwrap();
    let closed = timeout(DEADLINE, slow.read(&mut [0])).await;
    assert_eq!(closed.unwrap().unwrap(), 0);
}

#[tokio::test]
async fn a_taken_port_is_fatal_on_request() {
    let (port, address) = reserve();
    port.listen(1).unwrap();
    let error = timeout(DEADLINE, health_server(address, &Health::new(DEADLINE)))
        .await
        .unwrap();
    assert!(
        error.to_string().contains(&format!("health on {address}")),
        "{error}"
    );
}

#[tokio::test]
async fn a_health_check_port_passes_between_services_and_closes() {
    let (_port, address) = reserve();
    let key = |name| ServiceKey::new(Origin::Api, Kind::Service, "shop", name);
    let check = |count| {
        Some(HealthCheck {
            port: address.port(),
            local_v4: Some(count),
            local_v6: None,
        })
    };
    let mut ports = HealthCheckPorts::new(Health::new(DEADLINE));
    ports.set_addresses(Some(vec![LOOPBACK]));

    ports.set(&key("old"), check(2));
    let (status, head, body) = get(address, "/any").await;
    assert_eq!(status, 200);
    assert!(
        head.contains("X-Load-Balancing-Endpoint-Weight: 2"),
        "{head}"
    );
    assert_eq!(
        body,
        json!({ "service": { "namespace": "shop", "name": "old" }, "localEndpoints": 2, "serviceProxyHealthy": true })
    );

    ports.set(&key("new"), check(0));
    ports.set(&key("old"), None);
    let (status, _, body) = get(address, "/").await;
    assert_eq!((status, &body["service"]["name"]), (503, &json!("new")));

    ports.set(&key("new"), None);
    let closed = async { while try_get(address, "/").await.is_ok() {} };
    timeout(DEADLINE, closed).await.unwrap();
}
