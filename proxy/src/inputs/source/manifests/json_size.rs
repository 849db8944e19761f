//! Counts the values in JSON without building them, since one takes far more memory than its text.

use std::{cell::Cell, fmt};

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// The line on which the text passes `limit` values, if it does before it stops being JSON. Keys
/// count, as they do in YAML.
pub(super) fn passes(text: &str, limit: usize) -> Option<u64> {
    let seen = Cell::new(0);
    let counter = Counter { seen: &seen, limit };
    let mut reader = serde_json::Deserializer::from_str(text);
    // The end of the text is an error too.
    let error = loop {
        if let Err(error) = counter.deserialize(&mut reader) {
            break error;
        }
    };
    (seen.get() > limit).then(|| error.line() as u64)
}

#[derive(Clone, Copy)]
struct Counter<'a> {
    seen: &'a Cell<usize>,
    limit: usize,
}

impl Counter<'_> {
    fn count<E: Error>(self) -> Result<(), E> {
        self.seen.set(self.seen.get() + 1);
        match self.seen.get() > self.limit {
            true => Err(E::custom("too many values")),
            false => Ok(()),
        }
    }
}

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Counter<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.count()
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<(), E> {
        self.count()
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<(), E> {
        self.count()
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<(), E> {
        self.count()
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<(), E> {
        self.count()
    }

    fn visit_str<E: Error>(self, _: &str) -> Result<(), E> {
        self.count()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        self.count()?;
        while list.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        self.count()?;
        while map.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }
}
