//! Measures the processor time that probing takes. Run as root:
//!
//!     cargo run --release --example probe-load -- --backends 5000 --probe 'tcp interval=5s'
//!
//! The backends are one child process in a network namespace of the run's own. Loopback delivers a
//! packet in its sender's time, so part of the backends' kernel work is counted too.

use std::{
    net::{Ipv4Addr, SocketAddr},
    os::fd::{AsFd, OwnedFd},
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use nix::{
    sched::{CloneFlags, unshare},
    sys::{
        resource::{UsageWho, getrusage},
        time::TimeValLike,
    },
};
use portway::{
    model::{ProbeTarget, Verdict},
    probe::Prober,
    source::annotations::probe::parse,
};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket},
    sync::mpsc,
    time::{sleep, timeout},
};

#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 5000)]
    backends: u16,
    /// A tcp or http probe, as the annotation takes it
    #[arg(long, default_value = "tcp interval=5s")]
    probe: String,
    #[arg(long, default_value_t = 30)]
    seconds: u64,
    /// Be the backends, on the listener that is standard input
    #[arg(long, hide = true)]
    serve: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if !args.serve {
        unshare(CloneFlags::CLONE_NEWNET)
            .context("cannot make a network namespace; run as root")?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    if args.serve {
        runtime.block_on(serve())
    } else {
        runtime.block_on(measure(args))
    }
}

async fn serve() -> Result<()> {
    let listener = TcpListener::from_std(std::io::stdin().as_fd().try_clone_to_owned()?.into())?;
    loop {
        let (mut stream, _) = listener.accept().await?;
        tokio::spawn(async move {
            while stream.read(&mut [0; 1024]).await? > 0 {
                stream
                    .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
                    .await?;
            }
            std::io::Result::Ok(())
        });
    }
}

async fn measure(args: Args) -> Result<()> {
    let (probe, problems) = parse(&args.probe);
    ensure!(problems.is_empty(), "--probe: {}", problems.join("; "));
    let probe = Arc::new(probe.context("no probe")?);

    let (connection, netlink, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    let loopback = rtnetlink::LinkUnspec::new_with_name("lo").up().build();
    netlink.link().set(loopback).execute().await?;
    let socket = TcpSocket::new_v4()?;
    socket.bind((Ipv4Addr::UNSPECIFIED, 80).into())?;
    let _backends = tokio::process::Command::new(std::env::current_exe()?)
        .arg("--serve")
        .stdin(Stdio::from(OwnedFd::from(socket.listen(4096)?.into_std()?)))
        .kill_on_drop(true)
        .spawn()?;

    let (sender, mut verdicts) = mpsc::unbounded_channel();
    let mut prober = Prober::new(sender);
    let mut registry = Registry::default();
    prober.register(&mut registry);
    for [high, low] in (0..args.backends).map(u16::to_be_bytes) {
        let address = SocketAddr::from(([127, 1, high, low], 80));
        prober.start(ProbeTarget {
            address,
            probe: probe.clone(),
        });
    }
    for _ in 0..args.backends {
        let verdict = timeout(Duration::from_secs(60), verdicts.recv()).await?;
        ensure!(
            matches!(verdict, Some((_, Verdict::Passing))),
            "{verdict:?}"
        );
    }
    sleep(probe.interval).await;

    let (start, busy_before, passes_before) = (Instant::now(), busy_seconds()?, passes(&registry)?);
    sleep(Duration::from_secs(args.seconds)).await;
    let elapsed = start.elapsed().as_secs_f64();
    ensure!(verdicts.is_empty(), "a backend failed during the run");
    println!(
        "{} backends, `{}`: {:.0} passes a second, {:.1}% of a core, {} MiB at the peak",
        args.backends,
        args.probe,
        (passes(&registry)? - passes_before) / elapsed,
        100.0 * (busy_seconds()? - busy_before) / elapsed,
        getrusage(UsageWho::RUSAGE_SELF)?.max_rss() / 1024,
    );
    Ok(())
}

fn busy_seconds() -> Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_SELF)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

fn passes(registry: &Registry) -> Result<f64> {
    let mut text = String::new();
    encode(&mut text, registry)?;
    let line = text
        .lines()
        .find(|line| line.starts_with("portway_probes_total") && line.contains("passing"));
    Ok(line
        .and_then(|line| line.rsplit(' ').next())
        .context("no probe passed")?
        .parse()?)
}
