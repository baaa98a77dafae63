//! A small process that holds links until it is safe to close them, however long after the tracer has ended.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};

use crate::os::task::Task;
use crate::target::process::Process;
use crate::target::waiters;

/// The hidden command that a keeper runs.
pub const KEEP: &str = "keep";

const LOOK_EVERY: Duration = Duration::from_millis(250);

pub fn start(process: &Process, inode_number: u64, links: &[OwnedFd]) -> io::Result<()> {
    let descriptors: Vec<_> = links.iter().map(AsRawFd::as_raw_fd).collect();
    let mut command = Command::new("/proc/self/exe");
    command.arg0("tracer").arg(KEEP).args([process.pid.into(), process.started, inode_number].map(|it| it.to_string()));
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: the closure makes only system calls, on descriptors that `links` keeps open until the spawn is over.
    unsafe {
        command.pre_exec(move || {
            for &descriptor in &descriptors {
                fcntl_setfd(BorrowedFd::borrow_raw(descriptor), FdFlags::empty())?;
            }
            // What ends the tracer must not end its keeper too.
            libc::signal(libc::SIGTERM, libc::SIG_IGN);
            rustix::process::setsid()?;
            Ok(())
        });
    }
    let mut child = command.spawn()?;
    Task::spawn("reap", move || child.wait());
    Ok(())
}

/// The keeper's side. The links close as it exits.
pub fn keep(pid: u32, started: u64, inode_number: u64) {
    let process = Process::open(pid).ok().filter(|process| process.started == started);
    while process.as_ref().is_some_and(Process::has_debugger) || waiters::mapping(inode_number).is_some() {
        std::thread::sleep(LOOK_EVERY);
    }
}
