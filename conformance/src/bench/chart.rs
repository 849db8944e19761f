//! The headline figures as bars, each group to its own linear scale.

use super::results::{Figure, Key, Results, title};

const FIGURES: [Figure; 3] = [Figure::ColdStart, Figure::Change, Figure::PeakWithChildren];
const MARGIN: usize = 16;
const NAMES: usize = 140;
const PANEL: usize = 240;
const LONGEST_BAR: f64 = 150.0;
const LINE: usize = 24;

/// One row of panels for each size at which kube-proxy ran.
pub fn svg(results: &Results) -> String {
    let compared = |key: &Key| FIGURES.contains(&key.figure) && !key.proxy.is_portway();
    let (mut body, mut y) = (String::new(), 0);
    for (emulated, shape) in
        results.distinct(|key| compared(key).then_some((key.emulated, key.shape)))
    {
        let here = |key: &Key| (key.emulated, key.shape) == (emulated, shape);
        let proxies = results.distinct(|key| here(key).then_some(key.proxy));
        let place = if emulated { "emulated" } else { "native" };
        let heading = format!("{shape} endpoints, {place} (shorter is better)");
        y += LINE + 6;
        body += &text(MARGIN, y, r#" font-weight="bold""#, &heading);
        y += LINE;
        for (line, &proxy) in proxies.iter().enumerate() {
            body += &text(MARGIN, y + (line + 1) * LINE, "", title(proxy));
        }
        for (column, figure) in FIGURES.into_iter().enumerate() {
            let keys = proxies
                .iter()
                .map(|&proxy| Key::new(emulated, proxy, shape, figure));
            let x = MARGIN + NAMES + column * PANEL;
            body += &text(x, y, r##" fill="#57606a""##, figure.title());
            body += &bars(results, &keys.collect::<Vec<_>>(), x, y);
        }
        y += proxies.len() * LINE + 6;
    }
    let (width, height) = (MARGIN + NAMES + FIGURES.len() * PANEL, y + MARGIN);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="100%" height="100%" fill="white"/>
{body}</svg>
"##
    )
}

fn bars(results: &Results, keys: &[Key], x: usize, top: usize) -> String {
    let medians = keys
        .iter()
        .filter_map(|key| Some(results.series.get(key)?.median()));
    let longest = medians.fold(f64::MIN_POSITIVE, f64::max);
    let mut shapes = String::new();
    for (line, key) in keys.iter().enumerate() {
        let Some(series) = results.series.get(key) else {
            continue;
        };
        let y = top + (line + 1) * LINE;
        let length = (LONGEST_BAR * series.median() / longest).max(1.0) as usize;
        let colour = if key.proxy.is_portway() {
            "#0969da"
        } else {
            "#afb8c1"
        };
        shapes += &format!(
            r#"<rect x="{x}" y="{}" width="{length}" height="16" fill="{colour}"/>"#,
            y - 13
        );
        shapes += &text(x + length + 6, y, "", &series.headline(key.figure));
    }
    shapes
}

fn text(x: usize, y: usize, attributes: &str, words: &str) -> String {
    format!("<text x=\"{x}\" y=\"{y}\"{attributes}>{words}</text>\n")
}
