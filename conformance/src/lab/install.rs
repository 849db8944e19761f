//! Runs the scenarios of installation, one after another on one guest.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::Options;
use crate::guest_cluster::{Materials, network};
use crate::scenarios::install::{self, Machines, Walk};

pub fn selection(names: &[String]) -> Result<Vec<Walk>> {
    let mut walks = install::walks();
    for name in names {
        ensure!(
            walks.iter().any(|walk| walk.name.contains(name)),
            "no scenario is named like {name:?}; see --list"
        );
    }
    walks.retain(|walk| names.is_empty() || names.iter().any(|name| walk.name.contains(name)));
    Ok(walks)
}

/// Returns whether everything passed.
pub fn run(walks: &[Walk], options: &Options, image: &Path, directory: &Path) -> Result<bool> {
    let kernel = options.guest.clone();
    let materials = Materials {
        kernel: kernel.context("a kubelet runs only in a guest; pass --kernel 6.12")?,
        firmware: options.firmware.clone(),
        packages: options.node_packages.clone().context("no packages")?,
        image: image.to_owned(),
        cache: std::path::absolute(&options.logs)?.join("node-disk"),
    };
    crate::traffic::suit_emulator();
    let outside = network::build()?;
    let fresh =
        |boot: usize| Machines::new(&materials, &outside, directory.join(format!("boot-{boot}")));
    let (mut machines, mut failed) = (fresh(1), 0);
    println!(
        "Running {} scenarios; logs are in {}",
        walks.len(),
        directory.display()
    );
    for walk in walks {
        let start = Instant::now();
        let result = (walk.run)(&mut machines);
        let (name, seconds) = (walk.name, start.elapsed().as_secs());
        match result {
            Ok(()) => println!("ok      {name} ({seconds} s)"),
            Err(error) => {
                println!("FAILED  {name} ({seconds} s)\n        {error:#}");
                failed += 1;
                // Nobody knows what state it is in, so the next walk gets a new one.
                machines.shut_down();
                machines = fresh(failed + 1);
            }
        }
    }
    machines.shut_down();
    println!("{} passed, {failed} failed", walks.len() - failed);
    Ok(failed == 0)
}
