//! Whether an interpreter is collecting garbage. Distributions strip the collector's symbols, so its flag is read.
//!
//! The collector's state is part of the interpreter's. It has the heads of the generations, which are circular lists, then
//! their statistics, the flag, and the lists `gc.garbage` and `gc.callbacks`. That order finds the flag in any release.

use crate::target::process::Process;
use crate::target::symbolize::Module;

/// The collector's state lies near the start of the interpreter's.
const SEARCHED_WORDS: usize = 2048;
/// From the head of the last generation to `gc.garbage`.
const MAX_WORDS_BETWEEN: usize = 16;

pub struct Collector {
    /// From 3.15 it is that of the frame which began the collection, which is set for just as long.
    flag: u64,
}

impl Collector {
    pub fn find(process: &Process, python: &Module, interpreter: u64) -> Option<Self> {
        let list_type = python.in_process(python.binary.data_symbol("PyList_Type")?);
        let mut words = vec![0u64; SEARCHED_WORDS];
        let length = process.read_memory(interpreter, bytemuck::cast_slice_mut(&mut words));
        words.truncate(length / 8);
        let address_of = |index: usize| interpreter + 8 * index as u64;
        let second_word = |object: u64| process.peek::<u64>(object.checked_add(8).filter(|_| object != 0)?);
        // The low bits of a link back are flags.
        let is_head = |index: usize| second_word(words[index]).is_some_and(|back| back & !3 == address_of(index));
        let is_list = |index: usize| second_word(words[index]) == Some(list_type);
        let garbage = (MAX_WORDS_BETWEEN..words.len().saturating_sub(1))
            .find(|&index| is_list(index) && is_list(index + 1) && (index - MAX_WORDS_BETWEEN..index).any(is_head))?;
        Some(Self { flag: address_of(garbage - 1) })
    }

    pub fn is_collecting(&self, process: &Process) -> bool {
        process.peek::<u32>(self.flag).is_some_and(|flag| flag != 0)
    }
}
