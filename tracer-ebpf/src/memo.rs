//! What one hit leaves for a later one.
//!
//! An insertion or a removal takes a lock, and costs nearly three times what a look-up does. Keys come again and again, as
//! threads repeat their calls and pools reuse their objects. So an entry that has been used is only marked as empty, and
//! is filled in place the next time. Entries whose keys do not come again age out.

use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;

use crate::arguments::{self, Arguments};

#[repr(C)]
pub struct Key {
    pub slot: u32,
    /// Zero for a pointer, which any thread may recall.
    pub thread: u32,
    pub word: u64,
}

/// 1 for each pointer that one site has noted for another, and 0 once it has been recalled.
#[map]
static POINTERS: LruHashMap<Key, u8> = LruHashMap::with_max_entries(1 << 15, 0);

/// The arguments of a call from its entry to its exit, and zeros after that.
#[map]
static KEPT: LruHashMap<Key, Arguments> = LruHashMap::with_max_entries(1 << 12, 0);

#[inline(always)]
pub fn remember(key: &Key) {
    match POINTERS.get_ptr_mut(key) {
        // SAFETY: the pointer is to a live map value.
        Some(is_noted) => unsafe { is_noted.write_volatile(1) },
        None => _ = POINTERS.insert(key, 1, 0),
    }
}

/// Says whether the pointer was noted, and forgets it.
#[inline(always)]
pub fn recall(key: &Key) -> bool {
    let Some(is_noted) = POINTERS.get_ptr_mut(key) else { return false };
    // SAFETY: the pointer is to a live map value.
    unsafe { is_noted.replace(0) != 0 }
}

#[inline(always)]
pub fn keep(key: &Key, own: &Arguments) {
    match KEPT.get_ptr_mut(key) {
        // SAFETY: the pointer is to a live map value, which only this thread uses.
        Some(kept) => unsafe { arguments::store(kept, |index| own[index]) },
        None => _ = KEPT.insert(key, own, 0),
    }
}

/// Gives zeros if the call's entry was not seen.
#[inline(always)]
pub fn restore(key: &Key, own: &mut Arguments) {
    // SAFETY: `own` is a reference, and `kept` points to a live map value, which only this thread uses.
    unsafe {
        let Some(kept) = KEPT.get_ptr_mut(key) else { return arguments::store(own, |_| 0) };
        arguments::store(own, |index| (*kept)[index]);
        arguments::store(kept, |_| 0);
    }
}
