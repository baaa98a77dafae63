//! Walks the events of a trace one at a time. Profilers write names as they come and are killed as they write, so every
//! whole event is handed over, whatever is wrong with the rest, and a warning says what that is.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::event::Event;
use super::{Document, ImportError};
use crate::os::ahead;
use crate::text::json::{is_valid, repair, repair_event};
use crate::timeline::Excerpt;

/// A hundred times the largest event that a profiler writes, and far deeper than any nests.
const MAX_VALUE_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 128;
const RELEASE_BYTES: usize = 4 << 20;
/// UTF-8 is checked this much at a time, which costs far less than a token at a time.
const CHECKED_BYTES: usize = 128 << 10;
const EVENTS_KEY: &str = "\"traceEvents\"";

/// Where the text starts, past a byte-order mark and white space.
pub fn start(text: &[u8]) -> usize {
    text.len() - text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text).trim_ascii_start().len()
}

/// What a trace holds beside its events.
#[derive(Default)]
pub struct Walked {
    /// The other top-level keys, with their values.
    pub keys: Vec<(String, Excerpt)>,
    pub warnings: Vec<String>,
    /// The events end early, so some may be missing.
    pub is_cut: bool,
}

/// Why the text cannot be read any further.
enum Stop {
    Cut,
    Damaged(String),
    /// The taker of the events has failed.
    Failed(ImportError),
}

/// Flaws of one kind.
#[derive(Default)]
struct Flaws {
    count: u64,
    first_byte: usize,
}

impl Flaws {
    fn add(&mut self, byte: usize) {
        if self.count == 0 {
            self.first_byte = byte;
        }
        self.count += 1;
    }
}

struct Place<'a> {
    /// `None` if it has to be repaired first.
    event: Option<Event<'a>>,
    excerpt: Excerpt,
}

struct Cursor<'a> {
    document: &'a Document,
    at: usize,
    /// A stretch of valid UTF-8, and where it starts.
    checked: &'a str,
    checked_from: usize,
    keys: Vec<(String, Excerpt)>,
    events: u64,
    has_seen_all_events: bool,
    repaired: Flaws,
    left_out: Flaws,
}

impl Document {
    /// Hands over each event with its place, and whether it is strict JSON.
    /// A flaw of the text is an error only if no event could be read.
    pub(super) fn walk(
        &self,
        mut take: impl FnMut(&Event, Excerpt, bool) -> Result<(), ImportError>,
    ) -> Result<Walked, ImportError> {
        let mut cursor = Cursor::new(self);
        let stop = cursor.trace(&mut take).err();
        let path = self.source.path.clone();
        let Cursor { at, events, .. } = cursor;
        let flaw = match stop {
            Some(Stop::Failed(error)) => return Err(error),
            _ if self.text.was_cut() => return Err(ImportError::Shrunk(path)),
            Some(Stop::Cut) if events == 0 => return Err(ImportError::Cut { path, at: self.text.len() }),
            Some(Stop::Damaged(why)) if events == 0 => return Err(ImportError::Damaged { path, at, why }),
            None if !cursor.has_seen_all_events => {
                return Err(ImportError::Foreign { path, why: "it has no traceEvents" });
            }
            Some(Stop::Cut) => {
                Some(format!("is cut short at byte {}; its {events} whole events are read", self.text.len()))
            }
            Some(Stop::Damaged(why)) => {
                Some(format!("is damaged near byte {at} ({why}); the {events} events before that are read"))
            }
            None if cursor.rest().trim_ascii().is_empty() => None,
            None => Some(format!("has {} bytes after its first JSON value, which are left out", cursor.rest().len())),
        };
        let mut flaws = Vec::from_iter(flaw);
        if let Flaws { count: count @ 1.., first_byte } = cursor.repaired {
            flaws.push(format!(
                "has events that are not valid JSON, and were repaired ({count}, from byte {first_byte})"
            ));
        }
        if let Flaws { count: count @ 1.., first_byte } = cursor.left_out {
            flaws
                .push(format!("has stretches that cannot be read, and are left out ({count}, from byte {first_byte})"));
        }
        let warnings = flaws.iter().map(|flaw| format!("{} {flaw}", path.display())).collect();
        Ok(Walked { warnings, is_cut: !cursor.has_seen_all_events, keys: cursor.keys })
    }

