//! The time that a host waits for its device or its peers.

use crate::timeline::{Item, UnixNanos};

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
