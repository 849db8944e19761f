//! What a server sees of the client. The scenarios in `credentials` try a real one.

mod kubeconfig;
mod proxy_url;
mod renewal;
mod tls;

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::{
    Api,
    mock::{MockServer, within, write_kubeconfig},
};

fn get(client: &kube::Client, path: &str) -> JoinHandle<kube::Result<String>> {
    let (client, request) = (client.clone(), http::Request::get(path).body(Vec::new()));
    tokio::spawn(async move { client.request_text(request.unwrap()).await })
}

/// Sends a request, answers it with `code`, and returns the token that it bore.
async fn token_sent(server: &mut MockServer, client: &kube::Client, code: u16) -> String {
    let request = get(client, "/version");
    let call = server.expect("/version").await;
    let header = call.headers.get("authorization");
    let token = header.map_or("", |value| value.to_str().unwrap());
    let token = token.trim_start_matches("Bearer ").to_owned();
    call.fail(code);
    drop(within(request).await);
    token
}

/// The API, or the whole text of the error.
async fn configure(cluster: Value, user: Value, master: Option<&str>) -> Result<Api, String> {
    let folder = tempfile::tempdir().unwrap();
    let file = write_kubeconfig(folder.path(), cluster, user);
    (Api::configure(Some(&file), master).await).map_err(|error| format!("{error:#}"))
}

#[tokio::test]
async fn requests_say_who_sends_them() {
    let mut server = MockServer::start().await;
    get(&server.api.client(), "/version");
    let call = server.expect("/version").await;
    let expected = concat!("portway/v", env!("CARGO_PKG_VERSION"), " (linux/");
    let agent = call.headers["user-agent"].to_str().unwrap();
    assert!(agent.starts_with(expected), "{agent}");
}

#[tokio::test]
async fn retry_after_holds_any_caller_but_only_for_that_resource() {
    let mut server = MockServer::start().await;
    let client = server.api.client();
    let first = get(&client, "/api/v1/namespaces/a/events");
    let call = server.expect("events").await;
    let told = Instant::now();
    call.ask_to_wait(503, 2);
    within(first).await.unwrap().unwrap_err();
    get(&client, "/api/v1/namespaces/b/events");
    get(&client, "/api/v1/services");
    server.expect("services").await;
    server.expect("events").await;
    assert!(told.elapsed() >= Duration::from_secs(2));
}
