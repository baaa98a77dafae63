//! Programs that run capture plans. They know no library: a probe's cookie names its plan.

#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]
#![cfg_attr(target_arch = "bpf", feature(core_intrinsics), expect(internal_features, reason = "BPF's atomic add"))]

mod arguments;
mod maps;
mod memo;
mod registers;
mod run;

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::bpf_get_attach_cookie;
use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;
use tracer_common::{COOKIE_PLACEHOLDER, Cookie};

use crate::maps::{HANDED_COOKIE, RUNNERS};

/// Every probe's program, from Linux 5.15.
#[uprobe]
pub fn by_cookie(context: ProbeContext) -> u32 {
    // SAFETY: the helper is given this program's own context.
    let cookie = unsafe { bpf_get_attach_cookie(context.as_ptr()) };
    run::hit(&context, Cookie::unpack(cookie));
    0
}

/// Stands in for cookies on older kernels: each site gets a copy with its cookie in place of the constant.
///
/// Those kernels run uprobe programs with preemption off, so nothing else touches this CPU's cell meanwhile.
#[uprobe]
pub fn stub(context: ProbeContext) -> u32 {
    if let Some(cell) = HANDED_COOKIE.get_ptr_mut(0) {
        // SAFETY: the pointer is to a live map value, and the callee is a program of this same type.
        unsafe {
            cell.write_volatile(COOKIE_PLACEHOLDER);
            RUNNERS.tail_call(&context, 0);
        }
    }
    0
}

/// What [`stub`] hands over to.
#[uprobe]
pub fn by_stub(context: ProbeContext) -> u32 {
    if let Some(&cookie) = HANDED_COOKIE.get(0) {
        run::hit(&context, Cookie::unpack(cookie));
    }
    0
}

/// Does nothing: for trying what the kernel offers, and for timing the trap alone.
#[uprobe]
pub fn empty(_context: ProbeContext) -> u32 {
    0
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[cfg(not(test))]
#[panic_handler]
fn panic(_info: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that could panic never loads.
    loop {}
}