    fn slice(&self, excerpt: Excerpt) -> &[u8] {
        &self.text[excerpt.offset as usize..][..excerpt.len as usize]
    }
}

impl<'a> Cursor<'a> {
    fn new(document: &'a Document) -> Self {
        Self {
            document,
            at: start(&document.text),
            checked: "",
            checked_from: 0,
            keys: Vec::new(),
            events: 0,
            has_seen_all_events: false,
            repaired: Flaws::default(),
            left_out: Flaws::default(),
        }
    }

    fn trace(&mut self, take: &mut impl FnMut(&Event, Excerpt, bool) -> Result<(), ImportError>) -> Result<(), Stop> {
        if self.peek()? == b'[' {
            return self.events(take);
        }
        self.expect(b'{')?;
        while self.has_more(b'}')? {
            let from = self.at;
            if self.rest().starts_with(EVENTS_KEY.as_bytes()) {
                self.at += EVENTS_KEY.len();
                self.expect(b':')?;
                self.events(take)?;
            } else if let Err(stop) = self.other_key() {
                // A flaw before the events does not cost them.
                self.at = self.document.find(EVENTS_KEY).filter(|&events| events > from).ok_or(stop)?;
                self.left_out.add(from);
            }
        }
        Ok(())
    }

    fn other_key(&mut self) -> Result<(), Stop> {
        let key = self.document.slice(self.value()?);
        let key = serde_json::from_slice(&repair(key)).map_err(|error| Stop::Damaged(error.to_string()))?;
        self.expect(b':')?;
        let value = self.value()?;
        if !is_valid(&repair(self.document.slice(value))) {
            return Err(Stop::Damaged(format!("the value of {key} is not JSON")));
        }
        self.keys.push((key, value));
        Ok(())
    }

