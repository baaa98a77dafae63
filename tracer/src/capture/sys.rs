//! The kernel calls that aya 0.14 does not make: multi-uprobe links, and the loading that they need.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_insn, bpf_prog_type};
use perf_event_open_sys as perf;

pub const MULTI: u32 = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
pub const PLAIN: u32 = 0;

/// # Safety
///
/// `attributes` is the start of `union bpf_attr` for this command, and what it points to outlives the call.
unsafe fn bpf<T>(command: bpf_cmd, attributes: &T) -> io::Result<i32> {
    // SAFETY: the caller's promise.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, attributes, size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        answer => Ok(answer as i32),
    }
}

/// # Safety
///
/// As for [`bpf`], with a command that answers with a new descriptor.
unsafe fn bpf_fd<T>(command: bpf_cmd, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise, and nothing else owns a new descriptor.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// The verifier explains a refusal in `log`, if that is not empty.
pub fn load(code: &[bpf_insn], attach_type: u32, log: &mut [u8]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attributes {
        kind: u32,
        length: u32,
        code: u64,
        license: u64,
        log_level: u32,
        log_size: u32,
        log: u64,
        version_and_flags: u64,
        name: [u8; 16],
        interface: u32,
        attach_type: u32,
    }
    let attributes = Attributes {
        kind: bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32,
        length: code.len() as u32,
        code: code.as_ptr() as u64,
        license: c"Dual MIT/GPL".as_ptr() as u64,
        log_level: u32::from(!log.is_empty()),
        log_size: log.len() as u32,
        log: if log.is_empty() { 0 } else { log.as_mut_ptr() as u64 },
        version_and_flags: 0,
        name: *b"tracer\0\0\0\0\0\0\0\0\0\0",
        interface: 0,
        attach_type,
    };
    // SAFETY: the layout is that of BPF_PROG_LOAD, and each pointer is to a slice of the length given beside it.
    unsafe { bpf_fd(bpf_cmd::BPF_PROG_LOAD, &attributes) }
}

/// Makes `program` the first entry of a program array.
pub fn set_tail_call(array: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    let (key, value) = (0u32, program.as_raw_fd());
    let attributes = [array.as_raw_fd() as u64, &raw const key as u64, &raw const value as u64, 0];
    // SAFETY: the layout is that of BPF_MAP_UPDATE_ELEM, and a program array's keys and values have 32 bits.
    unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, &attributes).map(drop) }
}

/// Where probes go. `pid` is never 0, which would mean every process.
#[derive(Clone, Copy)]
pub struct Spot<'a> {
    pub path: &'a Path,
    pub pid: u32,
    pub on_return: bool,
}

/// One link for many sites, each given as its offset and its cookie.
pub fn link_many(program: BorrowedFd, spot: Spot, sites: &[(u64, u64)]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attributes {
        head: [u32; 4],
        path: u64,
        offsets: u64,
        counters: u64,
        cookies: u64,
        count: u32,
        flags: u32,
        pid: u64,
    }
    let path = CString::new(spot.path.as_os_str().as_bytes())?;
    let (offsets, cookies): (Vec<u64>, Vec<u64>) = sites.iter().copied().unzip();
    let attributes = Attributes {
        head: [program.as_raw_fd() as u32, 0, MULTI, 0],
        path: path.as_ptr() as u64,
        offsets: offsets.as_ptr() as u64,
        counters: 0,
        cookies: cookies.as_ptr() as u64,
        count: sites.len() as u32,
        flags: spot.on_return.into(),
        pid: spot.pid.into(),
    };
    // SAFETY: the layout is that of BPF_LINK_CREATE for this attach type, and both arrays have `count` entries.
    unsafe { bpf_fd(bpf_cmd::BPF_LINK_CREATE, &attributes) }
}

/// One perf-event uprobe. `source` is the kernel's number for such events.
pub fn link_one(program: BorrowedFd, source: u32, spot: Spot, offset: u64, cookie: Option<u64>) -> io::Result<OwnedFd> {
    let path = CString::new(spot.path.as_os_str().as_bytes())?;
    let mut attributes = perf::bindings::perf_event_attr {
        type_: source,
        size: size_of::<perf::bindings::perf_event_attr>() as u32,
        config: spot.on_return.into(),
        ..Default::default()
    };
    attributes.__bindgen_anon_3.config1 = path.as_ptr() as u64;
    attributes.__bindgen_anon_4.config2 = offset;
    let event = open_event(&mut attributes, spot.pid)?;
    let Some(cookie) = cookie else {
        // SAFETY: both descriptors are open.
        let failed = unsafe { perf::ioctls::SET_BPF(event.as_raw_fd(), program.as_raw_fd() as u32) } < 0;
        return if failed { Err(io::Error::last_os_error()) } else { Ok(event) };
    };
    let kind = bpf_attach_type::BPF_PERF_EVENT as u64;
    let attributes = [program.as_raw_fd() as u64 | (event.as_raw_fd() as u64) << 32, kind, cookie];
    // SAFETY: the layout is that of BPF_LINK_CREATE for this attach type. The link keeps the event open.
    unsafe { bpf_fd(bpf_cmd::BPF_LINK_CREATE, &attributes) }
}

/// An event that follows one thread on every CPU.
pub fn open_event(attributes: &mut perf::bindings::perf_event_attr, tid: u32) -> io::Result<OwnedFd> {
    let flags = perf::bindings::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: the attributes are initialised, and nothing else owns the new descriptor.
    unsafe {
        match perf::perf_event_open(attributes, tid as i32, -1, -1, flags) {
            ..0 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}
