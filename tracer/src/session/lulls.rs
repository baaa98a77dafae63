//! When a capture should take one more look. To tell stuck from slow takes two looks after the calls have ceased.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::Traced;

const QUIET: Duration = Duration::from_millis(400);
/// A job with long steps has a lull in each, so the time between looks doubles up to this.
const MAX_SPACING: Duration = Duration::from_secs(16);

pub struct Lulls {
    /// By process.
    seen: HashMap<u32, Seen>,
    looked: Instant,
    spacing: Duration,
}

struct Seen {
    events: u64,
    changed: Instant,
}

impl Lulls {
    pub fn new() -> Self {
        Self { seen: HashMap::default(), looked: Instant::now(), spacing: QUIET }
    }

    /// Whether a process has fallen silent since the last look. If so, the caller takes one.
    pub fn is_look_due(&mut self, processes: &[Traced]) -> bool {
        let now = Instant::now();
        let mut has_lull = false;
        for traced in processes.iter().filter(|traced| traced.events > 0) {
            let seen = self.seen.entry(traced.id).or_insert(Seen { events: 0, changed: now });
            if seen.events != traced.events {
                *seen = Seen { events: traced.events, changed: now };
            }
            has_lull |= seen.changed > self.looked && now - seen.changed >= QUIET;
        }
        let is_due = has_lull && now - self.looked >= self.spacing;
        if is_due {
            self.looked = now;
            self.spacing = MAX_SPACING.min(self.spacing * 2);
        }
        is_due
    }
}
