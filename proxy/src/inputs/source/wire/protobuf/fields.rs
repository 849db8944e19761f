//! Protobuf's framing. prost would build whole objects first, and cannot read one in parts.

use serde::de::{Error as _, value::Error};

#[derive(Clone, Copy)]
pub enum Payload<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// The fields of a message that are still to be read.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

impl<'a> Fields<'a> {
    /// The next field's number and payload; `None` if it is not all there.
    pub fn take(&mut self) -> Option<(u64, Payload<'a>)> {
        let mut rest = *self;
        let tag = rest.varint()?;
        let length = match tag & 7 {
            VARINT => None,
            DELIMITED => Some(rest.varint()?),
            FIXED_64 => Some(8),
            FIXED_32 => Some(4),
            _ => return None,
        };
        let payload = match length {
            Some(length) if length > rest.0.len() as u64 => return None,
            Some(length) => {
                let bytes;
                (bytes, rest.0) = rest.0.split_at(length as usize);
                Payload::Bytes(bytes)
            }
            None => Payload::Number(rest.varint()?),
        };
        *self = rest;
        Some((tag >> 3, payload))
    }

    /// As [`Self::take`], for a message that must be whole.
    pub fn next(&mut self) -> Result<Option<(u64, Payload<'a>)>, Error> {
        match self.take() {
            None if !self.0.is_empty() => Err(Error::custom("malformed protobuf")),
            field => Ok(field),
        }
    }

    /// The first field with this number.
    pub fn find(mut self, wanted: u64) -> Option<Payload<'a>> {
        let found = std::iter::from_fn(|| self.take()).find(|(number, _)| *number == wanted);
        Some(found?.1)
    }

    /// Empty for a field that is not there.
    pub fn bytes(self, number: u64) -> &'a [u8] {
        match self.find(number) {
            Some(Payload::Bytes(bytes)) => bytes,
            _ => &[],
        }
    }

    /// Steps into the next field if it is this message, and returns its length.
    pub fn enter(&mut self, number: u64) -> Option<u64> {
        let mut rest = *self;
        let length = (rest.varint()? == number << 3 | DELIMITED).then(|| rest.varint())??;
        *self = rest;
        Some(length)
    }

    fn varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.0.split_off_first()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Some(value);
            }
        }
        None
    }
}
