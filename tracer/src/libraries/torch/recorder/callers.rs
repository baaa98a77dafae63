//! Whether a send or a receive was issued by itself. A hook's entries do not say so, but their Python stacks do.

use foldhash::HashMap;

use super::containers::read_array;
use crate::target::process::Process;

const TRANSFERS: [&str; 4] = ["isend", "irecv", "send", "recv"];
const BATCH: &str = "batch_isend_irecv";
/// The batch is the caller of the transfer, with at most a few wrappers between.
const INNERMOST_FRAMES: u64 = 6;
/// A frame is a code object and a place in it.
const FRAME_WORDS: usize = 2;
/// In every release of Python, a code object has the pointer to its name within so many words.
const CODE_WORDS: usize = 24;
/// Where a short string's characters may start: from 3.12, before it, and in a build with no global lock.
const CHARACTERS: [u64; 3] = [40, 48, 56];

/// `functions` are those of its stack.
pub fn is_lone_transfer<'a>(functions: impl Iterator<Item = &'a str> + Clone) -> bool {
    functions.clone().any(|name| TRANSFERS.contains(&name)) && functions.clone().all(|name| name != BATCH)
}

/// By code object, its name if that is one of those above.
#[derive(Default)]
pub struct Callers(HashMap<u64, Option<&'static str>>);

impl Callers {
    /// `traceback` is a `torch::CapturedTraceback`, whose table of methods a vector of frames follows.
    pub fn is_lone_transfer(&mut self, process: &Process, traceback: u64) -> bool {
        let Some([_, begin, end]) = process.peek::<[u64; 3]>(traceback) else { return false };
        let count = (end.saturating_sub(begin) / (8 * FRAME_WORDS as u64)).min(INNERMOST_FRAMES);
        let frames: Vec<[u64; FRAME_WORDS]> = read_array(process, begin, count as usize).unwrap_or_default();
        let name = |&[code, _]: &[u64; FRAME_WORDS]| *self.0.entry(code).or_insert_with(|| known_name(process, code));
        let names: Vec<_> = frames.iter().filter_map(name).collect();
        is_lone_transfer(names.into_iter())
    }
}

fn known_name(process: &Process, code: u64) -> Option<&'static str> {
    let fields: Vec<u64> = read_array(process, code, CODE_WORDS)?;
    let starts = fields.into_iter().flat_map(|field| CHARACTERS.map(|offset| field.wrapping_add(offset)));
    let mut texts = starts.filter_map(|start| process.peek_text(start, BATCH.len() + 1));
    texts.find_map(|text| TRANSFERS.into_iter().chain([BATCH]).find(|name| *name == text))
}
