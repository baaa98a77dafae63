//! The registers of the probed thread, by their place in the kernel's `pt_regs`.

use aya_ebpf::EbpfContext;
use aya_ebpf::programs::ProbeContext;
use tracer_common::ARGUMENTS;

#[cfg(not(bpf_target_arch = "aarch64"))]
mod place {
    /// rdi, rsi, rdx, rcx, r8, r9.
    pub const ARGUMENTS: &[usize] = &[14, 13, 12, 11, 9, 8];
    pub const RESULT: usize = 10;
    pub const FP: usize = 4;
    pub const SP: usize = 19;
}

#[cfg(bpf_target_arch = "aarch64")]
mod place {
    pub const ARGUMENTS: &[usize] = &[0, 1, 2, 3, 4, 5, 6, 7];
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
    let argument = |index: usize| place::ARGUMENTS.get(index).map_or(0, |&place| get(context, place));
    [argument(0), argument(1), argument(2), argument(3), argument(4), argument(5), argument(6), argument(7)]
}
