//! Fields that record a bad value instead of failing on it.

use std::{fmt, marker::PhantomData, mem, net::IpAddr};

use ipnet::IpNet;
use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, SeqAccess, Visitor},
};

use super::intern::intern;
use crate::{
    inputs::source::address::{parse_cidr, parse_ip},
    model::{Name, ObjectKey, Reason, Warning, text::quote},
};

#[derive(Debug, Default)]
pub enum Field<T> {
    /// Missing or null.
    #[default]
    Absent,
    Good(T),
    /// What stood there, fit for a message.
    Bad(Box<str>),
}

/// Which JSON values make a `Self`. Numbers and booleans are offered as text unless a type says
/// otherwise, because people leave the quotes off in YAML.
pub trait FromJson: Sized {
    const EXPECTED: &'static str;

    fn from_text(_: &str) -> Option<Self> {
        None
    }

    fn from_number(number: u64) -> Option<Self> {
        Self::from_text(&number.to_string())
    }

    fn from_map<'de, A: MapAccess<'de>>(mut map: A) -> Result<Option<Self>, A::Error> {
        while map.next_entry::<IgnoredAny, IgnoredAny>()?.is_some() {}
        Ok(None)
    }

    fn from_list<'de, A: SeqAccess<'de>>(mut list: A) -> Result<Option<Self>, A::Error> {
        while list.next_element::<IgnoredAny>()?.is_some() {}
        Ok(None)
    }
}

/// Implements [`FromJson`] for structs that derive `Deserialize` and whose members are all [`Field`]s.
macro_rules! mappings {
    ($($name:ty),+) => {$(
        impl $crate::inputs::source::wire::field::FromJson for $name {
            const EXPECTED: &'static str = "a mapping";

            fn from_map<'de, A: serde::de::MapAccess<'de>>(map: A) -> Result<Option<Self>, A::Error> {
                Self::deserialize(serde::de::value::MapAccessDeserializer::new(map)).map(Some)
            }
        }
    )+};
}

/// Implements [`FromJson`] for a type whose values are spelt as keywords, in any letter case.
macro_rules! keywords {
    ($name:ty, $expected:literal, { $($word:literal => $value:expr),+ $(,)? }) => {
        impl $crate::inputs::source::wire::field::FromJson for $name {
            const EXPECTED: &'static str = $expected;

            fn from_text(text: &str) -> Option<Self> {
                let text = text.trim();
                $(if text.eq_ignore_ascii_case($word) {
                    return Some($value);
                })+
                None
            }
        }
    };
}

pub(super) use keywords;
pub(super) use mappings;

impl<T: FromJson> Field<T> {
    /// The value, or a sentence on what is wrong with it.
    pub fn optional(self, path: &str) -> Result<Option<T>, String> {
        match self {
            Self::Absent => Ok(None),
            Self::Good(value) => Ok(Some(value)),
            Self::Bad(found) => Err(format!("{path} is {found}; expected {}", T::EXPECTED)),
        }
    }

    pub fn required(self, path: &str) -> Result<T, String> {
        self.optional(path)?
            .ok_or_else(|| format!("{path} is missing; expected {}", T::EXPECTED))
    }

    /// For fields whose loss does no harm.
    pub fn good(self) -> Option<T> {
        match self {
            Self::Good(value) => Some(value),
            _ => None,
        }
    }

    pub fn is_bad(&self) -> bool {
        matches!(self, Self::Bad(_))
    }

    pub fn take(&mut self) -> Self {
        mem::take(self)
    }

    fn of(value: Option<T>, found: impl FnOnce() -> String) -> Self {
        value.map_or_else(|| Self::Bad(found().into()), Self::Good)
    }
}

impl<'de, T: FromJson> Deserialize<'de> for Field<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue(PhantomData))
    }
}

struct AnyValue<T>(PhantomData<T>);

