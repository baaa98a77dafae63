//! Deadlines for all that a target can block: reading its memory, and opening or reading the files that it maps.
//!
//! The work runs on a thread of its own, which is given up once it has stood still in the kernel for a while. Nothing
//! more is tried on that process or file system until the thread comes back, so such threads do not pile up.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::maps::{MappedFile, Region};
use super::process::{Process, Status};

/// Slow work is no concern, however long it takes: this is the time for which a thread may not run at all.
const PATIENCE: Duration = Duration::from_secs(2);
/// A thread that waits for another of ours may be waiting for a large library to be indexed. So this is the time for
/// which no worker at all may run.
const PATIENCE_WITH_OUR_OWN: Duration = Duration::from_secs(10);
/// For telling what a thread is stuck on, once it has been for a while.
const SHORT_PATIENCE: Duration = Duration::from_millis(200);
const LOOK_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stuck {
    #[error("its memory cannot be read, since its memory lock stays held, as in a stuck driver or file system")]
    Memory,
    #[error("a page of a file that it maps does not come, as when the file system has stalled")]
    Page,
    #[error("{} does not answer, as when its file system has stalled{}", path.display(), more_files(*others))]
    File { path: PathBuf, others: usize },
    #[error("tracer has no thread left to read it with")]
    NoThread,
}

fn more_files(others: usize) -> String {
    match others {
        0 => String::new(),
        1 => ", so 1 more file there is left alone".into(),
        _ => format!(", so {others} more files there are left alone"),
    }
}

/// A process, by its pid and its start.
type ProcessKey = (u32, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Obstacle {
    Memory(ProcessKey),
    Page(ProcessKey),
    /// By its device number.
    FileSystem(u64),
}

static GIVEN_UP: Mutex<Vec<(Obstacle, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// When any worker was last seen to have run.
static LAST_PROGRESS: LazyLock<Mutex<Instant>> = LazyLock::new(|| Mutex::new(Instant::now()));

fn last_progress() -> MutexGuard<'static, Instant> {
    LAST_PROGRESS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The threads that are still stuck.
fn given_up() -> MutexGuard<'static, Vec<(Obstacle, JoinHandle<()>)>> {
    let mut threads = GIVEN_UP.lock().unwrap_or_else(PoisonError::into_inner);
    threads.retain(|(_, thread)| !thread.is_finished());
    threads
}

fn is_known(obstacle: Obstacle) -> bool {
    given_up().iter().any(|(known, _)| *known == obstacle)
}

pub fn stuck_threads() -> usize {
    given_up().len()
}

/// The processes whose memory lock is known to be held.
pub fn locked_processes() -> Vec<u32> {
    let pid = |(obstacle, _): &(Obstacle, _)| if let Obstacle::Memory((pid, _)) = *obstacle { Some(pid) } else { None };
    given_up().iter().filter_map(pid).collect()
}

pub fn regions(process: &Arc<Process>) -> Result<io::Result<Vec<Region>>, Stuck> {
    under_lock(process, Process::regions)
}

/// For work that needs the memory lock, and no page of a file.
pub(super) fn under_lock<T: Send + 'static>(
    process: &Arc<Process>,
    work: impl FnOnce(&Process) -> T + Send + 'static,
) -> Result<T, Stuck> {
    run(process, Obstacle::Memory((process.pid, process.started)), work).map_err(|stuck| stuck.unwrap_or(Stuck::Memory))
}

/// Does work that reads a process's memory.
pub fn read<T: Send + 'static>(
    process: &Arc<Process>,
    work: impl FnOnce(&Process) -> T + Send + 'static,
) -> Result<T, Stuck> {
    run(process, Obstacle::Page((process.pid, process.started)), work).map_err(|stuck| stuck.unwrap_or(Stuck::Page))
}

/// What `work` made of each file, and why there is nothing for the rest.
pub struct FileResults<T> {
    pub done: Vec<(MappedFile, T)>,
    pub stuck: Vec<Stuck>,
}

/// Does work that opens or reads each of these files. A stalled file system costs only its own files.
pub fn for_each_file<T: Send + 'static>(
    process: &Arc<Process>,
    files: Vec<MappedFile>,
    work: impl Fn(&Process, &MappedFile) -> T + Send + Sync + 'static,
) -> FileResults<T> {
    let mut by_device: BTreeMap<u64, Vec<MappedFile>> = BTreeMap::new();
    for file in files {
        by_device.entry(file.inode.device).or_default().push(file);
    }
    let work = Arc::new(work);
    let mut results = FileResults { done: Vec::new(), stuck: Vec::new() };
    for (device, files) in by_device {
        let paths: Vec<_> = files.iter().map(|file| file.path.clone()).collect();
        let reached = Arc::new(AtomicUsize::new(0));
        let batch = {
            let work = work.clone();
            let reached = reached.clone();
            move |process: &Process| {
                let mut done = Vec::new();
                for (index, file) in files.into_iter().enumerate() {
                    reached.store(index, Relaxed);
                    let result = work(process, &file);
                    done.push((file, result));
                }
                done
            }
        };
        match run(process, Obstacle::FileSystem(device), batch) {
            Ok(done) => results.done.extend(done),
            Err(stuck) => {
                let path = paths[reached.load(Relaxed)].clone();
                results.stuck.push(stuck.unwrap_or(Stuck::File { path, others: paths.len() - 1 }));
            }
        }
    }
    results.stuck.dedup();
    results
}

