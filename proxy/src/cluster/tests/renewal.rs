use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use rustls::pki_types::PrivateKeyDer;

use super::*;
use crate::cluster::mock::CapturedLog;

/// Refuses requests until the client has acted on that.
async fn refuse_until(server: &mut MockServer, done: impl Fn(&Api, &str) -> bool) {
    let client = server.api.client();
    within(async {
        loop {
            let token = token_sent(server, &client, 401).await;
            if done(&server.api, &token) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

/// The controller's election and the publisher of Events each take a client once, and keep it.
#[tokio::test]
async fn a_client_that_was_handed_out_takes_up_new_credentials() {
    let log = CapturedLog::start();
    let mut server = MockServer::start().await;
    server.log_in(json!({"token": "old"})).await;
    let kept = server.api.client();
    server.set_user(json!({"token": "new"}));
    assert_eq!(token_sent(&mut server, &kept, 401).await, "old");
    assert!(server.api.rejection().unwrap().cause.contains("401"));
    assert_eq!(token_sent(&mut server, &kept, 503).await, "new");
    assert!(server.api.rejection().is_some());
    assert_eq!(token_sent(&mut server, &kept, 200).await, "new");
    assert_eq!(server.api.rejection(), None);
    assert_eq!(log.count("refuses the credentials"), 1);
}

#[tokio::test]
async fn a_plugin_is_not_run_for_every_refusal() {
    let mut server = MockServer::start().await;
    let script = "echo >> \"$0\"; echo \"status: {token: '$(wc -l < \"$0\")'}\"";
    let arguments = json!(["-c", script, server.folder.path().join("runs")]);
    let exec = json!({"command": "sh", "args": arguments, "interactiveMode": "Never"});
    server.log_in(json!({"exec": exec})).await;
    let client = server.api.client();
    for _ in 0..2 {
        assert_eq!(token_sent(&mut server, &client, 200).await, "1");
    }
    let began = Instant::now();
    refuse_until(&mut server, |_, token| token == "5").await;
    assert!(began.elapsed() >= Duration::from_millis(125 + 250 + 500));
}

#[tokio::test]
async fn the_last_credentials_outlive_a_broken_file_and_go_to_no_other_server() {
    let mut server = MockServer::start().await;
    let (folder, address) = (server.folder.path().to_owned(), server.address);
    std::fs::write(folder.join("token"), "filed").unwrap();
    let user = json!({"tokenFile": "token", "token": "stale"});
    server.log_in(user).await;
    let says = |words: &'static str| {
        move |api: &Api, token: &str| {
            assert_eq!(token, "filed");
            api.rejection().unwrap().remedy.contains(words)
        }
    };
    std::fs::remove_file(folder.join("token")).unwrap();
    for _ in 0..2 {
        refuse_until(&mut server, says("renew the token")).await;
    }
    std::fs::write(folder.join("kubeconfig"), "{").unwrap();
    refuse_until(&mut server, says("cannot use the kubeconfig")).await;
    let other = json!({"server": format!("http://{address}/other")});
    write_kubeconfig(&folder, other, json!({"token": "foreign"}));
    refuse_until(&mut server, says("restart portway")).await;
}

#[tokio::test]
async fn a_failure_of_tls_names_its_remedy() {
    let made = || rcgen::generate_simple_self_signed(["test".to_owned()]).unwrap();
    let (ours, other) = (made(), made());
    let key = PrivateKeyDer::try_from(ours.signing_key.serialize_der()).unwrap();
    #[expect(deprecated, reason = "the client uses the same provider")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider);
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let config = config.with_single_cert(vec![ours.cert.der().clone()], key);
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config.unwrap()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    for (authority, proxy, words) in [
        (&other, None, "certificate-authority"),
        (&ours, None, "tls-server-name"),
        (&other, Some(&url), "TLS with the proxy-url"),
    ] {
        let cluster = json!({
            "server": url,
            "proxy-url": proxy,
            "certificate-authority-data": STANDARD.encode(authority.cert.pem()),
        });
        let api = configure(cluster, json!({}), None).await.unwrap();
        let refuse = async { acceptor.accept(listener.accept().await.unwrap().0).await };
        let (checked, _) = within(async { tokio::join!(api.check(), refuse) }).await;
        let message = checked.unwrap_err().to_string();
        assert!(api.rejection().is_some(), "{message}");
        assert!(message.contains(words), "{message}");
    }
}