impl<'de, T: FromJson> Visitor<'de> for AnyValue<T> {
    type Value = Field<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::EXPECTED)
    }

    fn visit_unit<E>(self) -> Result<Field<T>, E> {
        Ok(Field::Absent)
    }

    fn visit_str<E>(self, text: &str) -> Result<Field<T>, E> {
        Ok(match T::from_text(text) {
            // Go reads an empty string as an unset field.
            None if text.is_empty() => Field::Absent,
            value => Field::of(value, || quote(text)),
        })
    }

    fn visit_bool<E>(self, value: bool) -> Result<Field<T>, E> {
        let text = if value { "true" } else { "false" };
        Ok(Field::of(T::from_text(text), || text.to_owned()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Field<T>, E> {
        Ok(Field::of(T::from_number(number), || number.to_string()))
    }

    fn visit_i64<E: serde::de::Error>(self, number: i64) -> Result<Field<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: serde::de::Error>(self, number: f64) -> Result<Field<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Field<T>, A::Error> {
        Ok(Field::of(T::from_map(map)?, || "a mapping".to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Field<T>, A::Error> {
        Ok(Field::of(T::from_list(list)?, || "a list".to_owned()))
    }
}

pub type List<T> = Field<Vec<Field<T>>>;

impl<T: FromJson> FromJson for Vec<Field<T>> {
    const EXPECTED: &'static str = "a list";

    fn from_list<'de, A: SeqAccess<'de>>(mut list: A) -> Result<Option<Self>, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            items.push(item);
        }
        Ok(Some(items))
    }
}

impl FromJson for String {
    const EXPECTED: &'static str = "text";

    fn from_text(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }
}

impl FromJson for Name {
    const EXPECTED: &'static str = "a name";

    fn from_text(text: &str) -> Option<Self> {
        Some(intern(text.trim()))
    }
}

impl FromJson for u16 {
    const EXPECTED: &'static str = "a port number up to 65535";

    fn from_text(text: &str) -> Option<Self> {
        text.trim().parse().ok()
    }

    fn from_number(number: u64) -> Option<Self> {
        number.try_into().ok()
    }
}

impl FromJson for IpAddr {
    const EXPECTED: &'static str = "an IP address";

    fn from_text(text: &str) -> Option<Self> {
        parse_ip(text)
    }
}

impl FromJson for IpNet {
    const EXPECTED: &'static str = "a range such as 192.0.2.0/24";

    fn from_text(text: &str) -> Option<Self> {
        parse_cidr(text)
    }
}

keywords!(bool, "true or false", {
    "true" => true, "false" => false, "yes" => true, "no" => false, "on" => true, "off" => false,
});

/// What was wrong with one object's fields.
#[derive(Default)]
pub struct Problems(Vec<String>);

impl Problems {
    /// Enough to act on; a thousand bad endpoints do not make a thousand messages.
    const MOST: usize = 8;

    pub fn add(&mut self, problem: String) {
        if self.0.len() < Self::MOST && !self.0.contains(&problem) {
            self.0.push(problem);
        }
    }

    /// The value of a result, with its error noted.
    pub fn keep<T>(&mut self, result: Result<T, String>) -> Option<T> {
        result.map_err(|problem| self.add(problem)).ok()
    }

    /// A field's value; a bad one is noted and counts as unset.
    pub fn value<T: FromJson>(&mut self, field: Field<T>, path: &str) -> Option<T> {
        self.keep(field.optional(path)).flatten()
    }

    /// The good items of a list.
    pub fn items<T: FromJson>(&mut self, list: List<T>, path: &str) -> Vec<T> {
        let items = self.value(list, path).unwrap_or_default().into_iter();
        items
            .filter_map(|item| match item.optional(path) {
                Ok(item) => item,
                Err(problem) => self.keep(Err(format!("an item of {problem}"))),
            })
            .collect()
    }

    pub fn into_warnings(self) -> impl Iterator<Item = Warning> {
        let problems = self.0.into_iter();
        problems.map(|problem| Warning::new(Reason::InvalidField, problem))
    }

    /// For kinds that get no Events.
    pub fn log(self, key: &ObjectKey) {
        for problem in self.0 {
            tracing::warn!("{} {key}: {problem}", key.kind);
        }
    }
}
