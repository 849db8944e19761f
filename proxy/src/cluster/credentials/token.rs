//! Bearer tokens. kube would send a file's last newline, and panics at one in any other token.

use anyhow::{Context, Result, ensure};
use http::HeaderValue;
use kube::config::AuthInfo;
use secrecy::ExposeSecret;

/// The last token that a `tokenFile` held. It stands in while the file is missing or empty.
#[derive(Clone)]
pub(in crate::cluster) struct FiledToken {
    path: String,
    bearer: HeaderValue,
}

/// Takes the tokens out of `user`, and returns the header of the one that counts.
pub(super) fn read(
    user: &mut AuthInfo,
    last: Option<FiledToken>,
) -> Result<(Option<HeaderValue>, Option<FiledToken>)> {
    let (inline, path) = (user.token.take(), user.token_file.take());
    if let Some(provider) = &user.auth_provider {
        let has = |key| provider.config.contains_key(key);
        ensure!(
            !has("cmd-path") || has("token-key") || has("id-token"),
            "the auth-provider has a cmd-path but no token-key; add one, or use an exec plugin"
        );
        let token = provider.config.get("id-token");
        let bearer = token.map(|token| header(token, "id-token")).transpose()?;
        user.auth_provider.take_if(|_| bearer.is_some());
        return Ok((bearer, None));
    }
    if user.username.is_some() && user.password.is_some() {
        return Ok((None, None));
    }
    // The file is the one that gets renewed, so it wins.
    if let Some(path) = path {
        let last = last.filter(|last| last.path == path);
        match (from_file(path), last) {
            (Ok(filed), _) | (Err(_), Some(filed)) => {
                return Ok((Some(filed.bearer.clone()), Some(filed)));
            }
            (Err(error), None) if inline.is_none() => return Err(error),
            (Err(_), None) => {}
        }
    }
    let bearer = inline.map(|token| header(token.expose_secret(), "token"));
    Ok((bearer.transpose()?, None))
}

fn from_file(path: String) -> Result<FiledToken> {
    let origin = format!("tokenFile {path}");
    let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {origin}"))?;
    let bearer = header(&text, &origin)?;
    Ok(FiledToken { path, bearer })
}

pub(super) fn header(token: &str, origin: &str) -> Result<HeaderValue> {
    let token = Some(token.trim()).filter(|token| !token.is_empty());
    let value = token.and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
    let mut value = value.with_context(|| {
        format!("{origin} is empty or has a control character; it must be one token, on one line")
    })?;
    value.set_sensitive(true);
    Ok(value)
}
