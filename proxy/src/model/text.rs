//! Users' text in messages.

/// Quoted, escaped and cut short, so that any value is safe in a log line or an Event.
pub fn quote(text: &str) -> String {
    const LONGEST: usize = 80;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The word that `typed` is probably a misspelling of.
pub fn nearest<'a>(typed: &str, words: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_ascii_lowercase();
    words
        .into_iter()
        .filter(|word| word.len().abs_diff(typed.len()) <= 3)
        .map(|word| {
            (
                strsim::osa_distance(&typed, &word.to_ascii_lowercase()),
                word,
            )
        })
        .filter(|(distance, word)| *distance <= (word.len() / 3).min(3))
        .min()
        .map(|(_, word)| word)
}
