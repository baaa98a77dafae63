//! The C library's allocator.

/// Makes large blocks go back to the system as they are freed.
///
/// glibc otherwise raises its idea of "large" to the largest block that it has seen freed. Each thread's arena then keeps
/// twice that much, which suits a short command and not a daemon.
pub fn keep_small() {
    #[cfg(target_env = "gnu")]
    {
        const LARGE_BYTES: libc::c_int = 256 << 10;
        // SAFETY: the call takes no pointer, and locks what it changes.
        unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE_BYTES) };
    }
}
