//! What a blocked thread's system call is about.

use std::fs;

use procfs::net::{TcpNetEntries, UnixNetEntries};
use procfs::{FromRead, FromReadSI, current_system_info};
use syscalls::Sysno;

use crate::target::process::Process;
use crate::timeline::snapshot::Syscall;

const MAX_PATH_BYTES: usize = 1024;

pub fn describe(process: &Process, call: [u64; 7]) -> Syscall {
    describe_with(process, Some(process), call)
}

/// It names no path that the call was given as text.
pub fn describe_without_memory(process: &Process, call: [u64; 7]) -> Syscall {
    describe_with(process, None, call)
}

fn describe_with(process: &Process, memory: Option<&Process>, [number, arguments @ ..]: [u64; 7]) -> Syscall {
    let name = Sysno::new(number as usize).map_or_else(|| format!("system call {number}"), |call| call.name().into());
    let path = |index: usize| memory?.peek_text(arguments[index], MAX_PATH_BYTES);
    let target = match &*name {
        "open" | "stat" | "lstat" | "access" | "execve" | "readlink" | "unlink" | "rename" | "mkdir" => path(0),
        "openat" | "openat2" | "newfstatat" | "fstatat" | "statx" | "faccessat" | "unlinkat" | "renameat" => path(1),
        "read" | "write" | "pread64" | "pwrite64" | "readv" | "writev" | "recvfrom" | "recvmsg" | "sendto"
        | "sendmsg" | "accept" | "accept4" | "connect" | "ioctl" | "flock" | "fcntl" | "fsync" | "fdatasync"
        | "getdents64" => descriptor(process, arguments[0] as i32),
        "poll" | "ppoll" if arguments[1] == 1 => {
            memory.and_then(|memory| descriptor(process, memory.peek(arguments[0])?))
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
fn descriptor(process: &Process, fd: i32) -> Option<String> {
    let link = fs::read_link(process.path(format!("fd/{fd}"))).ok()?.to_string_lossy().into_owned();
    let socket: Option<u64> = link.strip_prefix("socket:[").and_then(|rest| rest.strip_suffix(']')?.parse().ok());
    Some(socket.and_then(|inode| peer(process, inode)).unwrap_or(link))
}

fn peer(process: &Process, inode: u64) -> Option<String> {
    let tcp = ["net/tcp", "net/tcp6"].into_iter().find_map(|table| {
        let entries = TcpNetEntries::from_read(&process.read(table).ok()?[..], current_system_info()).ok()?;
        let entry = entries.0.into_iter().find(|entry| entry.inode == inode)?;
        Some(match entry.remote_address.port() {
            0 => format!("listening on {}", entry.local_address),
            _ => format!("peer {}", entry.remote_address),
        })
    });
    tcp.or_else(|| {
        let entries = UnixNetEntries::from_read(&process.read("net/unix").ok()?[..]).ok()?;
        Some(entries.0.into_iter().find(|entry| entry.inode == inode)?.path?.to_string_lossy().into())
    })
}
