//! `testdata` holds the same lists as kube-apiserver 1.34 sends them in each format. Every field
//! that portway reads has a value there other than its default.

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::inputs::source::{
    seeded,
    wire::{Node, Service, Slice},
};

const SERVICES: &[u8] = include_bytes!("testdata/services.pb");

fn read(
    mut reader: impl Reader,
    data: &[u8],
    step: usize,
) -> Result<(Listing, Position), BoxError> {
    let mut listing = Listing::default();
    for part in data.chunks(step) {
        reader.push(part, &mut listing)?;
    }
    let position = reader.finish(&mut listing)?;
    Ok((listing, position))
}

fn binary<W: Wire>() -> protobuf::ProtobufPage<W> {
    protobuf::ProtobufPage::new(W::PROTOBUF.unwrap())
}

fn formats_agree<W: Wire>(json: &[u8], protobuf: &[u8], count: usize) {
    let expected = read(json::JsonPage::<W>::default(), json, json.len()).unwrap();
    assert_eq!(expected.0.objects.len(), count);
    assert!(!expected.1.resource_version.is_empty());
    for step in [1, 7, 100, 100_000] {
        assert_eq!(read(binary::<W>(), protobuf, step).unwrap(), expected);
        let again = read(json::JsonPage::<W>::default(), json, step);
        assert_eq!(again.unwrap(), expected);
    }
}

#[test]
fn both_formats_give_the_same_objects_wherever_they_are_split() {
    formats_agree::<Service>(include_bytes!("testdata/services.json"), SERVICES, 3);
    formats_agree::<Slice>(
        include_bytes!("testdata/slices.json"),
        include_bytes!("testdata/slices.pb"),
        2,
    );
    formats_agree::<Node>(
        include_bytes!("testdata/nodes.json"),
        include_bytes!("testdata/nodes.pb"),
        2,
    );
}

#[test]
fn a_list_that_breaks_off_is_never_taken_for_a_whole_one() {
    // The envelope ends with two empty fields.
    for end in 0..SERVICES.len() - 4 {
        assert!(read(binary::<Service>(), &SERVICES[..end], 64).is_err());
    }
    let text = include_bytes!("testdata/services.json").trim_ascii_end();
    for end in (0..text.len()).rev().step_by(5) {
        assert!(read(json::JsonPage::<Service>::default(), &text[..end], 64).is_err());
    }
}

#[test]
fn a_compressed_list_is_read_wherever_it_is_split_and_only_if_whole() {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(SERVICES).unwrap();
    let data = encoder.finish().unwrap();
    let reader = || Compressed::new(Box::new(binary::<Service>()));
    let expected = read(binary::<Service>(), SERVICES, 64).unwrap();
    for step in [1, 7, 100_000] {
        assert_eq!(read(reader(), &data, step).unwrap(), expected);
    }
    for end in 0..data.len() {
        assert!(read(reader(), &data[..end], 64).is_err());
    }
    assert!(read(reader(), &[&data[..], b"more"].concat(), 64).is_err());
}

#[test]
fn punctuation_in_text_cuts_no_item() {
    let item = |name| json!({ "metadata": { "name": name, "x": "},{\"]\\" }, "spec": {} });
    let items = json!([item("a"), 5, item("b")]);
    let metadata = r#""metadata":{"resourceVersion":"7","x":[1,2]}"#;
    for text in [
        format!(r#"{{{metadata},"items":{items}}}"#),
        format!(r#"{{"items":{items},{metadata}}}"#),
    ] {
        for step in 1..=text.len() {
            let page = json::JsonPage::<Service>::default();
            let (listing, position) = read(page, text.as_bytes(), step).unwrap();
            assert_eq!((listing.objects.len(), listing.unreadable.len()), (2, 1));
            assert_eq!(position.resource_version, "7");
        }
    }
}

#[test]
fn a_refusal_keeps_its_message() {
    let refusal = include_bytes!("testdata/refusal.pb");
    let status = request::protobuf_status(request::unwrap_envelope(refusal).unwrap());
    assert_eq!(status.code, 400);
    assert!(status.message.contains("continue"), "{status:?}");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn damage_never_panics(damage: Vec<(usize, u8)>, step in 1..300_usize) {
        let mut data = SERVICES.to_vec();
        for (position, byte) in damage.into_iter().take(3) {
            data[position % SERVICES.len()] = byte;
        }
        let _ = read(binary::<Service>(), &data, step);
    }
}
