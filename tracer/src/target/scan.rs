//! Looks for objects in a live process without growing it: only private anonymous pages that are already present.

use std::fs::File;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;

use rustix::time::{ClockId, clock_gettime};

use super::process::Process;

/// A real job holds tens of gigabytes, nearly all of it in large regions that hold tensors and no objects.
const MAX_BYTES: u64 = 2 << 30;
/// Of this thread's own time, so that a busy host is searched as far as an idle one.
const MAX_SECONDS: f64 = 0.6;
const CHUNK_PAGES: usize = 256;
const PRESENT: u64 = 1 << 63;

/// The places of the words that `is_wanted`, given each place and its word. The flag says that all was looked at.
pub fn words(process: &Process, is_wanted: impl Fn(u64, u64) -> bool) -> (Vec<u64>, bool) {
    search(process, |address, words, found| {
        let words = (address..).step_by(8).zip(words);
        found.extend(words.filter(|&(at, &word)| word != 0 && is_wanted(at, word)).map(|(at, _)| at));
        ControlFlow::Continue(())
    })
}

/// The same for one word.
pub fn word(process: &Process, wanted: u64) -> (Vec<u64>, bool) {
    any_word_until(process, &[wanted], |_| false)
}

/// The same for a few words, but it stops as soon as the places so far are enough.
pub fn any_word_until(process: &Process, wanted: &[u64], is_enough: impl Fn(&[u64]) -> bool) -> (Vec<u64>, bool) {
    search(process, |address, words, found| {
        let before = found.len();
        for bytes in wanted.iter().map(|word| word.to_ne_bytes()) {
            let places = memchr::memmem::find_iter(bytemuck::cast_slice(words), &bytes);
            found.extend(places.filter(|at| at % 8 == 0).map(|at| address + at as u64));
        }
        if found.len() > before && is_enough(found) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })
}

fn search(process: &Process, look: impl Fn(u64, &[u64], &mut Vec<u64>) -> ControlFlow<()>) -> (Vec<u64>, bool) {
    const MAX_FOUND: usize = 1 << 18;
    let (Ok(mut regions), Ok(pagemap)) = (process.regions(), File::open(process.path("pagemap"))) else {
        return (Vec::new(), false);
    };
    let is_heap = |path: &[u8]| path.is_empty() || path == b"[heap]" || path.starts_with(b"[anon:");
    regions.retain(|it| {
        it.writable && it.private && it.inode.is_none() && is_heap(it.path.as_os_str().as_encoded_bytes())
    });
    regions.sort_by_key(|region| (region.path.as_os_str().is_empty(), region.range.end - region.range.start));
    let spent = || clock_gettime(ClockId::ThreadCPUTime);
    let seconds = |time: rustix::time::Timespec| time.tv_sec as f64 + time.tv_nsec as f64 / 1e9;
    let (page, started) = (rustix::param::page_size(), spent());
    let (mut found, mut read, mut buffer) = (Vec::new(), 0, vec![0u64; CHUNK_PAGES * page / 8]);
    for region in regions {
        for start in region.range.clone().step_by(CHUNK_PAGES * page) {
            if read > MAX_BYTES || seconds(spent() - started) > MAX_SECONDS || found.len() > MAX_FOUND {
                return (found, false);
            }
            let mut entries = [0u64; CHUNK_PAGES];
            let entries = &mut entries[..CHUNK_PAGES.min((region.range.end - start) as usize / page)];
            let _ = pagemap.read_exact_at(bytemuck::cast_slice_mut(entries), start / page as u64 * 8);
            let mut address = start;
            for run in entries.chunk_by(|a, b| a & PRESENT == b & PRESENT) {
                if run[0] & PRESENT != 0 {
                    let length =
                        process.read_memory(address, &mut bytemuck::cast_slice_mut(&mut buffer)[..run.len() * page]);
                    if look(address, &buffer[..length / 8], &mut found).is_break() {
                        return (found, true);
                    }
                    read += length as u64;
                }
                address += (run.len() * page) as u64;
            }
        }
    }
    (found, true)
}
