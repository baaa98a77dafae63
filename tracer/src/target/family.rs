//! Who started whom.

use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::process::{Status, numbered};

/// Only a listing of all processes shows which have gone.
const LIST_EVERY: Duration = Duration::from_secs(5);
/// Past this many new pids, a listing is quicker than asking after each.
const MAX_ASKED: u32 = 256;

/// The parent of every process, kept current at the cost of one small read while nothing is forked.
pub struct Family {
    parents: HashMap<u32, u32>,
    listed: Instant,
    /// The last pid that the kernel had handed out at the last look, and at the one before. A pid is handed out a
    /// moment before its process shows, so each is asked after twice.
    last_pid: u32,
    earlier_pid: u32,
}

fn last_pid() -> Option<u32> {
    fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().next_back()?.parse().ok()
}

/// `None` for a thread, and for a process that has gone.
fn parent_of(pid: u32) -> Option<u32> {
    let status = Status::read(format!("/proc/{pid}/status")).ok()?;
    if status.number("Tgid")? != u64::from(pid) {
        return None;
    }
    status.number("PPid")?.try_into().ok()
}

impl Family {
    pub fn now() -> Self {
        let last_pid = last_pid().unwrap_or(0);
        let mut family = Self { parents: HashMap::default(), listed: Instant::now(), last_pid, earlier_pid: last_pid };
        family.list();
        family
    }

    /// Returns the processes that have appeared since the last call.
    pub fn refresh(&mut self) -> Vec<u32> {
        let Some(newest) = last_pid() else { return self.list() };
        let from = self.earlier_pid;
        self.earlier_pid = std::mem::replace(&mut self.last_pid, newest);
        let are_few = newest.checked_sub(from).is_some_and(|count| count <= MAX_ASKED);
        let mut new = if are_few { self.ask_after(from + 1..=newest) } else { self.list() };
        if self.listed.elapsed() >= LIST_EVERY {
            new.extend(self.list());
        }
        new
    }

    fn ask_after(&mut self, pids: RangeInclusive<u32>) -> Vec<u32> {
        let unknown: Vec<_> = pids.filter(|pid| !self.parents.contains_key(pid)).collect();
        self.add(unknown)
    }

    fn list(&mut self) -> Vec<u32> {
        self.listed = Instant::now();
        let live: HashSet<u32> = numbered(Path::new("/proc")).into_iter().collect();
        self.parents.retain(|pid, _| live.contains(pid));
        let mut unknown: Vec<_> = live.into_iter().filter(|pid| !self.parents.contains_key(pid)).collect();
        unknown.sort_unstable();
        self.add(unknown)
    }

    /// Returns those that are processes.
    fn add(&mut self, pids: Vec<u32>) -> Vec<u32> {
        let mut added = Vec::new();
        for pid in pids {
            if let Some(parent) = parent_of(pid) {
                self.parents.insert(pid, parent);
                added.push(pid);
            }
        }
        added
    }

    /// It may have gone in the last few seconds.
    pub fn has(&self, pid: u32) -> bool {
        self.parents.contains_key(&pid)
    }

    pub fn pids(&self) -> Vec<u32> {
        let mut pids: Vec<_> = self.parents.keys().copied().collect();
        pids.sort_unstable();
        pids
    }

    /// Nearest first. Reused pids could make a circle, so the depth is bounded.
    pub fn ancestors(&self, pid: u32) -> impl Iterator<Item = u32> {
        const MAX_DEPTH: usize = 256;
        std::iter::successors(Some(pid), |pid| self.parents.get(pid).copied()).skip(1).take(MAX_DEPTH)
    }

    /// Parents before their children, and never the tracer or what it started.
    pub fn descendants(&self, roots: &[u32]) -> Vec<u32> {
        let own = std::process::id();
        let is_below = |pid: &u32| self.ancestors(*pid).take_while(|&above| above != own).any(|up| roots.contains(&up));
        let mut found = self.pids();
        found.retain(|pid| *pid != own && !roots.contains(pid) && is_below(pid));
        found.sort_by_cached_key(|&pid| self.ancestors(pid).count());
        found
    }
}
