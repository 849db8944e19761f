//! Watches in protobuf. The objects are those of a real server's list.

use proptest::prelude::*;
use prost::encoding::bytes::encode;

use super::super::{
    events::{Event, EventChange, EventReader},
    request::{ApiFailure, MAGIC, unwrap_envelope},
};
use crate::inputs::source::{
    seeded,
    wire::{
        Decoded, Service, Wire,
        protobuf::{Fields, Payload},
    },
};

fn field(number: u32, content: &[u8]) -> Vec<u8> {
    let mut message = Vec::new();
    encode(number, &content.to_vec(), &mut message);
    message
}

fn frame(r#type: &str, object: &[u8]) -> Vec<u8> {
    let envelope = [MAGIC, &field(2, object)].concat();
    let event = [field(1, r#type.as_bytes()), field(2, &field(1, &envelope))].concat();
    [&(event.len() as u32).to_be_bytes(), &event[..]].concat()
}

fn stream() -> Vec<u8> {
    let mut list = Fields(unwrap_envelope(include_bytes!("../list/testdata/services.pb")).unwrap());
    let items = std::iter::from_fn(|| list.take()).filter_map(|field| match field {
        (2, Payload::Bytes(item)) => Some(item),
        _ => None,
    });
    let types = ["ADDED", "MODIFIED", "DELETED"].into_iter();
    let changes = types.zip(items).map(|(r#type, item)| frame(r#type, item));
    let bookmark = frame("BOOKMARK", &field(1, &field(6, b"999")));
    changes.chain([bookmark]).flatten().collect()
}

fn read(data: &[u8], step: usize) -> Result<Vec<Event>, ApiFailure> {
    let (mut reader, mut events) = (EventReader::new(Service::PROTOBUF), Vec::new());
    for part in data.chunks(step) {
        reader.push(part);
        while let Some(event) = reader.next::<Service>()? {
            events.push(event);
        }
    }
    Ok(events)
}

#[test]
fn events_are_read_wherever_they_are_split() {
    let whole = read(&stream(), usize::MAX).unwrap();
    assert!(matches!(
        Vec::from_iter(whole.iter().map(|event| &event.change))[..],
        [
            EventChange::Applied(Decoded::Object(_)),
            EventChange::Applied(Decoded::Object(_)),
            EventChange::Deleted(Decoded::Object(_)),
            EventChange::Bookmark
        ]
    ));
    assert_eq!(whole[3].version, "999");
    for step in [1, 7, 100] {
        assert_eq!(read(&stream(), step).unwrap(), whole);
    }
}

#[test]
fn an_error_keeps_its_code_and_its_delay() {
    // The code 410, and details that ask for 2 s.
    let status = [&[6 << 3, 0x9a, 0x03], &field(5, &[5 << 3, 2])[..]].concat();
    let failure = read(&frame("ERROR", &status), 64).unwrap_err();
    assert!(failure.is_about_version(), "{failure}");
    let details = failure.status().unwrap().details.as_ref();
    assert_eq!(details.unwrap().retry_after_seconds, 2);
}

#[test]
fn a_stream_that_is_out_of_step_is_given_up() {
    assert!(matches!(read(b"<html>", 64), Err(ApiFailure::Lost(_))));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn damage_never_panics(damage: Vec<(usize, u8)>, step in 1..300_usize) {
        let mut data = stream();
        let length = data.len();
        for (position, byte) in damage.into_iter().take(3) {
            data[position % length] = byte;
        }
        let _ = read(&data, step);
    }
}
