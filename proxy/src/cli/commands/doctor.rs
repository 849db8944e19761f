//! `portway doctor`: whether this node and its cluster have what the proxy needs.

use super::{
    Exit, objects, output,
    output::{BAD, Cell, DOUBTFUL, GOOD, plain, styled},
};
use crate::{
    admin::socket,
    cli::{Cli, Format, Output},
    doctor,
    doctor::{Finding, Level},
};

pub async fn doctor(format: &Format, cli: &Cli) -> anyhow::Result<Exit> {
    let proxy = socket::proxy().await;
    let config = objects::config_of(cli, proxy.as_ref().ok())?;
    let findings = doctor::examine(&config, &proxy).await;
    match format.output {
        Output::Json => output::print_json(&serde_json::json!({ "findings": findings }))?,
        Output::Table => output::print(&render(&findings))?,
    }
    Ok(Exit::judge(
        findings.iter().all(|finding| finding.level != Level::Fail),
    ))
}

fn render(findings: &[Finding]) -> String {
    let mut rows = Vec::new();
    for finding in findings {
        let level = match finding.level {
            Level::Ok => styled(GOOD, "ok"),
            Level::Skip => plain("skip"),
            Level::Warn => styled(DOUBTFUL, "WARN"),
            Level::Fail => styled(BAD, "FAIL"),
        };
        rows.push([level, plain(finding.check), plain(&finding.message)]);
        let remedy = finding.remedy.iter().map(|remedy| format!("Fix: {remedy}"));
        let commands = finding
            .commands
            .iter()
            .map(|command| format!("  {command}"));
        rows.extend(
            (remedy.chain(commands)).map(|line| [Cell::default(), Cell::default(), plain(line)]),
        );
    }
    let count = |level| {
        findings
            .iter()
            .filter(|finding| finding.level == level)
            .count()
    };
    let summary = match (count(Level::Fail), count(Level::Warn)) {
        (0, 0) => styled(GOOD, "No problems found."),
        (failures, warnings) => styled(
            if failures > 0 { BAD } else { DOUBTFUL },
            format!(
                "{}, {}.",
                output::count(failures, "failure"),
                output::count(warnings, "warning")
            ),
        ),
    };
    format!("{}\n{summary}\n", output::table([""; 3], rows))
}
