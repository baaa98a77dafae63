//! Who started whom.

use std::fs;
use std::path::Path;

use foldhash::{HashMap, HashSet};
use procfs::FromRead;
use procfs::process::Stat;

use super::process::numbered;

/// The parent of every live process, kept current at the cost of one small read while nothing is forked.
#[derive(Default)]
pub struct Family {
    parents: HashMap<u32, u32>,
    last_pid: Option<String>,
    /// A pid is handed out a moment before its process shows, so each change is looked at twice.
    looks_owed: u8,
}

impl Family {
    pub fn now() -> Self {
        let mut family = Self::default();
        family.refresh();
        family
    }

    /// Returns the processes that have appeared since the last call.
    pub fn refresh(&mut self) -> Vec<u32> {
        let last_pid = fs::read_to_string("/proc/loadavg").ok().and_then(|text| Some(text.rsplit(' ').next()?.into()));
        if last_pid.is_none() || last_pid != self.last_pid {
            (self.last_pid, self.looks_owed) = (last_pid, 2);
        }
        let Some(owed) = self.looks_owed.checked_sub(1) else { return Vec::new() };
        self.looks_owed = owed;
        let live: HashSet<u32> = numbered(Path::new("/proc")).into_iter().collect();
        self.parents.retain(|pid, _| live.contains(pid));
        let mut new: Vec<_> = live.into_iter().filter(|pid| !self.parents.contains_key(pid)).collect();
        new.sort_unstable();
        self.parents.extend(new.iter().filter_map(|&pid| {
            let stat = Stat::from_read(&fs::read(format!("/proc/{pid}/stat")).ok()?[..]).ok()?;
            Some((pid, stat.ppid as u32))
        }));
        new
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
