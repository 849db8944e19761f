//! The `backends` annotation.

use super::words::{WEIGHT, expected, is_label, items, limit, port, weight};
use crate::{
    inputs::source::address::parse_ip,
    model::{Host, ListedBackend},
};

const BACKEND: &str =
    "an address or host name with an optional port, such as 192.0.2.1:80 or [fd00::1]:80";

/// `None` if nothing usable is listed, so that a mistake cannot replace working backends.
pub fn parse(value: &str, problems: &mut Vec<String>) -> Option<Vec<ListedBackend>> {
    // A bad backend keeps its place, so that its options do not go to the one before it.
    let mut entries: Vec<Option<ListedBackend>> = Vec::new();
    for item in items(value) {
        for (position, word) in item.iter().enumerate() {
            let word = word.to_ascii_lowercase();
            // Spaces separate backends too, as YAML folds lines into them.
            let is_host = position == 0 || word.contains(['.', ':']);
            if is_host && !is_option(&word) {
                let backend = backend(&word);
                if backend.is_none() {
                    problems.push(expected(&word, BACKEND));
                }
                entries.push(backend);
                continue;
            }
            match entries.last_mut() {
                Some(Some(backend)) => problems.extend(set_option(backend, &word).err()),
                Some(None) => {}
                None => problems.push(expected(&word, BACKEND)),
            }
        }
    }
    if entries.is_empty() && problems.is_empty() {
        problems.push(expected(value, BACKEND));
    }
    let mut backends: Vec<_> = entries.into_iter().flatten().collect();
    limit(&mut backends, problems);
    (!backends.is_empty()).then_some(backends)
}

fn is_option(word: &str) -> bool {
    word == "backup" || word.contains('=') || word.starts_with("weight:")
}

fn set_option(backend: &mut ListedBackend, word: &str) -> Result<(), String> {
    match word.split_once(['=', ':']).unwrap_or((word, "true")) {
        ("weight", text) => backend.weight = weight(text).ok_or_else(|| expected(word, WEIGHT))?,
        ("backup", "true") => backend.backup = true,
        ("backup", "false") => backend.backup = false,
        _ => return Err(expected(word, "weight=N or backup")),
    }
    Ok(())
}

fn backend(word: &str) -> Option<ListedBackend> {
    let (host, number) = if let Some(address) = parse_ip(word) {
        (Host::Address(address), None)
    } else if let Some(bracketed) = word.strip_prefix('[') {
        let (address, rest) = bracketed.split_once(']')?;
        let number = if rest.is_empty() {
            None
        } else {
            Some(port(rest.strip_prefix(':')?)?)
        };
        (Host::Address(parse_ip(address)?), number)
    } else if let Some((name, number)) = word.split_once(':') {
        (host(name)?, Some(port(number)?))
    } else {
        (host(word)?, None)
    };
    Some(ListedBackend {
        host,
        port: number,
        weight: 1,
        backup: false,
    })
}

fn host(text: &str) -> Option<Host> {
    if let Some(address) = parse_ip(text) {
        return Some(Host::Address(address));
    }
    let name = text.strip_suffix('.').unwrap_or(text);
    // No top-level domain starts with a digit: `10.0.0.256` is a mistyped address, not a name.
    let numeric = name
        .rsplit('.')
        .next()?
        .starts_with(|c: char| c.is_ascii_digit());
    let valid = name.len() <= 253
        && name
            .split('.')
            .all(|label| is_label(&label.replace('_', "x")));
    (valid && !numeric).then(|| Host::Name(text.into()))
}
