//! Grows the data set on request. It runs beside the API server, never under emulation.
//!
//! A request is a [`Shape`] on one line; the answer is a line too, empty unless it is an error.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use super::dataset::{Dataset, NAMESPACES, Name, Shape, Slice};
use super::{backend, usage};
use crate::cluster::Api;
use crate::net::{Pair, SERVICE_CIDR};
use crate::support::wait::eventually;
use crate::traffic::{Protocol, Target};

const PORT: u16 = 6400;

/// The `kubernetes` Service. The backend stands in for the API server.
pub fn kubernetes() -> Target {
    Target {
        protocol: Protocol::Tcp,
        address: SocketAddr::new(SERVICE_CIDR.nth(1).v4, 443),
    }
}

pub fn dns() -> Target {
    Target {
        protocol: Protocol::Udp,
        address: SocketAddr::new(SERVICE_CIDR.nth(10).v4, 53),
    }
}

/// Serves in the background until the lab ends.
pub fn serve(connect: impl Fn() -> Result<Api> + Send + 'static) -> Result<()> {
    let listener = TcpListener::bind((Pair::LOOPBACK.v4, PORT))?;
    thread::spawn(move || {
        let mut loaded = None;
        for mut stream in listener.incoming().flatten() {
            let mut answer = || {
                let shape = serde_json::from_str(&read_line(&stream)?)?;
                if loaded != Some(shape) {
                    grow(&connect()?, loaded, shape)?;
                    loaded = Some(shape);
                }
                usage::await_quiet_machine()
            };
            let error = answer().err().map(|error| format!("{error:#}"));
            let _ = writeln!(stream, "{}", error.unwrap_or_default());
        }
    });
    Ok(())
}

/// Returns once the API server holds `shape` and has come to rest.
pub fn load(host: IpAddr, shape: Shape) -> Result<()> {
    let mut stream = TcpStream::connect((host, PORT))?;
    writeln!(stream, "{}", serde_json::to_string(&shape)?)?;
    let answer = read_line(&stream)?;
    ensure!(answer == "\n", "loading {shape}: {answer}");
    Ok(())
}

fn read_line(stream: &TcpStream) -> Result<String> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(line)
}

fn grow(api: &Api, from: Option<Shape>, to: Shape) -> Result<()> {
    let (dataset, start) = (Dataset::new(api), Instant::now());
    if from.is_none() {
        found(api, &dataset)?;
    }
    let existing = from.map_or(0, |from| from.services);
    ensure!(existing <= to.services, "the data set cannot shrink");
    let are_right = from.is_some_and(|from| from.endpoints == to.endpoints);
    let first = if are_right { existing } else { 0 };
    super::storage::store(api, first..to.services, existing, to)?;
    println!("Loaded {to} in {:.1} s", start.elapsed().as_secs_f32());
    Ok(())
}

/// The namespaces, and the two Services that a node needs first. Both come last in a list.
fn found(api: &Api, dataset: &Dataset) -> Result<()> {
    for n in 0..NAMESPACES {
        let name = Name::of(n).namespace;
        api.apply(
            &json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name } }),
        )?;
    }
    let name = Name::new("kube-system", "kube-dns");
    let spec = r#""ports":[{"name":"dns","protocol":"UDP","port":53}]"#;
    // The API server may still be creating its Service range.
    eventually(|| dataset.create_service(&name, dns().address.ip(), spec))?;
    let only = backend::FIRST..backend::FIRST + 1;
    let mut slice = Slice::new(&name).with(only.clone(), |_| false);
    slice.port = ("dns", "UDP");
    dataset.create_slice(&slice)?;

    let name = Name::new("default", "kubernetes");
    let mut slice = Slice::new(&name).with(only, |_| false);
    slice.port = ("https", "TCP");
    dataset.create_slice(&slice)
}
