//! Cuts a long list into pages as it arrives. The API server's cache sends a whole list at once,
//! whatever limit is asked for, and kube's watcher would hold all of that text in memory.

use std::sync::Arc;

use http::{Request, Response};
use http_body_util::BodyExt;
use kube::{Client, client::Body};
use tokio::sync::Mutex;
use tower::BoxError;

const PAGE_BYTES: usize = 128 << 10;
/// Stands for the rest of the response that is being read.
const TOKEN: &str = "same-response";

pub fn paged(client: Client) -> Client {
    let unfinished = Arc::new(Mutex::new(None));
    let service = tower::service_fn(move |request: Request<Body>| {
        let (client, unfinished) = (client.clone(), unfinished.clone());
        async move {
            let query = request.uri().query().unwrap_or_default();
            let parameter = |name| {
                query
                    .split('&')
                    .find_map(|pair: &str| pair.strip_prefix(name))
            };
            if parameter("limit=").is_none() {
                return Ok(client.send(request).await?);
            }
            let mut unfinished = unfinished.lock().await;
            let (mut body, mut cutter) = match unfinished.take() {
                Some(rest) if parameter("continue=") == Some(TOKEN) => rest,
                _ => match client.send(request).await? {
                    response if response.status().is_success() => {
                        (response.into_body(), Cutter::default())
                    }
                    response => return Ok(response),
                },
            };
            while let Some(frame) = body.frame().await {
                if let Some(page) = frame?
                    .data_ref()
                    .and_then(|data| cutter.push(data, PAGE_BYTES))
                {
                    *unfinished = Some((body, cutter));
                    return Ok(Response::new(Body::from(page)));
                }
            }
            Ok::<_, BoxError>(Response::new(Body::from(cutter.text)))
        }
    });
    Client::new(service, "default")
}

/// Takes items out of the one array of a JSON object. What stays is that object with its last
/// items, so the version comes on the last page, and a list that breaks off does not parse.
#[derive(Default)]
struct Cutter {
    text: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// Where the items start, while inside the array.
    items: Option<usize>,
}

impl Cutter {
    fn push(&mut self, data: &[u8], page_bytes: usize) -> Option<Vec<u8>> {
        let mut last_comma = None;
        for (position, byte) in (self.text.len()..).zip(data) {
            if self.in_string {
                self.in_string = self.escaped || *byte != b'"';
                self.escaped = !self.escaped && *byte == b'\\';
                continue;
            }
            match (byte, self.depth) {
                (b'"', _) => self.in_string = true,
                (b'[', 1) => (self.depth, self.items) = (2, Some(position + 1)),
                (b']', 2) => (self.depth, self.items) = (1, None),
                (b'{' | b'[', _) => self.depth += 1,
                (b'}' | b']', _) => self.depth = self.depth.saturating_sub(1),
                (b',', 2) if self.items.is_some() => last_comma = Some(position),
                _ => {}
            }
        }
        self.text.extend_from_slice(data);
        let (start, comma) = (self.items?, last_comma?);
        let items = self
            .text
            .get(start..comma)
            .filter(|it| it.len() >= page_bytes)?;
        let head = format!(r#"{{"metadata":{{"continue":"{TOKEN}"}},"items":["#);
        let page = [head.as_bytes(), items, b"]}"].concat();
        self.text.drain(start..=comma);
        Some(page)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn pages_hold_every_item_once_wherever_the_text_is_split() {
        let items = json!([{ "a": "},{\"]\\" }, 5, { "b": [1, { "c": [2, 3] }] }, "x,y", {}]);
        let metadata = r#""metadata":{"resourceVersion":"7","x":[1,2]}"#;
        for text in [
            format!(r#"{{{metadata},"items":{items}}}"#),
            format!(r#"{{"items":{items},{metadata}}}"#),
        ] {
            for size in 1..=text.len() {
                let mut cutter = Cutter::default();
                let mut pages: Vec<_> = text
                    .as_bytes()
                    .chunks(size)
                    .filter_map(|it| cutter.push(it, 1))
                    .collect();
                assert!(size > 1 || pages.len() == 4);
                pages.push(cutter.text);
                let pages: Vec<Value> = pages
                    .iter()
                    .map(|it| serde_json::from_slice(it).unwrap())
                    .collect();
                let found: Value = pages
                    .iter()
                    .flat_map(|it| it["items"].as_array().unwrap().clone())
                    .collect();
                assert_eq!(found, items);
                assert_eq!(pages.last().unwrap()["metadata"]["resourceVersion"], "7");
            }
        }
    }
}
