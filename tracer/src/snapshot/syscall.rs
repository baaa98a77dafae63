//! What a blocked thread's system call is about.

use std::fs;

use foldhash::HashMap;
use procfs::net::{TcpNetEntries, UnixNetEntries};
use procfs::{FromRead, FromReadSI, current_system_info};
use syscalls::Sysno;

use crate::target::process::Process;
use crate::timeline::snapshot::Syscall;

const MAX_PATH_BYTES: usize = 1024;

/// The peer of each socket that has been looked up, which takes reading all of a network namespace's.
#[derive(Default)]
pub struct Peers(HashMap<u64, Option<String>>);

impl Peers {
    fn of(&mut self, process: &Process, fd: i32, inode: u64) -> Option<String> {
        const MAX_SOCKETS: usize = 1024;
        if self.0.len() >= MAX_SOCKETS {
            self.0.clear();
        }
        self.0.entry(inode).or_insert_with(|| peer(process, fd, inode)).clone()
    }
}

pub fn describe(process: &Process, call: [u64; 7], peers: &mut Peers) -> Syscall {
    describe_with(process, Some(process), call, peers)
}

/// The kernel does not tell the call of a thread that is running in it, as one is that writes to the page cache. The C
/// library's function is named for the call, and the first argument is still in its register.
pub fn describe_running(process: &Process, function: &str, descriptor: u64, peers: &mut Peers) -> Option<Syscall> {
    let name = function.rsplit('_').next()?;
    let name = match name {
        "recv" => "recvfrom",
        "send" => "sendto",
        "pread" => "pread64",
        "pwrite" => "pwrite64",
        name => name,
    };
    let target = takes_descriptor(name).then(|| self::descriptor(process, descriptor as i32, peers))?;
    Some(Syscall { name: name.into(), target, timed: false })
}

fn takes_descriptor(name: &str) -> bool {
    const CALLS: &str = "read write pread64 pwrite64 readv writev recvfrom recvmsg sendto sendmsg sendfile accept accept4 \
                         connect ioctl flock fcntl fsync fdatasync getdents64";
    CALLS.split(' ').any(|call| call == name)
}

/// It names no path that the call was given as text.
pub fn describe_without_memory(process: &Process, call: [u64; 7]) -> Syscall {
    describe_with(process, None, call, &mut Peers::default())
}

fn describe_with(
    process: &Process,
    memory: Option<&Process>,
    [number, arguments @ ..]: [u64; 7],
    peers: &mut Peers,
) -> Syscall {
    let name = Sysno::new(number as usize).map_or_else(|| format!("system call {number}"), |call| call.name().into());
    let path = |index: usize| memory?.peek_text(arguments[index], MAX_PATH_BYTES);
    let target = match &*name {
        "open" | "stat" | "lstat" | "access" | "execve" | "readlink" | "unlink" | "rename" | "mkdir" => path(0),
        "openat" | "openat2" | "newfstatat" | "fstatat" | "statx" | "faccessat" | "unlinkat" | "renameat" => path(1),
        name if takes_descriptor(name) => descriptor(process, arguments[0] as i32, peers),
        "poll" | "ppoll" if arguments[1] == 1 => {
            memory.and_then(|memory| descriptor(process, memory.peek(arguments[0])?, peers))
        }
        "wait4" if arguments[0] as i32 > 0 => Some(format!("process {}", arguments[0])),
        _ => None,
    };
    let timed = match &*name {
        "nanosleep" | "clock_nanosleep" | "sched_yield" | "restart_syscall" => true,
        "poll" => arguments[2] as i32 >= 0,
        "epoll_wait" | "epoll_pwait" => arguments[3] as i32 >= 0,
        "ppoll" | "rt_sigtimedwait" => arguments[2] != 0,
        "futex" | "epoll_pwait2" | "semtimedop" => arguments[3] != 0,
        "select" | "pselect6" => arguments[4] != 0,
        _ => false,
    };
    Syscall { name, target, timed }
}

/// A file's path, or a socket's peer.
fn descriptor(process: &Process, fd: i32, peers: &mut Peers) -> Option<String> {
    let link = fs::read_link(process.path(format!("fd/{fd}"))).ok()?.to_string_lossy().into_owned();
    let socket: Option<u64> = link.strip_prefix("socket:[").and_then(|rest| rest.strip_suffix(']')?.parse().ok());
    Some(socket.and_then(|inode| peers.of(process, fd, inode)).unwrap_or(link))
}

fn peer(process: &Process, fd: i32, inode: u64) -> Option<String> {
    // Reading a table of TCP sockets takes the kernel a millisecond even if it is empty.
    let mut protocol = [0; 32];
    rustix::fs::getxattr(process.path(format!("fd/{fd}")), "system.sockprotoname", &mut protocol).ok()?;
    if protocol.starts_with(b"UNIX") {
        let entries = UnixNetEntries::from_read(&process.read("net/unix").ok()?[..]).ok()?;
        return Some(entries.0.into_iter().find(|entry| entry.inode == inode)?.path?.to_string_lossy().into());
    }
    let table = if protocol.starts_with(b"TCPv6") { "net/tcp6" } else { "net/tcp" };
    let entries = TcpNetEntries::from_read(&process.read(table).ok()?[..], current_system_info()).ok()?;
    let entry = entries.0.into_iter().find(|entry| entry.inode == inode)?;
    Some(match entry.remote_address.port() {
        0 => format!("listening on {}", entry.local_address),
        _ => format!("peer {}", entry.remote_address),
    })
}
