//! Runs a shell script in a world, for looking around.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::Options;
use crate::cluster::Api;
use crate::cluster::control_plane::ADMIN_TOKEN;
use crate::net::Node::{A, B};
use crate::world::World;

/// The script runs on the gateway and reaches the other hosts with `ip netns exec`.
pub fn run(script: &Path, options: &Options, api: &Api, directory: &Path) -> Result<bool> {
    let world = World::new(api, options.proxy, &directory.join("script"))?;
    if !options.bare {
        world.start_proxies(&[])?;
    }
    world.node(A).publish(A.name())?;
    world.node(B).publish(B.name())?;
    let hosts = [
        ("pod-a1", world.pod(A)?),
        ("pod-a2", world.pod(A)?),
        ("pod-b1", world.pod(B)?),
        ("outside", world.outside()?),
    ];
    let mut backends = Vec::new();
    for (name, host) in &hosts {
        host.publish(name)?;
        backends.push(host.serve(name, 8080)?);
        println!("{name} is {} and answers on port 8080", host.ips);
    }
    let mut bash = Command::new("bash");
    bash.arg(script).env(
        "KUBECONFIG",
        world.kubeconfig_with(World::api_address(), ADMIN_TOKEN)?,
    );
    bash.env(
        "PROXY_KUBECONFIG",
        world.kubeconfig(options.proxy.program())?,
    )
    .env("LOGS", &world.logs);
    Ok(world.gateway.enter(|| bash.spawn())?.wait()?.success())
}
