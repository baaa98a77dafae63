//! This host's clocks, as the probes see them.

use std::sync::LazyLock;

use rustix::time::{ClockId, clock_gettime};

use crate::timeline::{ClockReading, MonotonicNanos, RawNanos, UnixNanos};

/// What a time namespace adds to our monotonic clock. The kernel's helper knows no namespace.
static NAMESPACE_OFFSET: LazyLock<i64> = LazyLock::new(|| {
    let text = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let line = text.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
    let mut numbers = line.split_whitespace().map(|word| word.parse().unwrap_or(0i64));
    numbers.next().unwrap_or(0).saturating_mul(1_000_000_000).saturating_add(numbers.next().unwrap_or(0))
});

fn nanos(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

pub fn now() -> MonotonicNanos {
    MonotonicNanos((nanos(ClockId::Monotonic) - *NAMESPACE_OFFSET) as u64)
}

/// The tightest of a few tries, since the thread may be preempted between two clocks.
pub fn reading() -> ClockReading {
    let tries = (0..4).map(|_| {
        let (before, raw, wall, after) = (now(), nanos(ClockId::MonotonicRaw), nanos(ClockId::Realtime), now());
        let monotonic = MonotonicNanos(before.0.midpoint(after.0));
        (after.0 - before.0, ClockReading { monotonic, raw: RawNanos(raw as u64), wall: UnixNanos(wall) })
    });
    tries.min_by_key(|(width, _)| *width).expect("there are four").1
}

/// How far the wall clock may be off, in nanoseconds, if NTP keeps it.
pub fn wall_error() -> Option<u64> {
    // SAFETY: `timex` is plain numbers, so zeros are valid, and with no mode set the call only fills it in.
    let (state, answer) = unsafe {
        let mut answer: libc::timex = std::mem::zeroed();
        (libc::adjtimex(&raw mut answer), answer)
    };
    (0..libc::TIME_ERROR).contains(&state).then_some(answer.maxerror.unsigned_abs() * 1000)
}
