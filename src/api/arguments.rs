//! The lists and options of a call, read without copying and only up to a limit.
//!
//! Any user may call, and the arguments are read before the caller is known. Reading them into general variants would
//! take 70 bytes of memory for each byte of an array.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use zbus::{Signature, Type, Variant};

use crate::model::MAX_GPUS;

/// The most items that any list may have: eight devices on each of the most GPUs that a host may have.
pub const MOST_ITEMS: usize = 8 * MAX_GPUS;
/// The most options that a call may have, which is more than exist.
pub const MOST_OPTIONS: usize = 32;

/// A D-Bus array of strings. A list that is too long is cut one item past the limit, so that the caller can still see
/// from its length that it was too long.
pub struct Strings<'a>(pub Vec<&'a str>);

/// A D-Bus dictionary whose keys are strings. It is cut one entry past `MOST`, as [`Strings`] is.
pub struct Pairs<'a, V, const MOST: usize>(pub Vec<(&'a str, V)>);

/// The `a{sv}` of a call.
pub type CallOptions<'a> = Pairs<'a, OptionValue<'a>, MOST_OPTIONS>;

/// A variant of one of the types that options have.
pub enum OptionValue<'a> {
    Flag(bool),
    Number(u64),
    Text(&'a str),
    List(Vec<&'a str>),
    Map(Vec<(&'a str, &'a str)>),
    /// Any other type. Its content is skipped.
    Other,
}

impl Type for Strings<'_> {
    const SIGNATURE: &'static Signature = <Vec<String>>::SIGNATURE;
}

impl Type for CallOptions<'_> {
    const SIGNATURE: &'static Signature = <std::collections::HashMap<String, Variant<'static>>>::SIGNATURE;
}

/// The serde visitor that deserializes a `T`.
struct Reader<T>(PhantomData<T>);

impl<'de> Deserialize<'de> for Strings<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Reader::<Self>(PhantomData))
    }
}

impl<'de> Visitor<'de> for Reader<Strings<'de>> {
    type Value = Strings<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of strings")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut kept = Vec::new();
        while let Some(item) = items.next_element()? {
            if kept.len() <= MOST_ITEMS {
                kept.push(item);
            }
        }
        Ok(Strings(kept))
    }
}

impl<'de, V: Deserialize<'de>, const MOST: usize> Deserialize<'de> for Pairs<'de, V, MOST> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Reader::<Self>(PhantomData))
    }
}

impl<'de, V: Deserialize<'de>, const MOST: usize> Visitor<'de> for Reader<Pairs<'de, V, MOST>> {
    type Value = Pairs<'de, V, MOST>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a dictionary")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut kept = Vec::new();
        while let Some(entry) = entries.next_entry()? {
            if kept.len() <= MOST {
                kept.push(entry);
            }
        }
        Ok(Pairs(kept))
    }
}

impl<'de> Deserialize<'de> for OptionValue<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Reader::<Self>(PhantomData))
    }
}

impl<'de> Visitor<'de> for Reader<OptionValue<'de>> {
    type Value = OptionValue<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a variant")
    }

    /// On the wire a variant is its signature, and then its value.
    fn visit_seq<A: SeqAccess<'de>>(self, mut parts: A) -> Result<Self::Value, A::Error> {
        let signature = parts.next_element::<Signature>()?.map(|signature| signature.to_string());
        let value = match signature.as_deref() {
            Some("b") => parts.next_element()?.map(OptionValue::Flag),
            Some("t") => parts.next_element()?.map(OptionValue::Number),
            Some("s") => parts.next_element()?.map(OptionValue::Text),
            Some("as") => parts.next_element()?.map(|Strings(items)| OptionValue::List(items)),
            Some("a{ss}") => parts.next_element::<Pairs<_, MOST_ITEMS>>()?.map(|pairs| OptionValue::Map(pairs.0)),
            _ => parts.next_element()?.map(|IgnoredAny| OptionValue::Other),
        };
        value.ok_or_else(|| A::Error::custom("a variant has no value"))
    }
}
