//! JSON as profilers write it, which is not always strict.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Makes strict JSON of text with invalid UTF-8, control bytes or stray backslashes in its strings, and of `NaN`.
pub fn repair(text: &[u8]) -> Vec<u8> {
    let (text, mut fixed, mut in_text) = (String::from_utf8_lossy(text), String::new(), false);
    let mut rest = &*text;
    while let Some(letter) = rest.chars().next() {
        let is_scalar =
            |digits: &str| u16::from_str_radix(digits, 16).is_ok_and(|unit| !(0xd800..0xe000).contains(&unit));
        let bare = ["-Infinity", "Infinity", "NaN", "-inf", "inf", "-nan", "nan"]
            .into_iter()
            .find(|word| !in_text && rest.starts_with(word));
        let (taken, put): (usize, Cow<str>) = match (letter, bare) {
            (_, Some(word)) => (word.len(), "null".into()),
            ('\\', _) if rest[1..].starts_with(['"', '\\', '/', 'b', 'f', 'n', 'r', 't']) => (2, rest[..2].into()),
            ('\\', _) if rest[1..].starts_with('u') && rest.get(2..6).is_some_and(is_scalar) => (6, rest[..6].into()),
            ('\\', _) => (1, "\\\\".into()),
            (..' ', _) if in_text => (1, format!("\\u{:04x}", letter as u32).into()),
            _ => (letter.len_utf8(), rest[..letter.len_utf8()].into()),
        };
        in_text ^= letter == '"';
        fixed += &put;
        rest = &rest[taken..];
    }
    fixed.into()
}

/// An object's keys and values, in order, with the values as they were written.
#[derive(Default)]
pub struct Fields<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Fields<'a> {
    pub fn parse(text: &'a [u8]) -> Self {
        serde_json::from_slice(text).unwrap_or_default()
    }

    pub fn get(&self, key: &str) -> Option<&'a RawValue> {
        self.0.iter().find(|(own, _)| own == key).map(|(_, value)| *value)
    }
}

#[derive(serde::Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Key(key), value)) = map.next_entry()? {
            self.0.push((key, value));
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::with_capacity(16)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn any_name_without_a_quote_is_repaired_into_text(name in proptest::collection::vec(prop_oneof![Just(b'\\'), Just(b'u'), any::<u8>()], 0..12)) {
            prop_assume!(!name.contains(&b'"'));
            let text = [&b"{\"value\": NaN, \"name\": \""[..], &name, b" \"}"].concat();
            let parsed: serde_json::Value = serde_json::from_slice(&repair(&text)).unwrap();
            prop_assert!(parsed["name"].is_string() && parsed["value"].is_null());
        }
    }
}
