//! Set elements and their netlink form.

use std::{borrow::Cow, net::IpAddr};

use nix::libc::NFT_JUMP;

use crate::{
    Field, Set,
    netlink::{Writer, find, text},
};

// From linux/netfilter/nf_tables.h.
const LIST_ELEM: u16 = 1;
const ELEM_KEY: u16 = 1;
const ELEM_DATA: u16 = 2;
const ELEM_KEY_END: u16 = 10;
const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const VERDICT_CODE: u16 = 1;
const VERDICT_CHAIN: u16 = 2;

/// One part of an element's key or value; see [`Field`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Value {
    /// An address of either family.
    Address(IpAddr),
    /// An IANA protocol number.
    Protocol(u8),
    /// A transport port.
    Port(u16),
    /// A number as `numgen` and `jhash` give it.
    Number(u32),
    /// A jump to the named chain.
    Jump(String),
}

/// An element of a set or a map.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Element {
    /// The name of its set.
    pub set: Cow<'static, str>,
    /// Its key; the first key of a range.
    pub key: Vec<Value>,
    /// The last key of a range; otherwise empty.
    pub end: Vec<Value>,
    /// What a map gives for the key; otherwise empty.
    pub value: Vec<Value>,
}

/// A step of a transaction. To change a map's value, delete the element and add it again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Succeeds if the same element is there already.
    Add(Element),
    /// Fails if the element is not there.
    Delete(Element),
}

impl Change {
    /// The element that is added or deleted.
    pub fn element(&self) -> &Element {
        match self {
            Self::Add(element) | Self::Delete(element) => element,
        }
    }

    /// Whether it is an addition.
    pub fn is_add(&self) -> bool {
        matches!(self, Self::Add(_))
    }

    pub(crate) fn encode(&self, writer: &mut Writer) {
        let Element {
            key, end, value, ..
        } = self.element();
        writer.nest(LIST_ELEM, |writer| {
            encode(writer, ELEM_KEY, key);
            encode(writer, ELEM_KEY_END, end);
            if self.is_add() {
                encode(writer, ELEM_DATA, value);
            }
        });
    }
}

impl Element {
    /// An element of a set of whole keys.
    pub fn new(set: impl Into<Cow<'static, str>>, key: impl Into<Vec<Value>>) -> Self {
        Self {
            set: set.into(),
            key: key.into(),
            end: Vec::new(),
            value: Vec::new(),
        }
    }

    /// `None` if the element does not fit the set's definition.
    pub(crate) fn decode(set: &Set, attributes: &[u8]) -> Option<Self> {
        let key = decode(find(attributes, ELEM_KEY)?, &set.key)?;
        Some(Self {
            set: set.name.clone(),
            end: match find(attributes, ELEM_KEY_END) {
                Some(end) => decode(end, &set.key)?,
                None => Vec::new(),
            },
            value: match set.value[..] {
                [] => Vec::new(),
                _ => decode(find(attributes, ELEM_DATA)?, &set.value)?,
            },
            key,
        })
    }
}

fn encode(writer: &mut Writer, kind: u16, values: &[Value]) {
    match values {
        [] => {}
        [Value::Jump(chain)] => writer.nest(kind, |writer| {
            writer.nest(DATA_VERDICT, |writer| {
                writer.attribute(VERDICT_CODE, &NFT_JUMP.to_be_bytes());
                writer.string(VERDICT_CHAIN, chain);
            });
        }),
        _ => writer.nest(kind, |writer| {
            writer.wrap(DATA_VALUE, |writer| {
                for value in values {
                    match value {
                        Value::Address(IpAddr::V4(address)) => {
                            writer.bytes.extend(address.octets())
                        }
                        Value::Address(IpAddr::V6(address)) => {
                            writer.bytes.extend(address.octets())
                        }
                        Value::Protocol(protocol) => writer.bytes.push(*protocol),
                        Value::Port(port) => writer.bytes.extend(port.to_be_bytes()),
                        Value::Number(number) => writer.bytes.extend(number.to_ne_bytes()),
                        Value::Jump(_) => {}
                    }
                    // Each part of a concatenation fills whole registers.
                    if values.len() > 1 {
                        writer.pad();
                    }
                }
            });
        }),
    }
}

fn decode(data: &[u8], fields: &[Field]) -> Option<Vec<Value>> {
    if fields == [Field::Jump] {
        let chain = find(find(data, DATA_VERDICT)?, VERDICT_CHAIN).map_or("", text);
        return Some(vec![Value::Jump(chain.into())]);
    }
    let mut bytes = find(data, DATA_VALUE)?;
    let next = |field: &Field| {
        let (value, size) = match field {
            Field::Ipv4 => (Value::Address((*bytes.first_chunk::<4>()?).into()), 4),
            Field::Ipv6 => (Value::Address((*bytes.first_chunk::<16>()?).into()), 16),
            Field::Protocol => (Value::Protocol(*bytes.first()?), 4),
            Field::Port | Field::PortOf(_) => {
                (Value::Port(u16::from_be_bytes(*bytes.first_chunk()?)), 4)
            }
            Field::Number => (Value::Number(u32::from_ne_bytes(*bytes.first_chunk()?)), 4),
            Field::Jump => return None,
        };
        bytes = bytes.get(size..).unwrap_or_default();
        Some(value)
    };
    fields.iter().map(next).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn part() -> impl Strategy<Value = (Field, Value)> {
        prop_oneof![
            any::<[u8; 4]>().prop_map(|octets| (Field::Ipv4, Value::Address(octets.into()))),
            any::<[u8; 16]>().prop_map(|octets| (Field::Ipv6, Value::Address(octets.into()))),
            any::<u8>().prop_map(|number| (Field::Protocol, Value::Protocol(number))),
            any::<u16>().prop_map(|port| (Field::Port, Value::Port(port))),
            any::<u32>().prop_map(|number| (Field::Number, Value::Number(number))),
        ]
    }

    fn value() -> impl Strategy<Value = Vec<(Field, Value)>> {
        let jump = "[a-z]{1,9}".prop_map(|chain| vec![(Field::Jump, Value::Jump(chain))]);
        prop_oneof![vec(part(), 0..3), jump]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_element_reads_back_as_written_and_damage_never_panics(
            key in vec(part(), 1..5), value in value(), damage: (usize, u8),
        ) {
            let ((key_fields, key), (value_fields, value)): ((Vec<_>, Vec<_>), _) =
                (key.into_iter().unzip(), value.into_iter().unzip());
            let set = Set { value: value_fields, ..Set::new("set", key_fields) };
            let element = Element { value, ..Element::new("set", key) };
            let mut writer = Writer::default();
            Change::Add(element.clone()).encode(&mut writer);
            let mut bytes = find(&writer.bytes, LIST_ELEM).unwrap().to_vec();
            prop_assert_eq!(Element::decode(&set, &bytes), Some(element));

            let position = damage.0 % bytes.len();
            bytes[position] = damage.1;
            Element::decode(&set, &bytes);
            Element::decode(&set, &bytes[..position]);
        }
    }
}
