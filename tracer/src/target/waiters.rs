//! The processes of this host that stay in an uninterruptible wait, and may hold their memory lock meanwhile.
//!
//! Placing or lifting a probe takes that lock in every process that maps the file, and every fork on the host waits
//! until it is done. Reading a process's memory cannot show that its lock is free, so the waits are looked at.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::deadline;
use super::process::{Process, Status, numbered};

/// A healthy disk or driver keeps a thread for far less.
const STAYS: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_millis(5);
/// These wait without their caller's memory lock. Another tracer spends seconds in them as it places and lifts probes.
const LOCKLESS_CALLS: [libc::c_long; 3] = [libc::SYS_close, libc::SYS_bpf, libc::SYS_perf_event_open];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("process {pid} stays in an uninterruptible wait and may map that file")]
pub struct Waiter {
    pub pid: u32,
}

#[derive(Clone)]
struct Wait {
    pid: u32,
    tid: u32,
    switches: u64,
    seen: Instant,
}

struct Search {
    waits: Vec<Wait>,
    began: Instant,
}

static LAST_SEARCH: Mutex<Option<Search>> = Mutex::new(None);

/// A process that could hold up a probe in this file. It may take seconds, so it is not for a main loop.
///
/// An overlay mount shows a file under a device of its own, so only the inode's number is compared.
pub fn mapping(inode_number: u64) -> Option<Waiter> {
    let is_in_the_way = |wait: &&Wait| wait.goes_on() && wait.may_hold_lock_on(inode_number) && wait.stays();
    let known = LAST_SEARCH.try_lock().ok().and_then(|last| Some(last.as_ref()?.waits.clone()));
    if let Some(wait) = known.unwrap_or_default().iter().find(is_in_the_way) {
        return Some(Waiter { pid: wait.pid });
    }
    let waiting = current_waits().iter().find(is_in_the_way).map(|wait| wait.pid);
    waiting.or_else(|| deadline::locked_processes().pop()).map(|pid| Waiter { pid })
}

fn may_map(process: &Arc<Process>, inode_number: u64) -> bool {
    match deadline::regions(process) {
        Ok(regions) => regions.iter().flatten().any(|it| it.inode.is_some_and(|inode| inode.number == inode_number)),
        Err(_) => true,
    }
}

/// Threads that ask together share one search. One that began before they asked could have missed a wait.
fn current_waits() -> Vec<Wait> {
    let asked = Instant::now();
    let mut last = LAST_SEARCH.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(search) = last.as_ref().filter(|search| search.began >= asked) {
        return search.waits.clone();
    }
    let began = Instant::now();
    let mut waits = Vec::new();
    for pid in numbered(Path::new("/proc")).into_iter().filter(|&pid| pid != std::process::id()) {
        for tid in numbered(Path::new(&format!("/proc/{pid}/task"))) {
            if let Some(switches) = switches_if_uninterruptible(pid, tid) {
                waits.push(Wait { pid, tid, switches, seen: Instant::now() });
            }
        }
    }
    *last = Some(Search { waits: waits.clone(), began });
    waits
}

fn switches_if_uninterruptible(pid: u32, tid: u32) -> Option<u64> {
    let status = Status::read(format!("/proc/{pid}/task/{tid}/status")).ok()?;
    if status.state() == 'D' { status.switches() } else { None }
}

impl Wait {
    fn may_hold_lock_on(&self, inode_number: u64) -> bool {
        let Ok(process) = Process::open(self.pid).map(Arc::new) else { return false };
        may_map(&process, inode_number) && !self.is_in_lockless_call(&process)
    }

    fn is_in_lockless_call(&self, process: &Arc<Process>) -> bool {
        let path = format!("task/{}/syscall", self.tid);
        let Ok(Some(call)) = deadline::read(process, move |process| process.text(path)) else { return false };
        let number = call.split(' ').next().and_then(|number| number.parse().ok());
        number.is_some_and(|number| LOCKLESS_CALLS.contains(&number))
    }

    fn goes_on(&self) -> bool {
        switches_if_uninterruptible(self.pid, self.tid) == Some(self.switches)
    }

    fn stays(&self) -> bool {
        while self.goes_on() {
            if self.seen.elapsed() >= STAYS {
                return true;
            }
            sleep(LOOK_EVERY);
        }
        false
    }
}
