//! Lets a test shorten a long timer instead of waiting it out.

use std::time::Duration;

use jiff::SignedDuration;

/// `default`, unless the variable `PORTWAY_TEST_<name>` holds a duration such as `500ms`. These
/// variables are for the project's own suite, and are no part of the interface.
pub(crate) fn timer(name: &str, default: Duration) -> Duration {
    let Ok(text) = std::env::var(format!("PORTWAY_TEST_{name}")) else {
        return default;
    };
    match text.parse::<SignedDuration>() {
        Ok(duration) if duration.is_positive() => duration.unsigned_abs(),
        _ => {
            tracing::warn!(
                "ignoring PORTWAY_TEST_{name}={text:?}; expected a duration such as 500ms"
            );
            default
        }
    }
}
