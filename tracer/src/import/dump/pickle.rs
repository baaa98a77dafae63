//! A pickle, read as data: nothing in it is looked up or run.

use pickled::{DeOptions, HashableValue, Value};
use serde::de::DeserializeOwned;

use crate::import::document::MAX_EXPANSION;

/// A dump nests five deep.
const MAX_DEPTH: usize = 16;
/// What a value is taken to cost, besides its text.
const VALUE_BYTES: u64 = 16;
const NOT_PLAIN: &str = "it holds objects, or nests or repeats itself as no dump does";

/// A pickle can nest one level for every two bytes, and dropping its value recurses as deep. So this runs on a large
/// stack, which costs only what is used.
pub fn read<T: DeserializeOwned + Send>(bytes: &[u8]) -> Result<T, String> {
    const STACK_BYTES_A_BYTE: usize = 1024;
    const MAX_STACK_BYTES: usize = 1 << 30;
    let stack_bytes = bytes.len().saturating_mul(STACK_BYTES_A_BYTE).clamp(1 << 20, MAX_STACK_BYTES);
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(stack_bytes).spawn_scoped(scope, || parse(bytes));
        thread.map_err(|error| error.to_string())?.join().unwrap_or_else(|_| Err("it is no valid pickle".into()))
    })
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    check_opcodes(bytes)?;
    let value = pickled::value_from_slice(bytes, DeOptions::new()).map_err(|error| error.to_string())?;
    let mut room = MAX_EXPANSION * bytes.len() as u64;
    if !is_plain(&value, MAX_DEPTH, &mut room) {
        return Err(NOT_PLAIN.into());
    }
    pickled::from_value(value).map_err(|error| error.to_string())
}

/// The reader makes a table as long as the highest number under which a value is remembered, so one damaged number would
/// take all the memory there is. A pickle that is cut short passes, and is left to the reader.
fn check_opcodes(bytes: &[u8]) -> Result<(), String> {
    let mut rest = bytes;
    while let Some((&opcode, after)) = rest.split_first() {
        let number = |width: usize| after.iter().take(width).rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
        let argument_bytes = match opcode {
            b'.' => break,
            b'r' if number(4) > bytes.len() => return Err("it is damaged".into()),
            // Marks, dropping a value, containers, constants, and remembering a value under the next number.
            b'(' | b'0' | b')' | b']' | b'}' | b'a' | b'e' | b's' | b't' | b'u' | b'N' | 0x85..=0x89 | 0x94 => 0,
            // The protocol, frames, numbers, and remembering or recalling a value under a given number.
            0x80 | b'K' | b'h' | b'q' => 1,
            b'M' => 2,
            b'J' | b'j' | b'r' => 4,
            b'G' | 0x95 => 8,
            // Long integers and text, after their length.
            0x8a | 0x8c => 1 + number(1),
            b'X' => 4 + number(4),
            _ => return Err(NOT_PLAIN.into()),
        };
        rest = after.get(argument_bytes..).unwrap_or_default();
    }
    Ok(())
}

/// Whether it is a tree of numbers and text that fits in `room` bytes. A value that is shared counts each time.
fn is_plain(value: &Value, depth: usize, room: &mut u64) -> bool {
    if depth == 0 || !take(room, VALUE_BYTES) {
        return false;
    }
    match value {
        Value::None | Value::Bool(_) | Value::I64(_) | Value::F64(_) => true,
        Value::Int(number) => take(room, number.bits() / 8),
        Value::String(text) => take(room, text.inner().len() as u64),
        Value::List(items) => items.inner().iter().all(|item| is_plain(item, depth - 1, room)),
        Value::Tuple(items) => items.inner().iter().all(|item| is_plain(item, depth - 1, room)),
        Value::Dict(entries) => entries.inner().iter().all(|(key, item)| {
            let HashableValue::String(key) = key else { return false };
            take(room, key.inner().len() as u64) && is_plain(item, depth - 1, room)
        }),
        _ => false,
    }
}

fn take(room: &mut u64, bytes: u64) -> bool {
    *room = room.saturating_sub(bytes);
    *room > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_number_of_a_remembered_value_is_an_error() {
        // What Python's `pickle.dumps(["r", 300], protocol)` gives for protocols 2 and 4.
        let two = b"\x80\x02]q\x00(X\x01\x00\x00\x00rq\x01M,\x01e.";
        let four = b"\x80\x04\x95\x0c\x00\x00\x00\x00\x00\x00\x00]\x94(\x8c\x01r\x94M,\x01e.";
        for whole in [&two[..], four] {
            assert_eq!(read(whole), Ok(serde_json::json!(["r", 300])));
        }
        for damaged in [&b"\x80\x02]r\xff\xff\xff\xff."[..], b"\x80\x02]p4000000000\n."] {
            assert!(read::<serde_json::Value>(damaged).is_err());
        }
    }
}
