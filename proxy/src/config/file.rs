//! Reads and writes KubeProxyConfiguration documents.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use serde_json::{Map, Value, json};
use serde_saphyr::DuplicateKeyPolicy;

use super::{
    Error, parse, settings,
    settings::{Setting, Syntax},
};

pub(super) const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
const KIND: &str = "KubeProxyConfiguration";
/// The most that a ConfigMap can hold.
const MAX_SIZE: u64 = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Fields {
    /// The text of each field that does not just ask for its default.
    pub given: BTreeMap<&'static str, String>,
    pub unknown: Vec<String>,
}

pub(super) fn read(path: &Path) -> Result<Fields, Error> {
    let bytes = read_bytes(path).map_err(|error| error.to_string());
    bytes
        .and_then(|bytes| parse(&bytes))
        .map_err(|cause| Error::File {
            path: path.into(),
            cause,
        })
}

pub(super) fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MAX_SIZE + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_SIZE {
        return Err(io::Error::other("larger than the limit of 1 MiB"));
    }
    Ok(bytes)
}

/// Other documents may stand beside ours, as in a kubeadm configuration.
fn parse(bytes: &[u8]) -> Result<Fields, String> {
    let mut options = serde_saphyr::Options::default();
    // kube-proxy starts with a repeated key, so we must too.
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    options.with_snippet = false;
    let documents: Vec<Value> = serde_saphyr::read_with_options(&mut &*bytes, options)
        .collect::<Result<_, _>>()
        .map_err(|error| error.to_string())?;
    let mut ours = documents.iter().filter(|document| document["kind"] == KIND);
    let Some(Value::Object(document)) = ours.next() else {
        let wrapped = documents
            .iter()
            .any(|document| document["kind"] == "ConfigMap");
        let hint = if wrapped {
            "; give the file inside the ConfigMap"
        } else {
            ""
        };
        return Err(format!("no document has `kind: {KIND}`{hint}"));
    };
    if ours.next().is_some() {
        return Err(format!("more than one document has `kind: {KIND}`"));
    }
    if document
        .get("apiVersion")
        .is_none_or(|version| version != API_VERSION)
    {
        return Err(format!("apiVersion: expected {API_VERSION}"));
    }
    let mut fields = Fields::default();
    fields.collect("", document)?;
    Ok(fields)
}

impl Fields {
    fn collect(&mut self, prefix: &str, section: &Map<String, Value>) -> Result<(), String> {
        for (key, value) in section {
            let path = format!("{prefix}{key}");
            let inner = format!("{path}.");
            if key.is_empty() {
                self.unknown.push(path);
            } else if let Some(setting) = settings::all().find(|setting| setting.field == path) {
                if let Some(text) = text(setting, value).map_err(|e| format!("{path}: {e}"))? {
                    self.given.insert(setting.field, text);
                }
            } else if settings::all().any(|setting| setting.field.starts_with(&inner)) {
                match value {
                    Value::Object(section) => self.collect(&inner, section)?,
                    Value::Null => {}
                    _ => return Err(format!("{path}: expected a section of fields, not {value}")),
                }
            } else if !matches!(&*path, "apiVersion" | "kind") {
                self.unknown.push(path);
            }
        }
        Ok(())
    }
}

/// A value as its flag would spell it, or `None` if it stands for the default.
fn text(setting: &Setting, value: &Value) -> Result<Option<String>, String> {
    let plain = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), |text| text.trim().to_owned())
    };
    let is_list = matches!(setting.kind, Syntax::List(_) | Syntax::Gates);
    let is_ignored = setting.help.is_empty();
    let text = match value {
        Value::Null => return Ok(None),
        Value::Array(items) if is_list => items
            .iter()
            .filter(|item| !item.is_null())
            .map(plain)
            .collect::<Vec<_>>()
            .join(","),
        Value::Object(entries) if setting.kind == Syntax::Gates || is_list && is_ignored => entries
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect::<Vec<_>>()
            .join(","),
        Value::Array(_) | Value::Object(_) => {
            let expected = if is_list { "a list" } else { "a single value" };
            return Err(format!("expected {expected}, not {value}"));
        }
        scalar => plain(scalar),
    };
    let is_zero = match setting.kind {
        Syntax::Switch => parse::boolean(&text) == Ok(false),
        Syntax::Number => text.parse() == Ok(0.0),
        Syntax::Duration => parse::duration(&text).is_ok_and(|duration| duration.is_zero()),
        _ => is_ignored && text == "0",
    };
    Ok((!text.is_empty() && (!is_zero || setting.nullable)).then_some(text))
}

/// A document with every field that portway reads.
pub(super) fn document(text_of: impl Fn(&Setting) -> String) -> Value {
    let mut document = json!({ "apiVersion": API_VERSION, "kind": KIND });
    for setting in settings::KUBE_PROXY
        .iter()
        .filter(|setting| !setting.field.is_empty())
    {
        let text = text_of(setting);
        let slot = setting
            .field
            .split('.')
            .fold(&mut document, |section, key| &mut section[key]);
        *slot = match setting.kind {
            Syntax::Switch => json!(parse::boolean(&text).ok()),
            Syntax::Number => json!(text.parse::<i64>().ok()),
            Syntax::List(_) => json!(parse::items(&text).collect::<Vec<_>>()),
            Syntax::Gates => (parse::items(&text).filter_map(|gate| gate.split_once('=')))
                .map(|(gate, value)| (gate, json!(parse::boolean(value).ok())))
                .collect(),
            _ => json!(text),
        };
    }
    document
}

/// For `--write-config-to`.
pub fn write_defaults(path: &Path) -> Result<(), Error> {
    serde_saphyr::to_string(&document(|setting| setting.default.into()))
        .map_err(io::Error::other)
        .and_then(|yaml| fs::write(path, yaml))
        .map_err(|error| Error::File {
            path: path.into(),
            cause: error.to_string(),
        })
}
