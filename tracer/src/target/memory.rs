//! Reads much the same places of a process over and over, in one system call a round.

use super::process::Process;

/// The kernel's limit on the pieces of one read.
const MAX_PIECES: usize = 1024;
/// A round that leaves out more of the last round's places than this reads the rest one by one.
const LOOKAHEAD: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Place {
    address: u64,
    length: usize,
}

/// Remembers what each round has asked for, and reads all that at once as the next begins.
#[derive(Default)]
pub struct Rounds {
    asked: Vec<Place>,
    /// Each with where it starts in `bytes`.
    fetched: Vec<(Place, usize)>,
    bytes: Vec<u8>,
}

/// One round.
pub struct Memory<'a> {
    pub process: &'a Process,
    rounds: &'a mut Rounds,
    /// How many of the fetched places have been used or passed over.
    used: usize,
}

impl Rounds {
    pub fn begin<'a>(&'a mut self, process: &'a Process) -> Memory<'a> {
        self.asked.truncate(MAX_PIECES);
        self.bytes.resize(self.asked.iter().map(|place| place.length).sum(), 0);
        let read = process.read_pieces(self.asked.iter().map(|place| (place.address, place.length)), &mut self.bytes);
        self.fetched.clear();
        let mut start = 0;
        for place in self.asked.drain(..) {
            if start + place.length <= read {
                self.fetched.push((place, start));
            }
            start += place.length;
        }
        Memory { process, rounds: self, used: 0 }
    }
}

impl Memory<'_> {
    /// `None` unless all of it can be read.
    pub fn read(&mut self, address: u64, length: usize) -> Option<Fields<'_>> {
        let place = Place { address, length };
        let Rounds { asked, fetched, bytes } = &mut *self.rounds;
        let start = match fetched[self.used..].iter().take(LOOKAHEAD).position(|known| known.0 == place) {
            Some(skipped) => {
                self.used += skipped + 1;
                fetched[self.used - 1].1
            }
            None => {
                let start = bytes.len();
                bytes.resize(start + length, 0);
                (self.process.read_memory(address, &mut bytes[start..]) == length).then_some(start)?
            }
        };
        asked.push(place);
        Some(Fields(&bytes[start..start + length]))
    }

    pub fn peek<T: bytemuck::Pod>(&mut self, address: u64) -> Option<T> {
        self.read(address, size_of::<T>())?.at(0)
    }
}

/// The bytes of a structure.
#[derive(Clone, Copy)]
pub struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    pub fn at<T: bytemuck::Pod>(self, offset: u32) -> Option<T> {
        self.0.get(offset as usize..offset as usize + size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};

    use super::*;
    use crate::target::scan;

    #[test]
    fn each_round_gives_what_is_there_then_whatever_the_last_one_asked_for() {
        const MARK: u64 = 0x1122_3344_5566_7788;
        // It reads each block into the same buffer.
        let mut child = Command::new("dd").arg("bs=32").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let process = Process::open(child.id()).unwrap();
        let mut rounds = Rounds::default();
        for (round, order) in (1..).zip([&[1, 2, 3][..], &[1, 3], &[3, 2, 1], &[], &[2, 2]]) {
            let block = [MARK, 10 * round + 1, 10 * round + 2, 10 * round + 3];
            child.stdin.as_mut().unwrap().write_all(bytemuck::bytes_of(&block)).unwrap();
            child.stdout.as_mut().unwrap().read_exact(&mut [0; 32]).unwrap();
            let (marks, _) = scan::word(&process, MARK);
            let mut memory = rounds.begin(&process);
            for &index in order {
                assert_eq!(memory.peek::<u64>(8), None);
                assert_eq!(memory.peek(marks[0] + 8 * index), Some(10 * round + index));
            }
        }
        child.kill().unwrap();
        child.wait().unwrap();
    }
}
