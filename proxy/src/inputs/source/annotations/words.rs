//! Splits a value into items and words, forgiving what people add around them.

use super::MAX_ITEMS;
use crate::model::text::quote;

/// The items of a list, each as its words. `key = value` and `host : port` are one word. Comments,
/// list bullets, quotes and the brackets of a JSON list are dropped.
pub fn items(value: &str) -> Vec<Vec<String>> {
    let value = value.trim_matches(is_blank);
    let value = (value.strip_prefix('['))
        .filter(|rest| rest.trim_start().starts_with(is_quote))
        .and_then(|rest| rest.strip_suffix(']'))
        .unwrap_or(value);
    value
        .split(['\n', '\r'])
        .filter_map(|line| line.split('#').next())
        .flat_map(|line| line.split([',', ';', '，', '；']))
        .map(words_of_item)
        .filter(|words| !words.is_empty())
        .collect()
}

/// All words, for values whose items are one word each.
pub fn words(value: &str) -> Vec<String> {
    items(value).into_iter().flatten().collect()
}

fn words_of_item(item: &str) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    let parts = item.split(|c| is_blank(c) || is_quote(c));
    for part in parts.filter(|part| !matches!(*part, "" | "-")) {
        match words.last_mut() {
            Some(last) if belong_together(last, part) => last.push_str(part),
            _ => words.push(part.to_owned()),
        }
    }
    words
}

fn belong_together(left: &str, right: &str) -> bool {
    left.ends_with('=')
        || right.starts_with(['=', '%'])
        // A double colon is the edge of an IPv6 address.
        || (left.ends_with(':') && !left.ends_with("::"))
        || (right.starts_with(':') && !right.starts_with("::"))
}

fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}')
}

fn is_quote(c: char) -> bool {
    matches!(c, '"' | '\'' | '“' | '”' | '‘' | '’')
}

/// The problem with a value or an item.
pub fn expected(text: &str, what: &str) -> String {
    format!("found {}, expected {what}", quote(text.trim()))
}

/// Cuts a list at the limit.
pub fn limit<T>(list: &mut Vec<T>, problems: &mut Vec<String>) {
    if list.len() > MAX_ITEMS {
        let problem = format!(
            "found {} items, of which the first {MAX_ITEMS} count",
            list.len()
        );
        problems.insert(0, problem);
        list.truncate(MAX_ITEMS);
    }
}

pub fn port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|&port| port != 0)
}

pub const WEIGHT: &str = "a weight from 0 to 65535";

pub fn weight(text: &str) -> Option<u32> {
    text.parse::<u16>().ok().map(u32::from)
}

/// Whether text is one label of a DNS name.
pub fn is_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        && !text.starts_with('-')
        && !text.ends_with('-')
}
