//! A handle on a live process that can never come to mean another, however its pid is reused.
//!
//! The process can block whoever reads its memory, `maps` or `environ`, so those reads go through [`super::deadline`].

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use procfs::FromRead;
use procfs::process::{Stat, StatFlags};

use super::maps::{self, Region};
use crate::os::user::User;

/// More than the maps of the largest job, and a bound on what a hostile one can make us hold.
const MAX_PROC_BYTES: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ProcessError {
    #[error(
        "there is no process {0}\n  Check the pid with `ps`. A container has pids of its own: use those of the place where tracer runs."
    )]
    Missing(u32),
    #[error("{tid} is a thread of process {pid}, and all threads are traced together\n  Try: --pid {pid}")]
    Thread { tid: u32, pid: u32 },
    #[error("process {0} has exited, and is only waiting for its parent\n  Name a process that is still running.")]
    Exited(u32),
    #[error("{0} is tracer itself\n  Name the job's process.")]
    Own(u32),
    #[error(
        "no permission to look into process {0}\n  Run with sudo, or grant CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH."
    )]
    Denied(u32),
    #[error(
        "/proc belongs to another pid namespace than tracer's\n  Mount this namespace's own: mount -t proc proc /proc"
    )]
    ForeignProc,
    #[error("cannot read process {pid}: {cause}")]
    Io { pid: u32, cause: io::Error },
}

/// A pid namespace, as the kernel's helper wants it named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Namespace {
    pub device: u64,
    pub inode: u64,
}

impl Namespace {
    pub fn own() -> Option<Self> {
        Self::at(Path::new("/proc/self/ns/pid")).ok()
    }

    fn at(path: &Path) -> io::Result<Self> {
        fs::metadata(path).map(|found| Self { device: found.dev(), inode: found.ino() })
    }

    pub fn is_initial(self) -> bool {
        // PROC_PID_INIT_INO
        self.inode == 0xEFFF_FFFC
    }
}

#[derive(Debug)]
pub struct Process {
    /// As the tracer sees it.
    pub pid: u32,
    /// As the process sees itself.
    pub inner_pid: u32,
    pub namespace: Namespace,
    /// Clock ticks from boot to its start.
    pub started: u64,
    /// Its folder in `/proc`, which dies with it.
    folder: File,
}

/// The text of a `status` file.
pub struct Status(String);

impl Status {
    pub fn new(text: String) -> Self {
        Self(text)
    }

    pub fn read(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self(String::from_utf8_lossy(&fs::read(path)?).into_owned()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
    }

    /// The first number on the line.
    pub fn number(&self, key: &str) -> Option<u64> {
        self.get(key)?.split_whitespace().next()?.parse().ok()
    }

    /// It changes as a library is loaded. Reading the maps takes a lock that the job needs, and this does not.
    pub fn code_kilobytes(&self) -> Option<u64> {
        Some(self.number("VmLib")? + self.number("VmExe")?)
    }

    /// The letter that `ps` shows.
    pub fn state(&self) -> char {
        self.get("State").and_then(|state| state.chars().next()).unwrap_or('?')
    }

    /// How often the thread has left a CPU. While this stays the same, a thread that is asleep has not run.
    pub fn switches(&self) -> Option<u64> {
        Some(self.number("voluntary_ctxt_switches")? + self.number("nonvoluntary_ctxt_switches")?)
    }

    /// One in another pid namespace has no pid to show, and is known only by the stops that it makes.
    pub fn has_debugger(&self) -> bool {
        self.number("TracerPid").is_some_and(|pid| pid != 0) || self.state() == 't'
    }

    /// A main thread that has ended stays as a zombie while the others run.
    pub fn has_exited(&self) -> bool {
        matches!(self.state(), 'Z' | 'X') && self.number("Threads") <= Some(1)
    }

    /// The thread's id in its own pid namespace.
    pub fn inner_id(&self) -> Option<u32> {
        self.get("NSpid").or_else(|| self.get("Pid"))?.split_whitespace().next_back()?.parse().ok()
    }
}

impl Process {
    pub fn open(pid: u32) -> Result<Self, ProcessError> {
        if fs::read_link("/proc/self").ok() != Some(std::process::id().to_string().into()) {
            return Err(ProcessError::ForeignProc);
        } else if pid == std::process::id() {
            return Err(ProcessError::Own(pid));
        }
        let failed = |cause: io::Error| match cause.raw_os_error() {
            Some(libc::ENOENT | libc::ESRCH | libc::EINVAL) => ProcessError::Missing(pid),
            Some(libc::EACCES | libc::EPERM) => ProcessError::Denied(pid),
            _ => ProcessError::Io { pid, cause },
        };
        let folder = File::open(format!("/proc/{pid}")).map_err(failed)?;
        let inside = |name| path_of(&folder).join(name);
        let status = Status::read(inside("status")).map_err(failed)?;
        if let Some(leader) = status.number("Tgid").filter(|&leader| leader != u64::from(pid)) {
            return Err(ProcessError::Thread { tid: pid, pid: leader as u32 });
        } else if status.state() == 'Z' {
            return Err(ProcessError::Exited(pid));
        }
        let namespace = Namespace::at(&inside("ns/pid")).map_err(failed)?;
        let mut process = Self { pid, inner_pid: status.inner_id().unwrap_or(pid), namespace, started: 0, folder };
        process.started = process.stat("stat").ok_or(ProcessError::Missing(pid))?.starttime;
        Ok(process)
    }

