//! What the other scenarios rely on the lab for.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::scenarios::prelude::*;
use crate::traffic::{Health, Relay, Speech};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario(servers_restart_while_programs_start)
            .portway_only()
            .whatever_the_path(),
    ]
}

fn servers_restart_while_programs_start(t: &Case) -> Result<()> {
    let (pod, done) = (t.pod(A)?, AtomicBool::new(false));
    let relayed = SocketAddr::new(pod.ips.v4, 6443);
    let restart = || {
        pod.serve("a", 8080).context("backend")?.stop();
        drop(Relay::start(&pod, relayed, relayed).context("relay")?);
        for speech in [Speech::Tcp, Speech::Udp] {
            drop((pod.serve_health(speech, 8081, Health::Well)).context("health server")?);
        }
        anyhow::Ok(())
    };
    let start_programs = || {
        while !done.load(Ordering::SeqCst) {
            pod.run(&["true"])?;
        }
        anyhow::Ok(())
    };
    std::thread::scope(|scope| {
        let programs = scope.spawn(start_programs);
        let restarted = (0..50).try_for_each(|_| restart());
        done.store(true, Ordering::SeqCst);
        restarted.and(programs.join().ok().context("panicked")?)
    })
}
