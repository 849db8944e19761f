//! The results as Markdown tables.

use super::ratios;
use super::results::{Key, Results, title};

pub fn markdown(results: &Results) -> String {
    let mut text = String::from(
        "# Benchmark\n\nEach figure is a median, with the least and greatest sample and their number. \
         CPU includes child processes, and 100% is one core. Emulation makes starting a program \
         unduly dear, which weighs on kube-proxy most. kube-proxy runs with iptables-legacy and no \
         minimum sync period.\n\n",
    );
    for (place, machine) in &results.machines {
        text += &format!("- {place}: {machine}\n");
    }

    text += "\n## Against kube-proxy\n\n";
    text += &header(&["Proxy", "Figure", "Ratio"]);
    for cells in ratios::rows(results) {
        text += &row(&cells);
    }

    for (emulated, shape) in results.distinct(|key| Some((key.emulated, key.shape))) {
        let here = |key: &Key| (key.emulated, key.shape) == (emulated, shape);
        let proxies = results.distinct(|key| here(key).then_some(key.proxy));
        let place = if emulated { "emulated" } else { "native" };
        text += &format!("\n## {shape} endpoints, {place}\n\n");
        let titles = proxies.iter().map(|&proxy| title(proxy));
        text += &header(&[""].into_iter().chain(titles).collect::<Vec<_>>());
        for figure in results.distinct(|key| here(key).then_some(key.figure)) {
            let mut cells = vec![figure.title().to_owned()];
            cells.extend(proxies.iter().map(|&proxy| {
                let series = results
                    .series
                    .get(&Key::new(emulated, proxy, shape, figure));
                series
                    .map(|series| series.summary(figure))
                    .unwrap_or_default()
            }));
            text += &row(&cells);
        }
    }
    text
}

fn header(titles: &[&str]) -> String {
    format!(
        "| {} |\n{}|\n",
        titles.join(" | "),
        "|---".repeat(titles.len())
    )
}

fn row(cells: &[String]) -> String {
    format!("| {} |\n", cells.join(" | "))
}
