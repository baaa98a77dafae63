//! The maps, which user space finds by name.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray, ProgramArray, RingBuf};
use tracer_common::{Counts, MAX_PLANS, MAX_SLOTS, Plan, Slot};

/// User space sets the real size.
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(1 << 16, 0);

#[map]
pub static PLANS: Array<Plan> = Array::with_max_entries(MAX_PLANS, 0);

#[map]
pub static SLOTS: Array<Slot> = Array::with_max_entries(MAX_SLOTS, 0);

#[map]
pub static COUNTS: Array<Counts> = Array::with_max_entries(MAX_SLOTS, 0);

#[map]
pub static HANDED_COOKIE: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

#[map]
pub static RUNNERS: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// Adds one to a counter that other CPUs add to as well.
///
/// # Safety
///
/// `counter` is an aligned field of a live map value.
#[inline(always)]
pub unsafe fn count(counter: *mut u64) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "bpf")]
        core::intrinsics::atomic_xadd::<u64, u64, { core::intrinsics::AtomicOrdering::Relaxed }>(counter, 1);
        #[cfg(not(target_arch = "bpf"))]
        core::sync::atomic::AtomicU64::from_ptr(counter).fetch_add(1, core::sync::atomic::Ordering::Relaxed);
    }
}
