//! Kineto's plugin ABI. Each structure starts with its own size up to the end of its last field, and may only grow.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;

pub const ENTRY_POINT: &[u8] = b"KinetoPlugin_register\0";

/// By number, as Kineto spells them. The first is no type.
pub const EVENT_TYPES: [&str; 25] = [
    "invalid",
    "cpu_op",
    "user_annotation",
    "gpu_user_annotation",
    "gpu_memcpy",
    "gpu_memset",
    "kernel",
    "external_correlation",
    "cuda_runtime",
    "cuda_driver",
    "cpu_instant_event",
    "python_function",
    "overhead",
    "mtia_runtime",
    "mtia_ccp_events",
    "mtia_insight",
    "cuda_sync",
    "glow_runtime",
    "cuda_profiler_range",
    "hpu_op",
    "xpu_runtime",
    "collective_comm",
    "gpu_pm_counter",
    "privateuse1_runtime",
    "privateuse1_driver",
];
pub const FLOW_TYPES: [&str; 3] = ["invalid", "fwdbwd", "ac2g"];

/// # Safety
///
/// The type starts with a `usize`, and any bytes are a value of it.
pub unsafe trait Structure: Copy {
    const SIZE: usize;
}

/// Copies a structure that a plugin points to, unless it is older than ours. What a newer one adds is ignored.
///
/// # Safety
///
/// `pointer` is null, or points to as many bytes as its first field says.
pub unsafe fn read<T: Structure>(pointer: *const T) -> Option<T> {
    // SAFETY: the caller's promise, and that of the trait.
    unsafe {
        (!pointer.is_null() && pointer.cast::<usize>().read_unaligned() >= T::SIZE).then(|| {
            let mut value: T = std::mem::zeroed();
            std::ptr::copy_nonoverlapping(pointer.cast::<u8>(), (&raw mut value).cast(), T::SIZE);
            value
        })
    }
}

macro_rules! structure {
    ($name:ident { $($field:ident: $kind:ty,)* ; $last:ident: $last_kind:ty }) => {
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name {
            pub size: usize,
            $(pub $field: $kind,)*
            pub $last: $last_kind,
        }

        // SAFETY: the fields are integers, raw pointers and optional function pointers.
        unsafe impl Structure for $name {
            const SIZE: usize = offset_of!($name, $last) + size_of::<$last_kind>();
        }
    };
}

pub type Handle = *mut c_void;
pub type Method<T> = Option<unsafe extern "C" fn(*mut T) -> c_int>;
pub type Callback<T> = Option<unsafe extern "C" fn(Handle, *const T) -> c_int>;
pub type Register = unsafe extern "C" fn(*const Registry) -> c_int;

structure!(Registry { handle: Handle, ; register: Callback<Interface> });
structure!(Interface {
    create: Method<Create>,
    destroy: Method<Plain>,
    query: Method<Query>,
    start: Method<Plain>,
    stop: Method<Plain>,
    correlation_hooks: [usize; 4],
    ; process: Method<ProcessEvents>
});
structure!(Create { profiler: Handle, enabled: *mut c_int, ; enabled_length: usize });
structure!(Plain { ; profiler: Handle });
structure!(Query { profiler: Handle, name: *mut c_char, name_length: usize, supported: *mut c_int, ; supported_length: usize });
structure!(ProcessEvents { profiler: Handle, ; builder: *const Builder });
structure!(Builder {
    handle: Handle,
    add_event: Callback<Event>,
    set_name: Callback<c_char>,
    set_flow: Callback<Flow>,
    add_metadata: Option<unsafe extern "C" fn(Handle, *const c_char, *const c_char) -> c_int>,
    add_device: Callback<Device>,
    ; add_resource: Callback<Resource>
});
structure!(Event { kind: c_int, start: i64, end: i64, id: i64, device: i32, ; resource: i32 });
structure!(Flow { kind: c_int, id: u32, ; starts: u8 });
structure!(Device { id: i64, order: i64, name: *const c_char, ; label: *const c_char });
structure!(Resource { device: i32, id: i32, order: i32, ; name: *const c_char });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sizes_are_those_that_a_c_compiler_gives() {
        let sizes = [Registry::SIZE, Interface::SIZE, Create::SIZE, Plain::SIZE, Query::SIZE, ProcessEvents::SIZE];
        assert_eq!(sizes, [24, 88, 32, 16, 48, 24]);
        assert_eq!([Builder::SIZE, Event::SIZE, Flow::SIZE, Device::SIZE, Resource::SIZE], [64, 48, 17, 40, 32]);
    }
}
