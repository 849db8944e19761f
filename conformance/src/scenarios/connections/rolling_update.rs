//! Every backend is replaced, one at a time, as a Deployment does it.

use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario(no_scheduler_fails_a_connection).portway_only()]
}

fn no_scheduler_fails_a_connection(t: &Case) -> Result<()> {
    let client = t.pod(A)?;
    let pods = [
        t.backend(A, "old-a")?,
        t.backend(B, "old-b")?,
        t.backend(A, "new-a")?,
        t.backend(B, "new-b")?,
    ];
    let mut services = Vec::new();
    for scheduler in ["rr", "lc", "sh", "mh"] {
        let spec = |name: &str| {
            let spec = t.service(name).annotate("scheduler", scheduler);
            spec.named_port("http", Tcp, 80).named_port("dns", Udp, 80)
        };
        services.extend([
            spec(scheduler).apply()?,
            spec(&format!("{scheduler}-sticky")).affinity(600).apply()?,
        ]);
    }
    let list = |backends: &[&Backend]| {
        in_parallel(&services, |service| service.endpoints(backends))?;
        t.settle()
    };
    let frontends = Frontend(
        services
            .iter()
            .flat_map(|service| service.cluster_ip(80).0)
            .collect(),
    );
    list(&[&pods[0], &pods[1]])?;
    let datagrams = client.open(&frontends.udp())?;
    let load = client.load_reusing_ports(&frontends)?;

    for step in 0..2 {
        // So that every port has been used before the step, and is used again after it.
        load.has_gone_round(step + 1)?;
        let [leaving, staying, coming] = [0, 1, 2].map(|offset| &pods[step + offset]);
        let streams = client.open(&frontends.tcp())?;
        list(&[&leaving.terminating(), staying, coming])?;
        let answers = client.tally(&frontends.tcp(), 2)?;
        ensure!(
            answers.of(leaving).0.is_empty(),
            "new connections go to {:?}",
            answers.counts()
        );
        datagrams.are_alive()?;
        list(&[staying, coming])?;
        streams.are_alive()?;
        leaving.stop();
        for flow in &datagrams.0 {
            flow.set_timeout(Duration::from_secs(1))?;
            eventually(|| Ok(flow.ask()?))
                .with_context(|| format!("the flow to {} should move", flow.target))?;
        }
    }
    load.has_gone_round(3)?;
    let connections = load.lost_nothing()?.0.len() / 2;
    // Where IPVS drops the SYN of a reused port, nearly every connection sends two.
    let counters = client.run(&["nstat", "-asz", "TcpExtTCPSynRetrans"])?;
    let resent: usize = (counters.split_whitespace().nth(2).context("no counter")?).parse()?;
    ensure!(resent < connections / 4, "{resent} SYNs for {connections}");
    Ok(())
}
