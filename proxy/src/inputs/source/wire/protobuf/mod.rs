//! Shows a protobuf message to serde as if it were JSON, so that one set of types reads both.

mod fields;
pub mod schema;
#[cfg(test)]
mod tests;

use serde::{
    Deserialize, Deserializer,
    de::{
        DeserializeSeed, Error as _, MapAccess, SeqAccess, Visitor,
        value::{Error, StrDeserializer},
    },
};

pub use self::fields::{Fields, Payload};
use self::schema::{Schema, Type};

pub fn decode<'a, T: Deserialize<'a>>(message: &'a [u8], schema: Schema) -> Result<T, Error> {
    T::deserialize(Value(Type::Message(schema), Payload::Bytes(message)))
}

/// For a list or a map, the bytes are all of its fields.
struct Value<'a>(Type, Payload<'a>);

impl<'de> Deserializer<'de> for Value<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let bytes = match self {
            Self(Type::Number, Payload::Number(number)) => return visitor.visit_u64(number),
            Self(Type::Flag, Payload::Number(flag)) => return visitor.visit_bool(flag != 0),
            Self(_, Payload::Number(_)) => return Err(wrong_type()),
            Self(_, Payload::Bytes(bytes)) => bytes,
        };
        let fields = Fields(bytes);
        let number = |field| match fields.find(field) {
            Some(Payload::Number(number)) => Some(number),
            _ => None,
        };
        match self.0 {
            // The server's JSON replaces what is not UTF-8, too.
            Type::Text => match str::from_utf8(bytes) {
                Ok(text) => visitor.visit_str(text),
                Err(_) => visitor.visit_str(&String::from_utf8_lossy(bytes)),
            },
            Type::Time => match number(1) {
                Some(seconds) => visitor.visit_u64(seconds),
                None => visitor.visit_unit(),
            },
            Type::IntOrText if number(1) == Some(1) => {
                text(fields.bytes(3)).deserialize_any(visitor)
            }
            Type::IntOrText => visitor.visit_u64(number(2).unwrap_or_default()),
            Type::Message(schema) => visitor.visit_map(Members {
                schema,
                fields,
                value: None,
            }),
            Type::List(item) => visitor.visit_seq(Items(*item, fields)),
            Type::Map => visitor.visit_map(Entries { fields, value: &[] }),
            Type::Number | Type::Flag => Err(wrong_type()),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier
    }
}

fn text(bytes: &[u8]) -> Value<'_> {
    Value(Type::Text, Payload::Bytes(bytes))
}

fn wrong_type() -> Error {
    Error::custom("a protobuf field is of the wrong type")
}

struct Members<'a> {
    schema: Schema,
    fields: Fields<'a>,
    value: Option<Value<'a>>,
}

impl<'de> MapAccess<'de> for Members<'de> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        loop {
            let start = self.fields.0;
            let Some((number, mut payload)) = self.fields.next()? else {
                return Ok(None);
            };
            let Some((_, name, kind)) = self.schema.iter().find(|field| field.0 == number) else {
                continue;
            };
            if let Type::List(_) | Type::Map = kind {
                // The server writes a field's repeats together. Any other order is refused by
                // serde, as a duplicate.
                let mut ahead = self.fields;
                while ahead.take().is_some_and(|(next, _)| next == number) {
                    self.fields = ahead;
                }
                payload = Payload::Bytes(&start[..start.len() - self.fields.0.len()]);
            }
            self.value = Some(Value(*kind, payload));
            return seed.deserialize(StrDeserializer::new(name)).map(Some);
        }
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        seed.deserialize(self.value.take().ok_or_else(wrong_type)?)
    }
}

struct Items<'a>(Type, Fields<'a>);

impl<'de> SeqAccess<'de> for Items<'de> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        let item = self.1.next()?.map(|(_, payload)| Value(self.0, payload));
        item.map(|item| seed.deserialize(item)).transpose()
    }
}

struct Entries<'a> {
    fields: Fields<'a>,
    value: &'a [u8],
}

impl<'de> MapAccess<'de> for Entries<'de> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        let entry = match self.fields.next()? {
            None => return Ok(None),
            Some((_, Payload::Bytes(entry))) => Fields(entry),
            Some(_) => return Err(wrong_type()),
        };
        self.value = entry.bytes(2);
        seed.deserialize(text(entry.bytes(1))).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        seed.deserialize(text(self.value))
    }
}
