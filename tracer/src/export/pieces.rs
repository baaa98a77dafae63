//! The few JSON pieces that an event is made of, appended straight to a buffer.

use serde::Serialize;

use super::describe::Arg;

/// Every method returns the buffer, so that an event reads as one chain.
pub trait Json {
    fn raw(&mut self, json: &str) -> &mut Self;
    fn int(&mut self, number: impl itoa::Integer) -> &mut Self;
    fn text(&mut self, text: &str) -> &mut Self;
    /// Nanoseconds as microseconds with three decimals, with no float in between.
    fn micros(&mut self, nanos: u64) -> &mut Self;
    fn value(&mut self, value: &(impl Serialize + ?Sized)) -> &mut Self;
    /// Ends a list in which each element has a comma after it.
    fn close(&mut self, bracket: &str) -> &mut Self;

    fn signed_micros(&mut self, nanos: i64) -> &mut Self {
        self.raw(if nanos < 0 { "-" } else { "" }).micros(nanos.unsigned_abs())
    }

    #[inline]
    fn arg(&mut self, value: Arg) -> &mut Self {
        match value {
            Arg::Bool(value) => self.value(&value),
            Arg::Int(value) => self.int(value),
            Arg::Uint(value) => self.int(value),
            Arg::Float(value) => self.value(&value),
            Arg::Text(value) => self.text(value),
            Arg::Json(value) => self.raw(value),
        }
    }
}

impl Json for Vec<u8> {
    #[inline]
    fn close(&mut self, bracket: &str) -> &mut Self {
        self.pop_if(|last| *last == b',');
        self.raw(bracket)
    }

    #[inline]
    fn raw(&mut self, json: &str) -> &mut Self {
        self.extend_from_slice(json.as_bytes());
        self
    }

    #[inline]
    fn int(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.raw(itoa::Buffer::new().format(number))
    }

    #[inline]
    fn text(&mut self, text: &str) -> &mut Self {
        let escapes = text.bytes().fold(false, |found, byte| found | (byte < b' ') | (byte == b'"') | (byte == b'\\'));
        if escapes { self.value(text) } else { self.raw("\"").raw(text).raw("\"") }
    }

    #[inline]
    fn micros(&mut self, nanos: u64) -> &mut Self {
        let digit = |place: u64| b'0' + (nanos / place % 10) as u8;
        self.int(nanos / 1000).extend_from_slice(&[b'.', digit(100), digit(10), digit(1)]);
        self
    }

    fn value(&mut self, value: &(impl Serialize + ?Sized)) -> &mut Self {
        serde_json::to_writer(&mut *self, value).expect("plain data serializes, and a Vec takes every write");
        self
    }
}
