//! The registers of the probed thread, by their place in the kernel's `pt_regs`.

use aya_ebpf::EbpfContext;
use aya_ebpf::programs::ProbeContext;
use tracer_common::ARGUMENTS;

#[cfg(not(bpf_target_arch = "aarch64"))]
mod place {
    /// rdi, rsi, rdx, rcx, r8, r9. No plan uses the last two.
    pub const ARGUMENTS: [usize; super::ARGUMENTS] = [14, 13, 12, 11, 9, 8, 8, 8];
    pub const RESULT: usize = 10;
    pub const FP: usize = 4;
    pub const SP: usize = 19;
}

#[cfg(bpf_target_arch = "aarch64")]
mod place {
    pub const ARGUMENTS: [usize; super::ARGUMENTS] = [0, 1, 2, 3, 4, 5, 6, 7];
    pub const RESULT: usize = 0;
    pub const FP: usize = 29;
    pub const SP: usize = 31;
}

pub use place::{FP, RESULT, SP};

#[inline(always)]
pub fn get(context: &ProbeContext, place: usize) -> u64 {
    // SAFETY: a uprobe's context is a `pt_regs`, and every place above lies inside it.
    unsafe { context.as_ptr().cast::<u64>().add(place).read_volatile() }
}

#[inline(always)]
pub fn arguments(context: &ProbeContext) -> [u64; ARGUMENTS] {
    core::array::from_fn(|index| get(context, place::ARGUMENTS[index]))
}
