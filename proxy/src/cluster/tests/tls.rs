//! A server that refuses the client in TLS itself, as a balancer before the API server may.

use std::sync::Arc;

use rustls::{RootCertStore, ServerConfig, pki_types::PrivateKeyDer, server::WebPkiClientVerifier};
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::cluster::{
    Api,
    mock::{within, write_kubeconfig},
};

#[tokio::test]
async fn a_refused_client_certificate_is_named_under_http2() {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    #[allow(deprecated, reason = "the test has no secret")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    let mut config = (ServerConfig::builder_with_provider(provider))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_single_cert(vec![identity.cert.der().clone()], key)
        .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec()];
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let (socket, _) = listener.accept().await.unwrap();
        let (_, mut socket) = acceptor.accept(socket).into_fallible().await.unwrap_err();
        // A reset could overtake the alert.
        let _ = socket.read_to_end(&mut Vec::new()).await;
    });

    let folder = tempfile::tempdir().unwrap();
    let cluster = json!({"server": server, "insecure-skip-tls-verify": true});
    let file = write_kubeconfig(folder.path(), cluster, json!({}));
    let api = Api::configure(Some(&file), None).await.unwrap();
    let error = within(api.client().apiserver_version()).await.unwrap_err();
    let rejection = api.rejection().unwrap_or_else(|| panic!("{error:?}"));
    assert!(
        rejection.remedy.contains("client certificate"),
        "{rejection}"
    );
}
