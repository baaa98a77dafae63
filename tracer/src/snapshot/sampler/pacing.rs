//! When the stacks are next sampled: at random times, and seldom enough to keep all the samplers to a share of a core.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// The shortest mean time between two samples.
pub const PERIOD: Duration = Duration::from_millis(20);
/// Of one core, for all the processes together.
const CPU_SHARE: f64 = 0.05;
/// A sample that takes longer has opened a file or indexed one, which the next will not do again.
const MAX_COST: Duration = Duration::from_millis(4);

/// How many processes share the CPU time.
static SAMPLED: AtomicU32 = AtomicU32::new(0);

pub struct Pacing {
    pub due: Instant,
    /// The mean of the last few samples. A wait that went by the last alone would be longer after a deep stack.
    cost: Duration,
}

impl Pacing {
    pub fn start() -> Self {
        SAMPLED.fetch_add(1, Relaxed);
        Self { due: Instant::now(), cost: Duration::ZERO }
    }

    pub fn if_due(&mut self, sample: impl FnOnce()) {
        if Instant::now() < self.due {
            return;
        }
        let before = cpu_time();
        sample();
        self.cost = (self.cost * 15 + cpu_time().saturating_sub(before).min(MAX_COST)) / 16;
        let mean = PERIOD.max((self.cost * SAMPLED.load(Relaxed)).div_f64(CPU_SHARE));
        // Even steps could keep in time with the job's, and always find it in the same place.
        self.due = Instant::now() + mean.mul_f64(0.5 + fastrand::f64());
    }
}

impl Drop for Pacing {
    fn drop(&mut self) {
        SAMPLED.fetch_sub(1, Relaxed);
    }
}

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}
