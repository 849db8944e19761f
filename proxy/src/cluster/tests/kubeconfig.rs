use std::path::Path;

use base64::{Engine, engine::general_purpose::STANDARD};

use super::*;

/// A certificate and its key, as a kubeconfig's `-data` fields hold them.
fn pair() -> (String, String) {
    let made = rcgen::generate_simple_self_signed(["test".to_owned()]).unwrap();
    let key = made.signing_key.serialize_pem();
    (STANDARD.encode(made.cert.pem()), STANDARD.encode(key))
}

#[tokio::test]
async fn configuring_names_the_server_or_the_fault() {
    for (master, host, port) in [
        ("http://[::1]:8080", "::1", 8080),
        ("api.example", "api.example", 443),
    ] {
        let cluster = json!({"insecure-skip-tls-verify": true});
        let api = configure(cluster, json!({}), Some(master)).await.unwrap();
        assert_eq!(api.server(), (host.to_owned(), port));
    }
    let missing = Api::configure(Some(Path::new("/no/such/kubeconfig")), None).await;
    let message = missing.err().unwrap().to_string();
    assert!(message.contains("/no/such/kubeconfig"), "{message}");
}

#[tokio::test]
async fn a_server_with_no_scheme_has_tls_if_the_file_speaks_of_it_and_else_gets_no_token() {
    let cluster = json!({"server": "api.example", "certificate-authority-data": pair().0});
    let api = configure(cluster, json!({}), None).await.unwrap();
    assert_eq!(api.server().1, 443);

    let mut server = MockServer::start().await;
    let cluster = json!({"server": server.address});
    let api = configure(cluster, json!({"token": "secret"}), None).await;
    assert_eq!(
        token_sent(&mut server, &api.unwrap().client(), 200).await,
        ""
    );
}

#[tokio::test]
async fn tokens_are_trimmed_and_a_readable_file_wins() {
    let mut server = MockServer::start().await;
    std::fs::write(server.folder.path().join("token"), "filed\n").unwrap();
    let provider = json!({"name": "oidc", "config": {"id-token": "provided\n"}});
    for (user, expected) in [
        (json!({"tokenFile": "token"}), "filed"),
        (json!({"tokenFile": "token", "token": "stale"}), "filed"),
        (json!({"tokenFile": "missing", "token": "inline"}), "inline"),
        (json!({"token": "inline\n", "client-key": ""}), "inline"),
        (json!({"token": "", "tokenFile": ""}), ""),
        (json!({"auth-provider": provider}), "provided"),
        (json!({"username": "a", "password": "b"}), "Basic YTpi"),
    ] {
        server.log_in(user).await;
        let client = server.api.client();
        assert_eq!(token_sent(&mut server, &client, 200).await, expected);
    }
}

#[tokio::test]
async fn a_bad_field_is_named_with_its_remedy_and_without_its_secret() {
    let (certificate, key) = pair();
    let identity =
        |key: &str| json!({"client-certificate-data": certificate, "client-key-data": key});
    // PKCS #8 that names the curve P-521.
    let p521 = "-----BEGIN PRIVATE KEY-----\nMB8CAQAwEAYHKoZIzj0CAQYFK4EEACMECDAGAgEBBAEB\n-----END PRIVATE KEY-----";
    let clusters = [
        (json!({"server": null}), "pass --master"),
        (json!({"server": "/api"}), "expected a URL"),
        (json!({"server": "ftp://a"}), "\"ftp://a\"; expected a URL"),
        (json!({"server": "https://a:99999"}), "expected a URL"),
        (json!({"proxy-url": "ftp://a:secret@b"}), "or socks5"),
        (json!({"tls-server-name": "a b"}), "tls-server-name is"),
        (json!({"certificate-authority-data": "!"}), "is not base64"),
        (json!({"certificate-authority-data": key}), "no certificate"),
    ];
    let users = [
        (json!({"token": "secret\nsecret"}), "on one line"),
        (json!({"token": ["secret"]}), "cannot use the kubeconfig"),
        (json!({"tokenFile": "/no/token"}), "tokenFile /no/token"),
        (identity(""), "add client-key"),
        (identity(&pair().1), "is not the key of"),
        (identity(&STANDARD.encode(p521)), "such as P-521"),
    ];
    let clusters = clusters.map(|(fields, words)| (fields, json!({}), words));
    let users = users.map(|(user, words)| (json!({}), user, words));
    for (fields, user, words) in clusters.into_iter().chain(users) {
        let mut cluster = json!({"server": "https://a", "certificate-authority-data": certificate});
        (cluster.as_object_mut().unwrap()).extend(fields.as_object().unwrap().clone());
        let message = configure(cluster, user, None).await.err().expect(words);
        assert!(message.contains(words), "{message}");
        assert!(!message.contains("secret"), "{message}");
    }
}
