//! When and how a process ends. Its parent may reap it within microseconds, so a thread waits for that moment.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::process::Process;
use crate::os::task::Task;

/// How soon the thread notices that nobody wants its result any more.
const BETWEEN_CHECKS: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };
/// The thread wakes as the process ends, so this is only for a busy host.
const PATIENCE: Duration = Duration::from_millis(20);

pub struct Exit {
    pub time: Instant,
    /// Before Linux 6.15, it is lost if the parent is quicker.
    pub status: Option<ExitStatus>,
}

pub struct ExitWatch {
    task: Task<Option<Exit>>,
    _is_wanted: Arc<()>,
}

impl ExitWatch {
    pub fn start(process: Arc<Process>) -> Self {
        let is_wanted = Arc::new(());
        let weak = Arc::downgrade(&is_wanted);
        Self { task: Task::spawn("exit", move || wait(&process, &weak)), _is_wanted: is_wanted }
    }

    /// For a process that is known to have ended.
    pub fn finish(self) -> Option<Exit> {
        self.task.wait_until(Instant::now() + PATIENCE).flatten()
    }
}

fn wait(process: &Process, is_wanted: &Weak<()>) -> Option<Exit> {
    let pidfd = pidfd_open(Pid::from_raw(process.pid as i32)?, PidfdFlags::empty()).ok()?;
    // The pid may have come to mean another process.
    if process.has_exited() {
        return None;
    }
    while is_wanted.strong_count() > 0 {
        if poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&BETWEEN_CHECKS)) == Ok(1) {
            let time = Instant::now();
            let status = process.stat("stat").and_then(|zombie| zombie.exit_code).or_else(|| status_of_reaped(&pidfd));
            return Some(Exit { time, status: status.map(ExitStatus::from_raw) });
        }
    }
    None
}

fn status_of_reaped(pidfd: &OwnedFd) -> Option<i32> {
    // SAFETY: the structure has only integers, for which zeros are valid.
    let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
    info.mask = libc::PIDFD_INFO_EXIT.into();
    // SAFETY: the request has the size of `info` in it, and the kernel writes no more than that.
    let result = unsafe { libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) };
    (result == 0 && info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0).then_some(info.exit_code)
}