    /// A path to one of its files in `/proc`, valid while this handle lives.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        path_of(&self.folder).join(name)
    }

    pub fn read(&self, name: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(4096);
        File::open(self.path(name))?.take(MAX_PROC_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn text(&self, name: impl AsRef<Path>) -> Option<String> {
        self.read(name).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    /// `name` is `stat`, or that of a thread.
    pub fn stat(&self, name: impl AsRef<Path>) -> Option<Stat> {
        Stat::from_read(&self.read(name).ok()?[..]).ok()
    }

    pub fn status(&self) -> Option<Status> {
        self.text("status").map(Status)
    }

    pub fn thread_status(&self, tid: u32) -> Option<Status> {
        self.text(format!("task/{tid}/status")).map(Status)
    }

    /// As the tracer sees them, with the main thread first.
    pub fn threads(&self) -> Vec<u32> {
        let mut tids = numbered(&self.path("task"));
        tids.sort_by_key(|&tid| (tid != self.pid, tid));
        tids
    }

    /// Whether it was forked and has run no program since, so that all it started with is its parent's.
    pub fn is_fork(&self) -> bool {
        self.stat("stat").is_some_and(|stat| stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0)
    }

    pub fn has_exited(&self) -> bool {
        match Status::read(self.path("status")) {
            Ok(status) => status.has_exited(),
            Err(cause) => matches!(cause.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
        }
    }

    pub fn has_debugger(&self) -> bool {
        self.status().is_some_and(|status| status.has_debugger())
    }

    /// Whom it opens files as.
    pub fn user(&self) -> Option<User> {
        let status = self.status()?;
        let numbers = |key| status.get(key).unwrap_or_default().split_whitespace().filter_map(|id| id.parse().ok());
        Some(User {
            uid: numbers("Uid").next_back()?,
            gid: numbers("Gid").next_back()?,
            groups: numbers("Groups").collect(),
        })
    }

    pub fn regions(&self) -> io::Result<Vec<Region>> {
        Ok(maps::parse(&self.read("maps")?))
    }

    /// Copies from its memory without stopping it, up to the first page that cannot be read. Returns the length.
    pub fn read_memory(&self, address: u64, into: &mut [u8]) -> usize {
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let remote = libc::iovec { iov_base: address as *mut _, iov_len: into.len() };
        // SAFETY: the kernel writes at most `into.len()` bytes to `into`, and checks the remote range itself.
        let copied = unsafe { libc::process_vm_readv(self.pid as i32, &local, 1, &remote, 1, 0) };
        #[cfg(feature = "lab")]
        super::spoil::apply(into);
        usize::try_from(copied).unwrap_or(0)
    }

    /// Reads each address and length, end to end, up to the first that cannot be read. Returns how many bytes that was.
    pub fn read_pieces(&self, pieces: impl Iterator<Item = (u64, usize)>, into: &mut [u8]) -> usize {
        if into.is_empty() {
            return 0;
        }
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let remote: Vec<_> =
            pieces.map(|(address, iov_len)| libc::iovec { iov_base: address as *mut _, iov_len }).collect();
        // SAFETY: the kernel writes at most `into.len()` bytes to `into`, and checks the remote ranges itself.
        let copied =
            unsafe { libc::process_vm_readv(self.pid as i32, &local, 1, remote.as_ptr(), remote.len() as _, 0) };
        #[cfg(feature = "lab")]
        super::spoil::apply(into);
        usize::try_from(copied).unwrap_or(0)
    }

    pub fn peek<T: bytemuck::Pod>(&self, address: u64) -> Option<T> {
        let mut value = T::zeroed();
        (self.read_memory(address, bytemuck::bytes_of_mut(&mut value)) == size_of::<T>()).then_some(value)
    }

    /// The C string at `address`, cut to `most` bytes.
    pub fn peek_text(&self, address: u64, most: usize) -> Option<String> {
        let mut bytes = vec![0; most];
        let length = self.read_memory(address, &mut bytes);
        let end = memchr::memchr(0, &bytes[..length]).unwrap_or(length);
        (length > 0).then(|| String::from_utf8_lossy(&bytes[..end]).into_owned())
    }
}

/// A path that opens what this descriptor has open.
pub fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// The entries of a folder whose names are numbers.
pub fn numbered(folder: &Path) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
