//! A private network namespace, so that a job's traffic stays on a loopback of its own.

use std::fs::File;
use std::io;
use std::net::UdpSocket;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// A namespace with `lo` up and nothing else.
#[derive(Clone)]
pub struct Network(Arc<File>);

impl Network {
    pub fn new() -> Result<Self> {
        // A namespace belongs to a thread, so a thread that ends at once makes it.
        let namespace = std::thread::spawn(|| {
            // SAFETY: only the network namespace is unshared; file descriptors stay common to all threads.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            raise_loopback()?;
            File::open("/proc/thread-self/ns/net")
        });
        let namespace = namespace.join().expect("the thread does not panic");
        Ok(Self(Arc::new(
            namespace.context("cannot make a network namespace; run as root, as `cargo xtask test` does")?,
        )))
    }

    /// Does `work` on a thread that is inside the namespace.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let enter_and_work = || {
            move_into_link_name_space(self.0.as_fd(), None)?;
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter_and_work).join().expect("the work does not panic"))
    }

    /// Makes the command start inside the namespace.
    pub fn enter<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let namespace = self.0.clone();
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || Ok(move_into_link_name_space(namespace.as_fd(), None)?)) }
    }
}

fn raise_loopback() -> io::Result<()> {
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    let mut name = [0; libc::IFNAMSIZ];
    name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    let request =
        libc::ifreq { ifr_name: name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ } };
    // SAFETY: the request is a valid `ifreq` that outlives the call.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
