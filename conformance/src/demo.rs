//! The demonstration: portway on a file, with no cluster.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::net::{CLUSTER_CIDR, LAN, Network, Node, VIP_CIDR};
use crate::support::checkout;
use crate::traffic::{Dial, Frontend};
use crate::world::Kind;

const MANIFEST: &str = "examples/demo.yaml";

pub fn run(kind: Kind, logs: &Path, out: &mut dyn Write) -> Result<()> {
    let network = Network::new()?;
    let (node, pod) = (network.node(Node::A), network.pod(Node::A)?);
    // The addresses that the manifest names.
    let (outside, address) = (network.outside()?, LAN.nth(2 * 256 + 70));
    outside.add_addresses("eth0", address, LAN)?;
    let backends = [
        outside.serve_on("first", address, 30362)?,
        outside.serve_on("second", address, 30363)?,
    ];

    writeln!(
        out,
        "\n$ cat {MANIFEST}\n{}",
        std::fs::read_to_string(checkout(MANIFEST))?
    )?;
    let cluster_cidr = format!("--cluster-cidr={}", CLUSTER_CIDR.v4);
    let mode = if kind.uses_ipvs() {
        "--proxy-mode=ipvs"
    } else {
        "--proxy-mode=nftables"
    };
    let flags = [
        "--manifests",
        MANIFEST,
        mode,
        &cluster_cidr,
        "--conntrack-max-per-core=0",
        "--oom-score-adj=0",
    ];
    writeln!(out, "$ portway {} &", flags.join(" "))?;
    let portway = node.spawn(
        Command::new("portway")
            .args(flags)
            .current_dir(checkout(".")),
        &logs.join("portway.log"),
    )?;

    let frontend = Frontend::new([VIP_CIDR.nth(1).v4], 6379).tcp();
    pod.reaches(&frontend, &[&backends[0], &backends[1]])
        .with_context(|| portway.log())?;
    writeln!(out, "\nA pod at {} connects four times:", pod.ips.v4)?;
    for target in frontend.targets()?.repeat(4) {
        let reply = pod.ask(target, Dial::default())?;
        writeln!(
            out,
            "  {} is answered by {}, which sees the client as {}",
            target.address,
            reply.local,
            reply.source.ip()
        )?;
    }
    let listing = if kind.uses_ipvs() {
        "ipvsadm -Ln"
    } else {
        "nft list map inet portway tcp_slots4"
    };
    write!(out, "\n$ {listing}\n{}", node.sh(listing)?)?;
    Ok(())
}
