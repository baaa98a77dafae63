//! The selected processes that have nothing to probe. A host may have thousands, and any may yet load a library.

use std::time::Duration;

use foldhash::HashMap;

use crate::target::family::Family;
use crate::target::process::Status;
use crate::timeline::MonotonicNanos;

/// So many are looked at in a second, whatever their number.
const LOOKS_A_SECOND: u32 = 60;
const ROUND: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Bystanders {
    by_pid: HashMap<u32, Bystander>,
    last_round: MonotonicNanos,
}

struct Bystander {
    /// The kilobytes of code that it has mapped.
    code: Option<u64>,
    unchanged_since: MonotonicNanos,
    looked: MonotonicNanos,
}

/// A process that has mapped other code since it was last looked at.
pub struct Changed {
    pub pid: u32,
    pub since: MonotonicNanos,
}

impl Bystander {
    /// One that has changed lately is the most likely to change again, so it is looked at most often.
    fn urgency(&self, now: MonotonicNanos) -> f64 {
        let unseen = now.0.saturating_sub(self.looked.0) as f64;
        let unchanged = now.0.saturating_sub(self.unchanged_since.0) as f64;
        unseen / (1.0 + unchanged).sqrt()
    }
}

impl Bystanders {
    pub fn has(&self, pid: u32) -> bool {
        self.by_pid.contains_key(&pid)
    }

    pub fn add(&mut self, pid: u32, code: Option<u64>, now: MonotonicNanos) {
        self.by_pid.insert(pid, Bystander { code, unchanged_since: now, looked: now });
    }

    pub fn forget(&mut self, pid: u32) {
        self.by_pid.remove(&pid);
    }

    pub fn forget_those_gone(&mut self, family: &Family) {
        self.by_pid.retain(|&pid, _| family.has(pid));
    }

    /// Looks at the few that are most due, and lets go of those that have changed.
    pub fn take_changed(&mut self, now: MonotonicNanos) -> Vec<Changed> {
        const AT_ONCE: usize = (LOOKS_A_SECOND as u128 * ROUND.as_millis() / 1000) as usize;
        if Duration::from_nanos(now.0.saturating_sub(self.last_round.0)) < ROUND {
            return Vec::new();
        }
        self.last_round = now;
        let mut due: Vec<_> = self.by_pid.iter().map(|(&pid, bystander)| (bystander.urgency(now), pid)).collect();
        if due.len() > AT_ONCE {
            due.select_nth_unstable_by(AT_ONCE, |a, b| b.0.total_cmp(&a.0));
            due.truncate(AT_ONCE);
        }
        let mut changed = Vec::new();
        for (_, pid) in due {
            let code = Status::read(format!("/proc/{pid}/status")).ok().and_then(|status| status.code_kilobytes());
            let Some(bystander) = self.by_pid.get_mut(&pid) else { continue };
            let since = std::mem::replace(&mut bystander.looked, now);
            if bystander.code != code {
                self.forget(pid);
                changed.push(Changed { pid, since });
            }
        }
        changed
    }
}
