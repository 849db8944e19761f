//! The kubeconfigs that kube-proxy accepts, and credentials that change under a running proxy.

use std::fs;
use std::net::SocketAddr;

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{CertificateParams, DnType, KeyPair, SigningKey};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufStream};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::api_faults::account;
use crate::cluster::control_plane::{authority, client_authority, kubeconfig};
use crate::scenarios::prelude::*;
use crate::support::wait::RUNTIME;
use crate::world::{Proxy, has_line};

pub fn scenarios() -> Vec<Scenario> {
    [
        scenario(a_changed_authority_and_a_renewed_certificate_are_read),
        scenario(a_revoked_token_is_reported_and_its_plugin_run_again),
        scenario(what_kube_proxy_accepts_is_accepted),
    ]
    .map(|scenario| scenario.own_world().portway_only().whatever_the_path())
    .into()
}

fn a_changed_authority_and_a_renewed_certificate_are_read(t: &Case) -> Result<()> {
    let former = authority("former").self_signed(&KeyPair::generate()?)?;
    let trusted = t.write("ca.crt", former.pem())?;
    let mut expired = subject();
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    let mut config = config_of(t, write_identity(t, &expired)?);
    config["clusters"][0]["cluster"]["certificate-authority"] = json!(trusted);
    let proxy = start(t, &config, &[])?;
    proxy.logs(&["TLS", "UnknownIssuer", "in certificate-authority"])?;

    fs::copy(&t.api.authority, &trusted)?;
    proxy.logs(&["refuses the credentials", "renew"])?;
    let flag = format!(
        "--kubeconfig={}",
        t.directory().join("kubeconfig").display()
    );
    let findings = t.node(A).output(&["portway", "doctor", &flag])?.stdout;
    has_line(&findings, &["API server", "refuses the credentials"])?;

    write_identity(t, &subject())?;
    serves_a_new_service(t, "renewed")
}

fn a_revoked_token_is_reported_and_its_plugin_run_again(t: &Case) -> Result<()> {
    let revocable = account(t, "revocable", &["services", "nodes", "endpointslices"])?;
    let issue = |account| {
        let (version, token) = ("client.authentication.k8s.io/v1", t.api.token(account)?);
        let answer = json!({ "apiVersion": version, "kind": "ExecCredential", "status": { "token": token } });
        let file = t.write("answer", answer.to_string())?;
        anyhow::Ok(
            json!({ "apiVersion": version, "command": "cat", "args": [file], "interactiveMode": "Never" }),
        )
    };
    let proxy = start(
        t,
        &config_of(t, json!({ "exec": issue("revocable")? })),
        &[],
    )?;
    let (client, b) = (t.pod(A)?, t.backend(B, "b")?);
    let web = t.service("web").port(80).backed_by(&[&b])?;
    client.reaches(&web.cluster_ip(80), &[&b])?;
    let load = client.load(&web.cluster_ip(80))?;

    // The server remembers for 10 s that a token was good.
    t.api.delete(&revocable)?;
    proxy.logs(&["refuses the credentials", "401"])?;
    eventually(|| has_line(&t.node(A).portway("status", 3)?, &["cannot log in", "401"]))?;
    let age_is = |expected: fn(f64) -> bool| {
        eventually(|| {
            let age = t.node(A).metric("portway_api_data_age_seconds")?;
            ensure!(expected(age), "the data is said to be {age} s old");
            Ok(())
        })
    };
    age_is(|age| age > 3.0)?;

    issue("portway")?;
    serves_a_new_service(t, "later")?;
    age_is(|age| age < 3.0)?;
    load.lost_nothing().map(drop)
}

