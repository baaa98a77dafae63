//! A pickle, read as data: nothing in it is looked up or run.

use pickled::{DeOptions, HashableValue, Value};
use serde::de::DeserializeOwned;

use crate::import::document::MAX_EXPANSION;

/// A dump nests five deep.
const MAX_DEPTH: usize = 16;
/// What a value is taken to cost, besides its text.
const VALUE_BYTES: u64 = 16;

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
    let value = pickled::value_from_slice(bytes, DeOptions::new()).map_err(|error| error.to_string())?;
    let mut room = MAX_EXPANSION * bytes.len() as u64;
    if !is_plain(&value, MAX_DEPTH, &mut room) {
        return Err("it holds objects, or nests or repeats itself as no dump does".into());
    }
    pickled::from_value(value).map_err(|error| error.to_string())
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
