//! Walks the events of a trace one at a time. Profilers write names as they come, so an event that is not strict JSON
//! is repaired rather than refused.

use std::fmt;

use super::event::Event;
use super::{Document, ImportError};
use crate::os::ahead;
use crate::text::json::repair;
use crate::timeline::Excerpt;

/// A hundred times the largest event that a profiler writes, and far deeper than any nests.
const MAX_VALUE_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 128;
const RELEASE_BYTES: usize = 4 << 20;
/// UTF-8 is checked this much at a time, which costs far less than a token at a time.
const CHECKED_BYTES: usize = 128 << 10;

/// Where the text starts, past a byte-order mark and white space.
pub fn start(text: &[u8]) -> usize {
    text.len() - text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text).trim_ascii_start().len()
}

struct Cursor<'a> {
    document: &'a Document,
    at: usize,
}

impl Document {
    /// Hands over each event with its place and whether it is strict JSON. Returns the other top-level keys.
    pub(super) fn walk(
        &self,
        mut take: impl FnMut(&Event, Excerpt, bool) -> Result<(), ImportError>,
    ) -> Result<Vec<(String, Excerpt)>, ImportError> {
        let (mut cursor, mut keys, mut has_events) =
            (Cursor { document: self, at: start(&self.text) }, Vec::new(), false);
        if cursor.peek()? == b'[' {
            return cursor.events(&mut take).map(|()| keys);
        }
        cursor.expect(b'{')?;
        while cursor.has_more(b'}')? {
            let key = cursor.value()?;
            let key: String =
                serde_json::from_slice(&repair(cursor.slice(key))).map_err(|error| cursor.damaged(error))?;
            cursor.expect(b':')?;
            if key == "traceEvents" {
                has_events = true;
                cursor.events(&mut take)?;
            } else {
                keys.push((key, cursor.value()?));
            }
        }
        if has_events {
            Ok(keys)
        } else {
            Err(ImportError::Foreign { path: self.source.path.clone(), why: "it has no traceEvents" })
        }
    }
}

impl<'a> Cursor<'a> {
    fn damaged(&self, why: impl fmt::Display) -> ImportError {
        ImportError::Damaged { path: self.document.source.path.clone(), at: self.at, why: why.to_string() }
    }

    fn cut(&self) -> ImportError {
        ImportError::Cut { path: self.document.source.path.clone(), at: self.document.text.len() }
    }

    fn rest(&self) -> &'a [u8] {
        &self.document.text[self.at..]
    }

    fn slice(&self, excerpt: Excerpt) -> &'a [u8] {
        &self.document.text[excerpt.offset as usize..][..excerpt.len as usize]
    }

    fn peek(&mut self) -> Result<u8, ImportError> {
        self.at += self.rest().iter().take_while(|byte| byte.is_ascii_whitespace()).count();
        self.rest().first().copied().ok_or_else(|| self.cut())
    }

    fn expect(&mut self, wanted: u8) -> Result<(), ImportError> {
        if self.peek()? != wanted {
            return Err(self.damaged(format_args!("`{}` was expected", wanted as char)));
        }
        self.at += 1;
        Ok(())
    }

    /// Moves to the next element, or past the end. Some writers leave a comma before that.
    fn has_more(&mut self, end: u8) -> Result<bool, ImportError> {
        self.at += usize::from(self.peek()? == b',');
        let is_end = self.peek()? == end;
        self.at += usize::from(is_end);
        Ok(!is_end)
    }

    /// Moves past one value, by its brackets and quotes alone.
    fn value(&mut self) -> Result<Excerpt, ImportError> {
        self.peek()?;
        let (mut depth, mut in_text, mut is_escaped) = (0, false, false);
        for (length, &byte) in self.rest().iter().enumerate() {
            match byte {
                _ if length > MAX_VALUE_BYTES => return Err(self.damaged("one value is larger than 64 MiB")),
                _ if depth > MAX_DEPTH => return Err(self.damaged("it nests more than 128 deep")),
                _ if in_text => (in_text, is_escaped) = (is_escaped || byte != b'"', !is_escaped && byte == b'\\'),
                b',' | b':' | b'}' | b']' if depth == 0 && length == 0 => {
                    return Err(self.damaged("a value was expected"));
                }
                b',' | b':' | b'}' | b']' if depth == 0 => {
                    self.at += length;
                    return Ok(Excerpt { offset: (self.at - length) as u64, len: length as u32 });
                }
                b'"' => in_text = true,
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                _ => {}
            }
        }
        Err(self.cut())
    }

    fn events(
        &mut self,
        take: &mut impl FnMut(&Event, Excerpt, bool) -> Result<(), ImportError>,
    ) -> Result<(), ImportError> {
        self.expect(b'[')?;
        let (document, mut released) = (self.document, self.at);
        let mut checked = (0, "");
        ahead::try_for_each(std::iter::from_fn(|| self.event(&mut checked).transpose()), |(event, excerpt)| {
            let place = Cursor { document, at: excerpt.offset as usize };
            if place.at - released > RELEASE_BYTES {
                document.text.release(std::mem::replace(&mut released, place.at)..place.at);
            }
            let Some(event) = event else {
                let repaired = repair(place.slice(excerpt));
                return take(&serde_json::from_slice(&repaired).map_err(|error| place.damaged(error))?, excerpt, false);
            };
            take(&event, excerpt, true)
        })?;
        if self.document.text.was_cut() { Err(self.cut()) } else { Ok(()) }
    }

    /// Moves past the next event. Returns its place, and the event itself if it is strict JSON.
    /// `checked` is a stretch of valid UTF-8, and where that starts.
    fn event(&mut self, checked: &mut (usize, &'a str)) -> Result<Option<(Option<Event<'a>>, Excerpt)>, ImportError> {
        if !self.has_more(b']')? {
            return Ok(None);
        }
        let (offset, rest) = (self.at as u64, self.rest());
        if rest[0] != b'{' {
            return Err(self.damaged("an event is not an object"));
        }
        if self.at >= checked.0 + checked.1.len() {
            let window = &rest[..rest.len().min(CHECKED_BYTES)];
            let valid = str::from_utf8(window).or_else(|error| str::from_utf8(&window[..error.valid_up_to()]));
            *checked = (self.at, valid.unwrap_or_default());
        }
        let parse = |text: &'a str| {
            let mut stream = serde_json::Deserializer::from_str(text).into_iter();
            Some((Some(stream.next()?.ok()?), Excerpt { offset, len: stream.byte_offset() as u32 }))
        };
        if let Some(parsed) = checked.1.get(self.at - checked.0..).and_then(parse) {
            self.at += parsed.1.len as usize;
            return Ok(Some(parsed));
        }
        // It may only reach past what has been checked.
        let excerpt = self.value()?;
        Ok(str::from_utf8(self.slice(excerpt)).ok().and_then(parse).or(Some((None, excerpt))))
    }
}