fn what_kube_proxy_accepts_is_accepted(t: &Case) -> Result<()> {
    let token = t.api.token("portway")?;
    let file = t.write("token", format!("{token}\n"))?;
    let with_cluster = |fields: &[(&str, Value)]| {
        let mut config = config_of(t, json!({ "token": token }));
        for (name, value) in fields {
            config["clusters"][0]["cluster"][name] = value.clone();
        }
        config
    };
    let tunnel = SocketAddr::new(World::api_ips().v4, 3128);
    let _tunnel = serve_tunnels(t, tunnel)?;
    let proxied = [
        ("server", json!(format!("https://{BEHIND_THE_TUNNEL}"))),
        ("proxy-url", json!(format!("http://{tunnel}"))),
    ];
    let master = format!("--master=https://{}", World::api_address());
    let stale = json!({ "token": "stale", "tokenFile": file });
    let forms: [(_, _, &[&str]); 6] = [
        (
            "no-server",
            with_cluster(&[("server", Value::Null)]),
            &[&master],
        ),
        (
            "no-scheme",
            with_cluster(&[("server", json!(World::api_address()))]),
            &[],
        ),
        ("newline", config_of(t, json!({ "tokenFile": file })), &[]),
        ("stale-token", config_of(t, stale), &[]),
        ("proxy-url", with_cluster(&proxied), &[]),
        ("version-1", config_of(t, version_1_identity(t)?), &[]),
    ];
    // Each is tried, so that one run names all that fail.
    let mut failures = Vec::new();
    for (name, config, flags) in forms {
        let proxy = start(t, &config, flags)?;
        let served = proxy
            .is_ready()
            .and_then(|()| serves_a_new_service(t, name));
        failures.extend(served.err().map(|error| format!("{name}: {error:#}")));
        proxy.kill();
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn config_of(t: &Case, user: Value) -> Value {
    let mut config = kubeconfig(World::api_address(), &t.api.authority, "");
    config["users"][0]["user"] = user;
    config
}

fn start(t: &Case, config: &Value, flags: &[&str]) -> Result<Proxy> {
    let flag = format!(
        "--kubeconfig={}",
        t.write("kubeconfig", config.to_string())?
    );
    (t.proxy(A).flags(&[&flag]).flags(flags))
        .env("PORTWAY_TEST_API_LONGEST_RETRY", "1s")
        .env("PORTWAY_TEST_WATCH_TIMEOUT", "2s")
        .start()
}

fn serves_a_new_service(t: &Case, name: &str) -> Result<()> {
    let (client, backend) = (t.pod(A)?, t.backend(B, name)?);
    let service = t.service(name).port(80).backed_by(&[&backend])?;
    client
        .reaches(&service.cluster_ip(80), &[&backend])
        .map(drop)
}

/// A certificate that has the proxy's rights, and no extensions.
fn subject() -> CertificateParams {
    let mut subject = CertificateParams::default();
    let user = "system:serviceaccount:kube-system:portway";
    subject.distinguished_name.push(DnType::CommonName, user);
    subject
}

/// Returns the kubeconfig's user.
fn write_identity(t: &Case, subject: &CertificateParams) -> Result<Value> {
    let key = KeyPair::generate()?;
    let certificate = subject.signed_by(&key, &client_authority(&t.api)?)?;
    Ok(json!({
        "client-certificate": t.write("client.crt", certificate.pem())?,
        "client-key": t.write("client.key", key.serialize_pem())?,
    }))
}

/// rcgen writes only version 3. Without the field that says so, and signed again, it is version 1.
fn version_1_identity(t: &Case) -> Result<Value> {
    const VERSION_3: &[u8] = &[0xa0, 3, 2, 1, 2];
    const SEQUENCE: u8 = 0x30;
    const BIT_STRING: u8 = 3;
    let (key, issuer) = (KeyPair::generate()?, client_authority(&t.api)?);
    let modern = subject().signed_by(&key, &issuer)?;
    let (fields, rest) = split_der(split_der(modern.der()).0);
    let fields = fields.strip_prefix(VERSION_3).context("no version")?;
    let (signed, algorithm) = (der(SEQUENCE, fields), der(SEQUENCE, split_der(rest).0));
    let signature = der(BIT_STRING, &[vec![0], issuer.key().sign(&signed)?].concat());
    let whole = der(SEQUENCE, &[signed, algorithm, signature].concat());
    let text = STANDARD.encode(whole);
    let pem = format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n");
    Ok(json!({
        "client-certificate-data": STANDARD.encode(pem),
        "client-key-data": STANDARD.encode(key.serialize_pem()),
    }))
}

fn der(tag: u8, contents: &[u8]) -> Vec<u8> {
    let length = match (contents.len() as u16).to_be_bytes() {
        [0, short @ ..0x80] => vec![short],
        [0, low] => vec![0x81, low],
        [high, low] => vec![0x82, high, low],
    };
    [&[tag], &length[..], contents].concat()
}

/// The contents of the first value, and what follows it.
fn split_der(der: &[u8]) -> (&[u8], &[u8]) {
    match der[1] {
        0x81 => der[3..].split_at(der[2].into()),
        0x82 => der[4..].split_at(u16::from_be_bytes([der[2], der[3]]).into()),
        short => der[2..].split_at(short.into()),
    }
}

/// A name that only the HTTP proxy knows.
const BEHIND_THE_TUNNEL: &str = "api.invalid:6443";

/// An HTTP proxy that leads only to the API server. It ends when the result is dropped.
fn serve_tunnels(t: &Case, address: SocketAddr) -> Result<JoinSet<()>> {
    let _runtime = RUNTIME.enter();
    let listener = t.gateway.bind(|| std::net::TcpListener::bind(address))?;
    listener.set_nonblocking(true)?;
    let (listener, server) = (TcpListener::from_std(listener)?, t.api.address);
    let mut task = JoinSet::new();
    task.spawn(async move {
        let mut tunnels = JoinSet::new();
        while let Ok((client, _)) = listener.accept().await {
            tunnels.spawn(tunnel(client, server));
        }
    });
    Ok(task)
}

async fn tunnel(client: TcpStream, server: SocketAddr) -> Result<()> {
    let (mut client, mut head) = (BufStream::new(client), String::new());
    while !head.ends_with("\r\n\r\n") {
        ensure!(client.read_line(&mut head).await? > 0, "no request");
    }
    ensure!(head.starts_with(&format!("CONNECT {BEHIND_THE_TUNNEL} ")));
    let mut server = TcpStream::connect(server).await?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    client.flush().await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await?;
    Ok(())
}
