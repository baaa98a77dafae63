//! The time that a host waits for its device or its peers.

use crate::timeline::{Item, UnixNanos};

/// A call that only enqueues, and yet takes this long, was held up.
pub const MIN_BLOCKED_NANOS: u64 = 1_000_000;
/// A launch that finds the queue full lasts as long as the device spends on one entry. Up to this long, that is a kernel
/// at work. Beyond it, the device most likely stood still.
pub const BRIEF_NANOS: u64 = 30_000_000;

/// Counts overlapping waits once. The runtime's call wraps the driver's, a wait may be both probed and sampled, and
/// several threads may wait at one time.
#[derive(Clone, Copy, Default)]
pub struct Waits {
    counted_until: UnixNanos,
}

impl Waits {
    /// The part of this wait that no earlier one covers. Waits come in order of start.
    pub fn add(&mut self, wait: &Item) -> u64 {
        let new = wait.end().since(wait.start.max(self.counted_until));
        self.counted_until = self.counted_until.max(wait.end());
        new
    }
}
