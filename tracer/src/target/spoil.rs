//! For the fuzzer: changes the tracer's own copies of a job's memory, as a torn read or an unknown layout would.

use std::hash::BuildHasher;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static SEED: LazyLock<Option<u64>> = LazyLock::new(|| std::env::var("TRACER_LAB_SPOIL").ok()?.parse().ok());
static READS: AtomicU64 = AtomicU64::new(0);

const WORDS: [u64; 6] = [0, 1, u32::MAX as u64, i64::MAX as u64, 1 << 63, u64::MAX];

pub fn apply(copy: &mut [u8]) {
    let Some(seed) = *SEED else { return };
    let read = READS.fetch_add(1, Relaxed);
    let below = |draw: u8, bound: usize| {
        foldhash::quality::FixedState::with_seed(seed).hash_one((read, draw)) as usize % bound.max(1)
    };
    // A reader gives up at its first bad pointer, so some seeds spoil few reads, and reach further.
    if below(0, 4 << (seed % 8)) != 0 {
        return;
    }
    let at = below(1, copy.len()) & !3;
    let width = [4, 8][below(2, 2)];
    if let Some(word) = copy.get_mut(at..at + width) {
        match WORDS.get(below(3, 2 * WORDS.len())) {
            Some(extreme) => word.copy_from_slice(&extreme.to_ne_bytes()[..width]),
            None => word[below(4, width)] ^= 1 << below(5, 8),
        }
    }
}
