//! Cuts a watch's stream into events, in either format.

use bytes::{Buf, BytesMut};
use serde::Deserialize;
use serde_json::value::RawValue;
use tower::BoxError;

use super::request::{ApiFailure, protobuf_status, text, unwrap_envelope};
use crate::{
    inputs::source::wire::{
        Decoded, Raw, Wire, protobuf,
        protobuf::{Fields, schema::Schema},
    },
    model::Origin,
};

const EVENT_TYPE: u64 = 1;
const EVENT_OBJECT: u64 = 2;
const OBJECT_BYTES: u64 = 1;
const METADATA: u64 = 1;
const METADATA_VERSION: u64 = 6;
/// Far above what etcd stores. A greater length means that the stream is out of step.
const LONGEST_FRAME: usize = 64 << 20;

#[derive(Debug, PartialEq)]
pub struct Event {
    pub change: EventChange,
    /// Where a watch resumes after this event.
    pub version: String,
}

#[derive(Debug, PartialEq)]
pub enum EventChange {
    Applied(Decoded),
    Deleted(Decoded),
    Bookmark,
}

pub struct EventReader {
    /// `None` for JSON.
    schema: Option<Schema>,
    unread: BytesMut,
    /// So much of `unread` holds no end of a line.
    searched: usize,
}

impl EventReader {
    pub fn new(schema: Option<Schema>) -> Self {
        Self {
            schema,
            unread: BytesMut::new(),
            searched: 0,
        }
    }

    pub fn push(&mut self, data: &[u8]) {
        self.unread.extend_from_slice(data);
    }

    /// `None` until a whole event has arrived.
    pub fn next<W: Wire>(&mut self) -> Result<Option<Event>, ApiFailure> {
        let Some(schema) = self.schema else {
            return self.line().map(|line| from_json::<W>(&line)).transpose();
        };
        let frame = self.frame()?;
        (frame.map(|frame| from_protobuf::<W>(&frame, schema))).transpose()
    }

    fn line(&mut self) -> Option<BytesMut> {
        let start = std::mem::replace(&mut self.searched, self.unread.len());
        let mut fresh = self.unread[start..].iter();
        let end = start + fresh.position(|byte| *byte == b'\n')?;
        self.searched = 0;
        Some(self.unread.split_to(end + 1))
    }

    /// Each has its length before it.
    fn frame(&mut self) -> Result<Option<BytesMut>, ApiFailure> {
        let Some((length, rest)) = self.unread.split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(*length) as usize;
        if length > LONGEST_FRAME {
            return Err(lost(format!("an event claims to have {length} bytes")));
        }
        if rest.len() < length {
            return Ok(None);
        }
        self.unread.advance(size_of::<u32>());
        Ok(Some(self.unread.split_to(length)))
    }
}

fn from_json<W: Wire>(line: &[u8]) -> Result<Event, ApiFailure> {
    #[derive(Deserialize)]
    struct Line<'a> {
        r#type: &'a str,
        object: &'a RawValue,
    }
    let Line { r#type, object } = serde_json::from_slice(line).map_err(lost)?;
    if r#type == "ERROR" {
        return Err(serde_json::from_str(object.get()).map_or_else(lost, ApiFailure::Status));
    }
    let object: Raw<W> = serde_json::from_str(object.get()).map_err(lost)?;
    let (decoded, version) = object.decode(Origin::Api);
    event(r#type, decoded, version.unwrap_or_default())
}

fn from_protobuf<W: Wire>(frame: &[u8], schema: Schema) -> Result<Event, ApiFailure> {
    let r#type = text(frame, EVENT_TYPE);
    let object = Fields(Fields(frame).bytes(EVENT_OBJECT)).bytes(OBJECT_BYTES);
    let object = unwrap_envelope(object).ok_or_else(|| lost("an event has no object"))?;
    if r#type == "ERROR" {
        return Err(ApiFailure::Status(protobuf_status(object).into()));
    }
    let version = text(Fields(object).bytes(METADATA), METADATA_VERSION);
    let object: Raw<W> = protobuf::decode(object, schema).map_err(lost)?;
    event(&r#type, object.decode(Origin::Api).0, version)
}

fn event(r#type: &str, decoded: Decoded, version: String) -> Result<Event, ApiFailure> {
    let change = match r#type {
        _ if version.is_empty() => return Err(lost("an event has no resourceVersion")),
        "ADDED" | "MODIFIED" => EventChange::Applied(decoded),
        "DELETED" => EventChange::Deleted(decoded),
        "BOOKMARK" => EventChange::Bookmark,
        other => return Err(lost(format!("an event is of the unknown type {other:?}"))),
    };
    Ok(Event { change, version })
}

fn lost(cause: impl Into<BoxError>) -> ApiFailure {
    ApiFailure::Lost(cause.into())
}
