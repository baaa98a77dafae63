//! Whether a return probe could get a process killed by its own seccomp filter.
//!
//! From Linux 6.11 a return probe on x86 makes a system call of its own. Until a later fix, filters saw that call.

use std::sync::LazyLock;

/// Set to `0`, it keeps return probes off every process.
pub const RETURN_PROBES_VARIABLE: &str = "TRACER_RETURN_PROBES";

pub static FILTERS_SEE_RETURN_PROBES: LazyLock<bool> =
    LazyLock::new(|| cfg!(target_arch = "x86_64") && answer(false) != Some(libc::ENOSYS) && !is_exempt());

/// `is_filtered` says whether the process has a seccomp filter.
pub fn allows_return_probes(is_filtered: bool) -> bool {
    std::env::var_os(RETURN_PROBES_VARIABLE).is_none_or(|value| value != "0")
        && !(is_filtered && *FILTERS_SEE_RETURN_PROBES)
}

const URETPROBE: libc::c_long = 335;
/// What the trial's filter answers with.
const FILTERED: i32 = libc::EDOM;
/// The kernel answers a call from outside a probe with SIGILL.
const REACHED: i32 = 200;

fn is_exempt() -> bool {
    answer(true).is_some_and(|answer| answer != FILTERED)
}

/// What a child gets when it makes the call, with or without a filter that refuses it.
fn answer(with_filter: bool) -> Option<i32> {
    extern "C" fn reached(_: i32) {
        // SAFETY: `_exit` may be called from a signal handler.
        unsafe { libc::_exit(REACHED) }
    }
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, URETPROBE as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | FILTERED as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let mut status = 0;
    // SAFETY: the child makes only system calls, on data that is ready, and ends in `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::signal(libc::SIGILL, reached as extern "C" fn(i32) as usize);
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            if with_filter && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) != 0 {
                libc::_exit(FILTERED);
            }
            libc::syscall(URETPROBE);
            libc::_exit(*libc::__errno_location());
        }
        (child > 0 && libc::waitpid(child, &mut status, 0) == child && libc::WIFEXITED(status))
            .then(|| libc::WEXITSTATUS(status))
    }
}
