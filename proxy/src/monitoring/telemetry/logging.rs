//! Logs on standard error, one line each, as text or as Kubernetes' JSON.

use std::{fmt, io::Write as _};

use serde_json::{Map, Value, json};
use tracing::{
    Event, Level, Subscriber,
    field::{Field, Visit},
    level_filters::LevelFilter,
};
use tracing_subscriber::{
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, FormattedFields, format::Writer},
    prelude::*,
    registry::LookupSpan,
};

use super::log_queue::{self, LogWriter};
use crate::config::{LogFormat, Logging};

/// Sets up logging for the process. Later calls do nothing. A command whose output is an answer is
/// `quiet`: it leaves out the news of its progress.
pub fn init(logging: &Logging, quiet: bool) {
    let (ours, libraries) = match logging.verbosity {
        0 if quiet => (LevelFilter::WARN, LevelFilter::ERROR),
        0..=2 => (LevelFilter::INFO, LevelFilter::ERROR),
        3..=4 => (LevelFilter::DEBUG, LevelFilter::WARN),
        _ => (LevelFilter::TRACE, LevelFilter::DEBUG),
    };
    let filter = Targets::new()
        .with_target("portway", ours)
        // It repeats each failed request, without saying what that was for.
        .with_target("kube_client::client::builder", LevelFilter::OFF)
        .with_default(libraries);
    let output = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(|| LogWriter)
        // Its report of a failed write would panic on the same closed stream.
        .log_internal_errors(false)
        .event_format(logging.format);
    let _ = tracing_subscriber::registry()
        .with(filter)
        .with(output)
        .try_init();
}

/// Reports the error that ends the process.
pub fn fatal(format: LogFormat, error: &anyhow::Error) {
    log_queue::urgently(|| match format {
        LogFormat::Json => tracing::error!(error = format!("{error:#}"), "exiting"),
        LogFormat::Text => drop(LogWriter.write_all(format!("portway: {error:#}\n").as_bytes())),
    });
    log_queue::flush();
}

#[derive(Default)]
struct Line {
    message: String,
    fields: Vec<(&'static str, Value)>,
}

impl Line {
    fn write_text(&self, out: &mut impl fmt::Write, level: Level) -> fmt::Result {
        write!(out, "{:.3} {level:>5} ", jiff::Timestamp::now())?;
        // Text from an object must not be able to start a line of its own.
        for c in self.message.chars() {
            if c.is_control() {
                write!(out, "{}", c.escape_default())?
            } else {
                out.write_char(c)?
            }
        }
        let is_word =
            |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic() && c != '"');
        for (name, value) in &self.fields {
            match value.as_str() {
                Some(text) if is_word(text) => write!(out, " {name}={text}")?,
                _ => write!(out, " {name}={value}")?,
            }
        }
        Ok(())
    }

    /// `ts`, `msg`, `v` and `err` are as in kube-proxy's JSON, where errors have no `v`.
    fn into_json(self, level: Level) -> Value {
        let key = |name| if name == "error" { "err" } else { name };
        let mut object: Map<_, _> = self
            .fields
            .into_iter()
            .map(|(name, value)| (key(name).into(), value))
            .collect();
        let milliseconds = jiff::Timestamp::now().as_microsecond() as f64 / 1000.0;
        object.insert("ts".into(), json!(milliseconds));
        object.insert("level".into(), json!(level.as_str().to_ascii_lowercase()));
        object.insert("msg".into(), json!(self.message));
        let verbosity = match level {
            Level::ERROR => None,
            Level::WARN | Level::INFO => Some(0),
            Level::DEBUG => Some(3),
            Level::TRACE => Some(5),
        };
        object.extend(verbosity.map(|v| ("v".into(), json!(v))));
        object.into()
    }
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.message.push_str(value),
            // The `log` bridge's bookkeeping.
            name if name.starts_with("log.") => {}
            name => self.fields.push((name, value.into())),
        }
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        if field.name() != "log.line" {
            self.fields.push((field.name(), value.into()));
        }
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.fields.push((field.name(), value.into()));
    }
}

impl<S, N> FormatEvent<S, N> for LogFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = Line::default();
        event.record(&mut line);
        for span in context.event_scope().into_iter().flatten() {
            if let Some(fields) = span.extensions().get::<FormattedFields<N>>() {
                line.fields.push((span.name(), fields.as_str().into()));
            }
        }
        let metadata = event.metadata();
        match self {
            Self::Text => line.write_text(&mut out, *metadata.level())?,
            Self::Json => {
                let caller = format!(
                    "{}:{}",
                    metadata.file().unwrap_or(metadata.target()),
                    metadata.line().unwrap_or(0)
                );
                line.fields.push(("caller", caller.into()));
                write!(out, "{}", line.into_json(*metadata.level()))?;
            }
        }
        out.write_char('\n')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logged(format: LogFormat) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let output = tracing_subscriber::fmt()
            .event_format(format)
            .with_writer(file.reopen().unwrap());
        tracing::subscriber::with_default(output.finish(), || {
            let _span = tracing::info_span!("watch", "Node").entered();
            tracing::warn!(count = 2, service = "a/b", error = %"two\nlines", "bad {}", "\n\u{1b}[31m");
        });
        std::fs::read_to_string(file).unwrap()
    }

    #[test]
    fn text_from_outside_stays_on_its_line() {
        let line = logged(LogFormat::Text);
        assert!(
            line.ends_with(
                "Z  WARN bad \\n\\u{1b}[31m count=2 service=a/b error=\"two\\nlines\" watch=Node\n"
            ),
            "{line}"
        );
    }

    #[test]
    fn json_has_kubernetes_keys() {
        let line: Value = serde_json::from_str(&logged(LogFormat::Json)).unwrap();
        let picked = ["msg", "v", "err", "count"].map(|key| &line[key]);
        assert_eq!(
            json!(picked),
            json!(["bad \n\u{1b}[31m", 0, "two\nlines", 2])
        );
        assert!(line["ts"].as_f64().unwrap() > 1e12);
    }
}