/// The error is `None` if the work is stuck on `suspect`.
fn run<T: Send + 'static>(
    process: &Arc<Process>,
    suspect: Obstacle,
    work: impl FnOnce(&Process) -> T + Send + 'static,
) -> Result<T, Option<Stuck>> {
    let memory = Obstacle::Memory((process.pid, process.started));
    if is_known(memory) {
        return Err(Some(Stuck::Memory));
    } else if is_known(suspect) {
        return Err(None);
    }
    let worker = Worker::start(process, work).ok_or(Stuck::NoThread)?;
    let thread = match worker.wait(PATIENCE, || is_known(suspect)) {
        Ok(result) => return Ok(result),
        Err(thread) => thread,
    };
    // Even opening a mapped file takes the memory lock, and one job's lock must not be held against a file system.
    if is_known(memory) || is_locked(process, memory) {
        given_up().push((memory, thread));
        return Err(Some(Stuck::Memory));
    }
    given_up().push((suspect, thread));
    Err(None)
}

fn is_locked(process: &Arc<Process>, memory: Obstacle) -> bool {
    let Some(worker) = Worker::start(process, |process| process.read("environ")) else { return false };
    let Err(thread) = worker.wait(SHORT_PATIENCE, || false) else { return false };
    given_up().push((memory, thread));
    true
}

struct Worker<T> {
    thread: JoinHandle<()>,
    /// Zero until it has started.
    tid: Arc<AtomicU32>,
    result: mpsc::Receiver<T>,
}

impl<T: Send + 'static> Worker<T> {
    fn start(process: &Arc<Process>, work: impl FnOnce(&Process) -> T + Send + 'static) -> Option<Self> {
        let (outbox, result) = mpsc::channel();
        let tid = Arc::new(AtomicU32::new(0));
        let own_tid = tid.clone();
        let process = process.clone();
        let thread = thread::Builder::new().name("read".into()).spawn(move || {
            own_tid.store(rustix::thread::gettid().as_raw_pid() as u32, Relaxed);
            // Nobody listens if it has been given up.
            let _ = outbox.send(work(&process));
        });
        Some(Self { thread: thread.ok()?, tid, result })
    }

    /// The result, or else the thread once it has stood still for too long. `is_hopeless` cuts that time short.
    fn wait(self, patience: Duration, is_hopeless: impl Fn() -> bool) -> Result<T, JoinHandle<()>> {
        let mut switches = None;
        let mut still_since = Instant::now();
        loop {
            match self.result.recv_timeout(LOOK_EVERY) {
                Ok(result) => return Ok(result),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    std::panic::resume_unwind(self.thread.join().expect_err("it ended without a result"))
                }
            }
            let now = self.switches_if_asleep();
            if now.is_none() || now != switches {
                switches = now;
                still_since = Instant::now();
                *last_progress() = still_since;
                continue;
            }
            let is_overdue = if self.waits_for_our_own() {
                last_progress().elapsed() >= PATIENCE_WITH_OUR_OWN
            } else {
                still_since.elapsed() >= patience
            };
            if is_overdue || is_hopeless() {
                return Err(self.thread);
            }
        }
    }

    fn own_file(&self, name: &str) -> Option<String> {
        std::fs::read_to_string(format!("/proc/self/task/{}/{name}", self.tid.load(Relaxed))).ok()
    }

    fn switches_if_asleep(&self) -> Option<u64> {
        let status = Status::new(self.own_file("status")?);
        if status.state() == 'R' { None } else { status.switches() }
    }

    fn waits_for_our_own(&self) -> bool {
        let number = self.own_file("syscall").and_then(|text| text.split(' ').next()?.parse().ok());
        number == Some(libc::SYS_futex)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::OnceLock;

    use super::*;

    /// As when the ranks share a large library on a slow file system: one thread analyses it, and the others wait.
    #[test]
    fn a_thread_that_waits_for_slow_work_of_ours_is_not_given_up() {
        let process = Arc::new(Process::open(std::os::unix::process::parent_id()).unwrap());
        let analysis = Arc::new(OnceLock::new());
        let slowly = || {
            let began = Instant::now();
            while began.elapsed() < PATIENCE_WITH_OUR_OWN + PATIENCE {
                thread::sleep(PATIENCE / 4);
            }
            "analysed"
        };
        let survey = || {
            let analysis = analysis.clone();
            read(&process, move |_| *analysis.get_or_init(slowly))
        };
        thread::scope(|scope| {
            let other = scope.spawn(survey);
            assert_eq!([survey(), other.join().unwrap()], [Ok("analysed"), Ok("analysed")]);
        });
    }
}