    fn rest(&self) -> &'a [u8] {
        &self.document.text[self.at..]
    }

    fn peek(&mut self) -> Result<u8, Stop> {
        self.at += self.rest().iter().take_while(|byte| byte.is_ascii_whitespace()).count();
        self.rest().first().copied().ok_or(Stop::Cut)
    }

    fn expect(&mut self, wanted: u8) -> Result<(), Stop> {
        if self.peek()? != wanted {
            return Err(Stop::Damaged(format!("`{}` was expected", wanted as char)));
        }
        self.at += 1;
        Ok(())
    }

    /// Moves to the next element, or past the end. Some writers leave a comma before that.
    fn has_more(&mut self, end: u8) -> Result<bool, Stop> {
        self.at += usize::from(self.peek()? == b',');
        let is_end = self.peek()? == end;
        self.at += usize::from(is_end);
        Ok(!is_end)
    }

    fn advance(&mut self, length: usize) -> Excerpt {
        let excerpt = Excerpt { offset: self.at as u64, len: length as u32 };
        self.at += length;
        excerpt
    }

    /// Moves past one value.
    fn value(&mut self) -> Result<Excerpt, Stop> {
        self.peek()?;
        Ok(self.advance(value_length(self.rest())?))
    }

    fn events(&mut self, take: &mut impl FnMut(&Event, Excerpt, bool) -> Result<(), ImportError>) -> Result<(), Stop> {
        self.expect(b'[')?;
        let document = self.document;
        let mut released = self.at;
        ahead::try_for_each(std::iter::from_fn(|| self.event().transpose()), |place| {
            let excerpt = place.excerpt;
            let at = excerpt.offset as usize;
            if at - released > RELEASE_BYTES {
                document.text.release(released..at);
                released = at;
            }
            if let Some(event) = &place.event {
                return take(event, excerpt, true).map_err(Stop::Failed);
            }
            let repaired = repair_event(document.slice(excerpt)).unwrap_or_default();
            take(&serde_json::from_slice(&repaired).unwrap_or_default(), excerpt, false).map_err(Stop::Failed)
        })?;
        self.has_seen_all_events = true;
        Ok(())
    }

    /// Moves past the next event that can be read.
    fn event(&mut self) -> Result<Option<Place<'a>>, Stop> {
        while self.has_more(b']')? {
            let place = match self.strict_event() {
                None => self.odd_event()?,
                strict => strict,
            };
            if place.is_some() {
                self.events += 1;
                return Ok(place);
            }
        }
        Ok(None)
    }

    fn strict_event(&mut self) -> Option<Place<'a>> {
        if self.at >= self.checked_from + self.checked.len() {
            let window = &self.rest()[..self.rest().len().min(CHECKED_BYTES)];
            let valid = str::from_utf8(window).or_else(|error| str::from_utf8(&window[..error.valid_up_to()]));
            self.checked = valid.unwrap_or_default();
            self.checked_from = self.at;
        }
        let text = self.checked.get(self.at - self.checked_from..).filter(|text| text.starts_with('{'))?;
        let mut stream = serde_json::Deserializer::from_str(text).into_iter();
        let event = stream.next()?.ok()?;
        if !can_end_at(self.rest(), stream.byte_offset()) {
            return None;
        }
        Some(Place { event: Some(event), excerpt: self.advance(stream.byte_offset()) })
    }

    /// One that is badly written, cut short, or only longer than what has been checked. `None` if it is left out.
    fn odd_event(&mut self) -> Result<Option<Place<'a>>, Stop> {
        let rest = &self.rest()[..self.rest().len().min(MAX_VALUE_BYTES)];
        let mut stream = serde_json::Deserializer::from_slice(rest).into_iter::<Event>();
        match stream.next().filter(|_| rest[0] == b'{') {
            Some(Ok(event)) if is_valid(&rest[..stream.byte_offset()]) && can_end_at(rest, stream.byte_offset()) => {
                return Ok(Some(Place { event: Some(event), excerpt: self.advance(stream.byte_offset()) }));
            }
            Some(Err(error)) if error.is_eof() && rest.len() < MAX_VALUE_BYTES => return Err(Stop::Cut),
            _ => {}
        }
        // A stray quote misleads the brackets, and then only the look of the next event tells where this one ends.
        let boundary = boundary(rest);
        let by_brackets = value_length(&rest[..boundary.map_or(rest.len(), |length| rest.len().min(length + 1))]).ok();
        let by_brackets = by_brackets.filter(|&length| can_end_at(rest, length) && is_valid(&repair(&rest[..length])));
        let length = by_brackets.or(boundary).ok_or_else(|| Stop::Damaged("an event has no end".into()))?;
        let repaired = repair_event(&rest[..length]).unwrap_or_default();
        let is_event =
            repaired.starts_with(b"{") && serde_json::from_slice(&repaired).is_ok_and(|it: Event| it.phase() != 0);
        if is_event {
            self.repaired.add(self.at);
        } else {
            self.left_out.add(self.at);
        }
        let excerpt = self.advance(length);
        Ok(is_event.then_some(Place { event: None, excerpt }))
    }
}

/// A name with `"}` in it looks like the end of its event, but for what follows.
fn can_end_at(text: &[u8], length: usize) -> bool {
    let is_after_text =
        text[..length].strip_suffix(b"}").is_some_and(|inside| inside.trim_ascii_end().ends_with(b"\""));
    !is_after_text || matches!(text[length..].trim_ascii_start().first(), None | Some(b',' | b']'))
}

/// The length of the text up to the first `}` that is followed by another event, or by the end of all.
fn boundary(text: &[u8]) -> Option<usize> {
    static BOUNDARY: LazyLock<Regex> = LazyLock::new(|| {
        let next_event = r#",\s*\{\s*"(?:ph|name|cat|args|ts|pid)"\s*:"#;
        let last_bracket = r#"\]\s*(?:,\s*"\w+"\s*:|\}?\s*\z)"#;
        Regex::new(&format!(r"(?-u)\}}\s*(?:{next_event}|{last_bracket})")).expect("the pattern is valid")
    });
    Some(BOUNDARY.find(text)?.start() + 1)
}

