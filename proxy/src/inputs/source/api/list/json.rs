//! A page in JSON, the only format that custom resources have.

use std::marker::PhantomData;

use serde::Deserialize;
use tower::BoxError;

use super::{Listing, Position, Reader};
use crate::inputs::source::wire::{Raw, Wire};

/// Takes items out of the one array of a JSON object. What stays is that object with its last
/// item, so a page that breaks off does not parse.
pub struct JsonPage<W> {
    text: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// Where the items start, while inside the array.
    items: Option<usize>,
    wire: PhantomData<fn() -> W>,
}

impl<W> Default for JsonPage<W> {
    fn default() -> Self {
        Self {
            text: Vec::new(),
            depth: 0,
            in_string: false,
            escaped: false,
            items: None,
            wire: PhantomData,
        }
    }
}

#[derive(Deserialize)]
#[serde(bound = "")]
struct Rest<W: Wire> {
    metadata: Position,
    items: Option<Vec<Raw<W>>>,
}

impl<W: Wire> Reader for JsonPage<W> {
    fn push(&mut self, data: &[u8], listing: &mut Listing) -> Result<(), BoxError> {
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
        if let Some((start, comma)) = self.items.zip(last_comma).filter(|(a, b)| a <= b) {
            let items = [b"[", &self.text[start..comma], b"]"].concat();
            let items: Vec<Raw<W>> = serde_json::from_slice(&items)?;
            items.into_iter().for_each(|item| listing.push(item));
            self.text.drain(start..=comma);
        }
        Ok(())
    }

    fn finish(&mut self, listing: &mut Listing) -> Result<Position, BoxError> {
        let Rest::<W> { metadata, items } = serde_json::from_slice(&self.text)?;
        (items.into_iter().flatten()).for_each(|item| listing.push(item));
        Ok(metadata)
    }
}
