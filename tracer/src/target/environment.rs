//! A process's variables. `/proc/PID/environ` has only those that it started with, and loses them to a title that is
//! written over them. The C library has them all as they are now.

use std::sync::Arc;

use super::deadline::{self, Stuck};
use super::exports;
use super::labels::Variables;
use super::process::Process;

const MAX_VARIABLES: usize = 1 << 14;
const MAX_VALUE_CHARS: usize = 256;
/// The name of any variable that is wanted, and that much of its value.
const MAX_ENTRY_BYTES: usize = 64 + 4 * MAX_VALUE_CHARS;

#[derive(Default)]
pub struct Environment {
    pub started: Variables,
    /// Those, with what it has set since.
    pub now: Variables,
}

impl Environment {
    /// Only the variables that are wanted. It waits for the process, up to a deadline.
    pub fn read(process: &Arc<Process>, wanted: fn(&str) -> bool) -> Result<Self, Stuck> {
        let started = deadline::under_lock(process, move |process| started_with(process, wanted))?;
        // The list may be moved as it is read.
        let read_twice = move |process: &Process| in_libc(process, wanted).or_else(|| in_libc(process, wanted));
        let mut now = started.clone();
        now.extend(deadline::read(process, read_twice).ok().flatten().unwrap_or_default());
        Ok(Self { started, now })
    }
}

fn variable(entry: &str, wanted: fn(&str) -> bool) -> Option<(String, String)> {
    let (key, value) = entry.split_once('=').filter(|(key, _)| wanted(key))?;
    Some((key.into(), value.chars().take(MAX_VALUE_CHARS).collect()))
}

fn started_with(process: &Process, wanted: fn(&str) -> bool) -> Variables {
    process.text("environ").unwrap_or_default().split('\0').filter_map(|entry| variable(entry, wanted)).collect()
}

fn in_libc(process: &Process, wanted: fn(&str) -> bool) -> Option<Variables> {
    let anchor = exports::libc_variable(process, &["__environ", "environ"])?;
    let list: u64 = process.peek(anchor)?;
    let mut addresses = vec![0u64; MAX_VARIABLES];
    let mut length = 0;
    // A piece at a time, so that little of the heap behind the list is touched.
    for piece in addresses.chunks_mut(64) {
        let read = process.read_memory(list.wrapping_add(8 * length as u64), bytemuck::cast_slice_mut(piece)) / 8;
        let entries = piece[..read].iter().take_while(|&&address| address != 0).count();
        length += entries;
        if entries < piece.len() {
            break;
        }
    }
    let read = |&address: &u64| variable(&process.peek_text(address, MAX_ENTRY_BYTES)?, wanted);
    let variables = addresses[..length].iter().filter_map(read).collect();
    (process.peek(anchor) == Some(list)).then_some(variables)
}
