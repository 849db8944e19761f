//! A page in protobuf: four magic bytes, then an envelope that holds the list.

use std::marker::PhantomData;

use tower::BoxError;

use super::{
    super::request::{ENVELOPE_CONTENT, MAGIC, text},
    Listing, Position, Reader,
};
use crate::inputs::source::wire::{
    Wire, protobuf,
    protobuf::{Fields, Payload, schema::Schema},
};

const LIST_METADATA: u64 = 1;
const LIST_ITEMS: u64 = 2;
const METADATA_VERSION: u64 = 2;
const METADATA_CONTINUE: u64 = 3;

enum Place {
    Start,
    Envelope,
    /// With so many bytes to go.
    List(u64),
}

pub struct ProtobufPage<W> {
    schema: Schema,
    unread: Vec<u8>,
    place: Place,
    position: Position,
    wire: PhantomData<fn() -> W>,
}

impl<W> ProtobufPage<W> {
    pub fn new(schema: Schema) -> Self {
        Self {
            schema,
            unread: Vec::new(),
            place: Place::Start,
            position: Position::default(),
            wire: PhantomData,
        }
    }
}

impl<W: Wire> Reader for ProtobufPage<W> {
    fn push(&mut self, data: &[u8], listing: &mut Listing) -> Result<(), BoxError> {
        self.unread.extend_from_slice(data);
        let mut fields = Fields(&self.unread);
        loop {
            match self.place {
                Place::Start => match fields.0.split_off(..MAGIC.len()) {
                    Some(MAGIC) => self.place = Place::Envelope,
                    Some(_) => return Err("the list is not in Kubernetes' protobuf".into()),
                    None => break,
                },
                Place::Envelope => match fields.enter(ENVELOPE_CONTENT) {
                    Some(length) => self.place = Place::List(length),
                    None if fields.take().is_some() => {}
                    None => break,
                },
                Place::List(0) => break,
                Place::List(left) => {
                    let before = fields.0.len();
                    match fields.take() {
                        Some((LIST_ITEMS, Payload::Bytes(item))) => {
                            listing.push::<W>(protobuf::decode(item, self.schema)?)
                        }
                        Some((LIST_METADATA, Payload::Bytes(metadata))) => {
                            self.position = Position {
                                resource_version: text(metadata, METADATA_VERSION),
                                r#continue: text(metadata, METADATA_CONTINUE),
                            }
                        }
                        Some(_) => {}
                        None => break,
                    }
                    let left = left.checked_sub((before - fields.0.len()) as u64);
                    self.place = Place::List(left.ok_or("an item runs past the list's end")?);
                }
            }
        }
        let read = self.unread.len() - fields.0.len();
        self.unread.drain(..read);
        Ok(())
    }

    fn finish(&mut self, _: &mut Listing) -> Result<Position, BoxError> {
        match self.place {
            Place::List(0) => Ok(std::mem::take(&mut self.position)),
            _ => Err("the list broke off".into()),
        }
    }
}