/// The length of the first value, by its brackets and quotes alone.
fn value_length(text: &[u8]) -> Result<usize, Stop> {
    let damaged = |why: &str| Err(Stop::Damaged(why.into()));
    let mut depth = 0;
    let mut in_text = false;
    let mut is_escaped = false;
    for (length, &byte) in text.iter().enumerate() {
        match byte {
            _ if length > MAX_VALUE_BYTES => return damaged("one value is larger than 64 MiB"),
            _ if depth > MAX_DEPTH => return damaged("it nests more than 128 deep"),
            _ if is_escaped => is_escaped = false,
            b'\\' if in_text => is_escaped = true,
            b'"' => in_text = !in_text,
            _ if in_text => {}
            b',' | b':' | b'}' | b']' if depth == 0 && length == 0 => return damaged("a value was expected"),
            b',' | b':' | b'}' | b']' if depth == 0 => return Ok(length),
            b'}' | b']' if depth == 1 => return Ok(length + 1),
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
    }
    Err(Stop::Cut)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::path::Path;
    use std::sync::Arc;

    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    /// The events as they were handed over, and the number of warnings.
    fn walk(text: &[u8]) -> (Vec<Value>, Result<usize, ImportError>) {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(text).unwrap();
        let mut events = Vec::new();
        let walked = Document::new(Path::new("trace.json"), Arc::new(file)).and_then(|document| {
            document.walk(|_, excerpt, _| {
                events.push(serde_json::from_slice(&repair_event(document.slice(excerpt)).unwrap()).unwrap());
                Ok(())
            })
        });
        (events, walked.map(|walked| walked.warnings.len()))
    }

    fn event() -> impl Strategy<Value = Value> {
        let name = r#"([a-zé"\\:, ]|\},\{"ph":|\}\]|\{|\[){0,8}"#;
        (name, any::<u32>(), 0..999u32).prop_map(|(name, ts, dur)| {
            json!({"ph": "X", "name": name, "pid": 1, "tid": 1, "ts": ts, "dur": dur, "args": {"a": [{"name": dur}]}})
        })
    }

    proptest! {
        #![proptest_config(crate::seeded(12))]

        #[test]
        fn a_trace_that_is_cut_at_any_byte_yields_its_whole_events_and_no_other(
            events in proptest::collection::vec(event(), 1..4),
            is_object in any::<bool>(),
        ) {
            let mut text = String::from(if is_object { "{\"schemaVersion\": 1, \"traceEvents\": [" } else { "[" });
            let mut ends = Vec::new();
            for event in &events {
                text += if ends.is_empty() { "\n" } else { ",\n" };
                text += &event.to_string();
                ends.push(text.len());
            }
            text += if is_object { "], \"baseTimeNanoseconds\": 1735632360}" } else { "]" };
            for cut in 0..=text.len() {
                let (read, warnings) = walk(&text.as_bytes()[..cut]);
                let whole = ends.iter().filter(|&&end| end <= cut).count();
                prop_assert_eq!(&read[..], &events[..whole], "cut at {}", cut);
                prop_assert_eq!(warnings.ok(), (whole > 0).then_some(usize::from(cut < text.len())), "cut at {}", cut);
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn a_name_that_the_profiler_did_not_escape_costs_no_event(name in r#"[a-z"{}\[\]:, ]{0,12}"#, place in 0..3usize) {
            // This much of the end of an event cannot be told from one.
            prop_assume!(!["},", "}]"].iter().any(|end| name.replace(' ', "").starts_with(end)));
            let names = [0, 1, 2].map(|index| if index == place { format!("f\"{name}(1)") } else { "plain".into() });
            let events = names.each_ref().map(|name| format!(r#"{{"ph": "X", "name": "{name}", "pid": 1, "args": {{}}}}"#));
            let (read, warnings) = walk(format!("{{\"traceEvents\": [{}]}}", events.join(",\n")).as_bytes());
            prop_assert_eq!(read.iter().map(|event| event["name"].as_str().unwrap()).collect::<Vec<_>>(), names);
            prop_assert_eq!(warnings.ok(), Some(1));
        }
    }

    #[test]
    fn what_is_no_event_is_left_out_with_a_warning() {
        let event = r#"{"ph": "X", "ts": 1}"#;
        for text in [
            format!("[{event}, 7, {event}]"),
            format!("[{event}, {{\"ph\" \0\0\0 1}}, {event}]"),
            format!("[{event}, {event}][{event}]"),
            format!("{{\"INFO\": \"a\"b\", \"traceEvents\": [{event}, {event}]}}"),
            format!("{{\"traceEvents\": [{event}, {event}], \"traceName\": \"a\"b\"}}"),
        ] {
            let (read, warnings) = walk(text.as_bytes());
            assert_eq!((read.len(), warnings.ok()), (2, Some(1)), "{text}");
        }
    }
}
