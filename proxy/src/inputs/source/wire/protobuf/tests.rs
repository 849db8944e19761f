//! Holds the schemas against the fields that the wire types really read.
//!
//! A derived `Deserialize` accepts a field's index in place of its name, and names a field that it
//! is given twice. Giving each index twice, at each depth, therefore makes it list its fields.

use std::collections::BTreeSet;

use serde::de::{
    IntoDeserializer,
    value::{MapDeserializer, SeqDeserializer},
};

use super::*;
use crate::inputs::source::wire::{Import, Node, Raw, Service, ServiceCidr, Slice, Wire};

#[derive(Clone, Copy)]
enum Step {
    /// Into a struct's field, by its index.
    Member(u64),
    /// Into a list.
    Item,
}

/// A document that holds one path and nothing else, with the last step taken twice.
#[derive(Clone, Copy)]
struct Repeated<'a>(&'a [Step]);

impl<'de> Deserializer<'de> for Repeated<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Some((step, rest)) = self.0.split_first() else {
            return visitor.visit_unit();
        };
        let values = std::iter::repeat_n(Repeated(rest), if rest.is_empty() { 2 } else { 1 });
        match *step {
            Step::Member(index) => {
                visitor.visit_map(MapDeserializer::new(values.map(|value| (index, value))))
            }
            Step::Item => visitor.visit_seq(SeqDeserializer::new(values)),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl IntoDeserializer<'_, Error> for Repeated<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The paths, such as `.spec.ports[].name`, of the fields that `W` reads below `steps`.
fn fields_read<W: Wire>(steps: &[Step], parent: &str) -> BTreeSet<String> {
    let mut paths = BTreeSet::new();
    for index in 0.. {
        let mut steps = [steps, &[Step::Member(index)]].concat();
        let Err(error) = Raw::<W>::deserialize(Repeated(&steps)) else {
            break;
        };
        let error = error.to_string();
        let name = error.strip_prefix("duplicate field ").expect(&error);
        let path = format!("{parent}.{}", name.trim_matches('`'));
        paths.extend(fields_read::<W>(&steps, &path));
        steps.push(Step::Item);
        paths.extend(fields_read::<W>(&steps, &format!("{path}[]")));
        paths.insert(path);
    }
    paths
}

fn fields_numbered(kind: Type, parent: &str) -> BTreeSet<String> {
    let mut paths = BTreeSet::new();
    match kind {
        Type::Message(schema) => {
            let numbers = BTreeSet::from_iter(schema.iter().map(|(number, ..)| number));
            assert_eq!(numbers.len(), schema.len(), "{parent} repeats a number");
            for (_, name, kind) in schema {
                let path = format!("{parent}.{name}");
                paths.extend(fields_numbered(*kind, &path));
                paths.insert(path);
            }
        }
        Type::List(item) => paths = fields_numbered(*item, &format!("{parent}[]")),
        _ => {}
    }
    paths
}

/// `absent` are fields of a shared struct that this kind does not have.
fn compare<W: Wire>(absent: &[&str]) {
    let Some(schema) = W::PROTOBUF else { return };
    let mut read = fields_read::<W>(&[], "");
    // A watch resumes from the version of the list, not from that of an item.
    for path in absent.iter().chain(&[".metadata.resourceVersion"]) {
        assert!(read.remove(*path), "{} does not read {path}", W::KIND);
    }
    let numbered = fields_numbered(Type::Message(schema), "");
    let lacking = Vec::from_iter(read.difference(&numbered));
    assert!(
        lacking.is_empty(),
        "the schema of {} lacks {lacking:?}",
        W::KIND
    );
    let unread = Vec::from_iter(numbered.difference(&read));
    assert!(unread.is_empty(), "{} does not read {unread:?}", W::KIND);
}

#[test]
fn every_field_that_is_read_has_its_protobuf_number() {
    compare::<Service>(&[]);
    compare::<Slice>(&[".ports[].targetPort", ".ports[].nodePort"]);
    compare::<Node>(&[]);
    // These are listed in JSON, and are checked from the day that they get a schema.
    compare::<Import>(&[]);
    compare::<ServiceCidr>(&[]);
}
