//! A read-only file mapping that survives the file being cut short.
//!
//! `cp new.so old.so` truncates in place, and touching a page past the new end raises SIGBUS. The handler here swaps
//! such a mapping for zeros, which every reader already takes for a damaged file.

use std::{
    ffi::{c_int, c_void},
    fs::File,
    io, mem,
    ops::Deref,
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use memmap2::Mmap;

/// Where a mapping is, in a form that a signal handler can read. A free guard starts at zero.
struct Guard {
    start: AtomicUsize,
    length: AtomicUsize,
    was_cut: AtomicBool,
}

/// Far more files than are open at once. Any beyond these go unguarded.
static GUARDS: [Guard; 4096] =
    [const { Guard { start: AtomicUsize::new(0), length: AtomicUsize::new(0), was_cut: AtomicBool::new(false) } }; _];

static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

pub struct Mapping {
    map: Mmap,
    guard: Option<&'static Guard>,
}

impl Mapping {
    pub fn new(file: &File) -> io::Result<Self> {
        PREVIOUS_ACTION.get_or_init(install_handler);
        // SAFETY: the mapping is read-only, and its readers check every length that they take from it at the point of
        // use, so bytes that change under them give a wrong answer at worst.
        let map = unsafe { Mmap::map(file) }?;
        let start = map.as_ptr().addr();
        let guard = GUARDS.iter().find(|guard| guard.start.compare_exchange(0, start, SeqCst, SeqCst).is_ok());
        if let Some(guard) = guard {
            guard.was_cut.store(false, SeqCst);
            guard.length.store(map.len(), SeqCst);
        }
        Ok(Self { map, guard })
    }

    /// Hands back the pages of this range, so that a large file that is read once does not count as our memory.
    pub fn release(&self, range: std::ops::Range<usize>) {
        // SAFETY: the mapping is read-only and backed by its file, so the pages come back as they were when next read.
        let _ =
            unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
    }

    /// Whether a read has found the file shorter than it was, so that anything read since is void.
    pub fn was_cut(&self) -> bool {
        self.guard.is_some_and(|guard| guard.was_cut.load(SeqCst))
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Some(guard) = self.guard {
            guard.length.store(0, SeqCst);
            guard.start.store(0, SeqCst);
        }
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that SA_SIGINFO calls for.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn on_bus_error(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let address = unsafe { (*info).si_addr() }.addr();
    if !GUARDS.iter().any(|guard| guard.zero_if_it_holds(address)) {
        // Not ours: the access faults again, and then goes where it would have gone without this handler.
        // SAFETY: both calls are async-signal-safe, and the action is one that the kernel gave us.
        unsafe {
            match PREVIOUS_ACTION.get() {
                Some(previous) => _ = libc::sigaction(libc::SIGBUS, previous, ptr::null_mut()),
                None => _ = libc::signal(libc::SIGBUS, libc::SIG_DFL),
            }
        }
    }
}

impl Guard {
    fn zero_if_it_holds(&self, address: usize) -> bool {
        let (start, length) = (self.start.load(SeqCst), self.length.load(SeqCst));
        if address.wrapping_sub(start) >= length || self.start.load(SeqCst) != start {
            return false;
        }
        self.was_cut.store(true, SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the range is exactly one `Mapping`, which the faulting thread is borrowing and so keeps alive.
        unsafe {
            libc::mmap(ptr::without_provenance_mut(start), length, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED
        }
    }
}
