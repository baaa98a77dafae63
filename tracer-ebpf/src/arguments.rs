//! The register arguments of a call.
//!
//! The compiler would copy or clear an array by calling `memmove` or `memset`, which in eBPF go a byte at a time and took a
//! quarter of a program's time. Volatile stores keep it to whole words.

use tracer_common::ARGUMENTS;

pub type Arguments = [u64; ARGUMENTS];

/// # Safety
///
/// `to` is aligned, and may be written.
#[inline(always)]
pub unsafe fn store(to: *mut Arguments, word_at: impl Fn(usize) -> u64) {
    for index in 0..ARGUMENTS {
        // SAFETY: the caller's promise, and the index is within the array.
        unsafe { to.cast::<u64>().add(index).write_volatile(word_at(index)) };
    }
}
