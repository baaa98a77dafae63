//! JSON as profilers write it, which is not always strict.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use regex::bytes::Regex;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Makes strict JSON of text with invalid UTF-8, control bytes or stray backslashes in its strings, of `NaN`, and of a
/// key that has no value.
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
        if !in_text && matches!(letter, ',' | '}') && fixed.trim_end().ends_with(':') {
            fixed += "null";
        }
        in_text ^= letter == '"';
        fixed += &put;
        rest = &rest[taken..];
    }
    fixed.into()
}

pub fn is_valid(text: &[u8]) -> bool {
    str::from_utf8(text).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
}

/// Makes strict JSON of one event of a trace. Quotes in its name are escaped, and arguments that are past repair go.
pub fn repair_event(text: &[u8]) -> Option<Vec<u8>> {
    let repaired = |text: &[u8]| Some(repair(text)).filter(|text| is_valid(text));
    repaired(text).or_else(|| {
        let text = with_name_escaped(text);
        repaired(&text).or_else(|| repaired(&without_args(&text)?))
    })
}

/// The name reaches up to the next of an event's own keys.
fn with_name_escaped(event: &[u8]) -> Vec<u8> {
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r#"(?s-u)"name"\s*:\s*"(.*?)"\s*,\s*"(?:pid|tid|ts|dur|cat|ph|args)"\s*:"#;
        Regex::new(pattern).expect("the pattern is valid")
    });
    let Some(name) = NAME.captures(event).and_then(|found| found.get(1)) else { return event.to_vec() };
    let mut escaped = event[..name.start()].to_vec();
    for &byte in name.as_bytes() {
        if matches!(byte, b'"' | b'\\') {
            escaped.push(b'\\');
        }
        escaped.push(byte);
    }
    escaped.extend(&event[name.end()..]);
    escaped
}

/// Kineto writes the arguments last.
fn without_args(event: &[u8]) -> Option<Vec<u8>> {
    let at = memchr::memmem::find(event, b"\"args\"")?;
    Some([&event[..at], b"\"args\": {}}"].concat())
}

/// An object's keys and values, in order, with the values as they were written.
#[derive(Default)]
pub struct Fields<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Fields<'a> {
    pub fn parse(text: &'a [u8]) -> Self {
        serde_json::from_slice(text).unwrap_or_default()
    }

    pub fn parse_text(text: &'a str) -> Self {
        // Many events have no arguments, and an error takes long to make.
        if text.is_empty() { Self::default() } else { serde_json::from_str(text).unwrap_or_default() }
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

    #[test]
    fn an_event_keeps_all_that_can_be_read_of_it() {
        let read = |text: &str| serde_json::from_slice::<serde_json::Value>(&repair_event(text.as_bytes())?).ok();
        let event = read(r#"{"ph": "X", "name": "{"k": "v", "l": 1}(1): run", "pid": 9, "args": {"a": 1}}"#).unwrap();
        assert_eq!(event["name"], r#"{"k": "v", "l": 1}(1): run"#);
        assert_eq!(event["args"]["a"], 1);
        assert_eq!(read(r#"{"ph": "X", "args": {"a": , "b": 2}}"#).unwrap()["args"]["b"], 2);
        assert_eq!(read(r#"{"ph": "X", "ts": 4, "args": {"a": [""x""]}}"#).unwrap()["ts"], 4);
        assert_eq!(read(r#"{"ph": "X" "ts" 4}"#), None);
    }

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
