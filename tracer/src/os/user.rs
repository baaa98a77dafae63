//! Acting as another user, where a file system refuses root: NFS with `root_squash`, and most FUSE mounts.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use rustix::process::{Gid, Uid, getegid, geteuid, getgid, getgroups, getuid};
use rustix::thread::{self, CapabilitySets};

#[derive(Clone, Debug)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// A user's entry in the password database.
struct Account {
    name: OsString,
    home: OsString,
    groups: Vec<u32>,
}

static SUDO: LazyLock<Option<(User, Option<Account>)>> = LazyLock::new(|| {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    let uid = id("SUDO_UID")?;
    let gid = id("SUDO_GID")?;
    let account = Account::of(uid, gid);
    let groups = account.as_ref().map_or(vec![gid], |account| account.groups.clone());
    Some((User { uid, gid, groups }, account))
});

impl Account {
    fn of(uid: u32, gid: u32) -> Option<Self> {
        const MAX_GROUPS: usize = 1024;
        let mut groups = vec![gid; MAX_GROUPS];
        let mut count = MAX_GROUPS as i32;
        // SAFETY: the entry is copied before any other call could replace it, and `groups` has the room that is claimed.
        unsafe {
            let entry = libc::getpwuid(uid).as_ref()?;
            let text = |text| OsStr::from_bytes(CStr::from_ptr(text).to_bytes()).to_owned();
            let name = text(entry.pw_name);
            let home = text(entry.pw_dir);
            libc::getgrouplist(entry.pw_name, gid, groups.as_mut_ptr(), &mut count);
            groups.truncate(count.max(1) as usize);
            Some(Self { name, home, groups })
        }
    }
}

impl User {
    /// The one who ran sudo, if this thread is root by way of it.
    pub fn sudo() -> Option<&'static Self> {
        if geteuid().is_root() { SUDO.as_ref().map(|(user, _)| user) } else { None }
    }

    /// Runs `work` on this thread as this user. FUSE looks at all of a thread's ids, so `setfsuid` would not do.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        let _own = OwnIds::keep()?;
        let groups: Vec<_> = self.groups.iter().map(|&group| Gid::from_raw(group)).collect();
        let gid = Gid::from_raw(self.gid);
        let uid = Uid::from_raw(self.uid);
        thread::set_thread_groups(&groups)?;
        thread::set_thread_res_gid(gid, gid, gid)?;
        thread::set_thread_res_uid(uid, uid, uid)?;
        Ok(work())
    }

    /// Makes a command run as this user.
    pub fn own<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let Self { uid, gid, groups } = self.clone();
        // SAFETY: the closure makes three system calls, on data that is ready.
        unsafe {
            command.pre_exec(move || {
                let failed = libc::setgroups(groups.len(), groups.as_ptr()) != 0
                    || libc::setgid(gid) != 0
                    || libc::setuid(uid) != 0;
                if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
            })
        }
    }
}

/// The ids that a thread gets back when this is dropped.
struct OwnIds {
    real: (Uid, Gid),
    effective: (Uid, Gid),
    groups: Vec<Gid>,
    capabilities: CapabilitySets,
}

impl OwnIds {
    fn keep() -> io::Result<Self> {
        let capabilities = thread::capabilities(None)?;
        if !capabilities.effective.contains(thread::CapabilitySet::SETUID | thread::CapabilitySet::SETGID) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        // Without this, giving up root would give up the way back.
        thread::set_keep_capabilities(true)?;
        Ok(Self { real: (getuid(), getgid()), effective: (geteuid(), getegid()), groups: getgroups()?, capabilities })
    }

    fn restore(&self) -> io::Result<()> {
        let (real_uid, real_gid) = self.real;
        let (uid, gid) = self.effective;
        thread::set_capabilities(None, self.capabilities)?;
        thread::set_thread_res_uid(real_uid, uid, uid)?;
        thread::set_thread_res_gid(real_gid, gid, gid)?;
        thread::set_thread_groups(&self.groups)?;
        Ok(thread::set_keep_capabilities(false)?)
    }
}

impl Drop for OwnIds {
    fn drop(&mut self) {
        // It fails only where the change itself was refused. If ever not, the thread is left with less privilege.
        let _ = self.restore();
    }
}

/// Makes a command run as the user who ran sudo, if one did.
pub fn command_as_sudo_user(command: &mut Command) -> &mut Command {
    let Some(user) = User::sudo() else { return command };
    if let Some((_, Some(account))) = &*SUDO {
        command.envs([("USER", &account.name), ("LOGNAME", &account.name), ("HOME", &account.home)]);
    }
    user.own(command)
}

/// Does `work` as the user who ran sudo, if one did, and as root where that user is refused.
pub fn as_sudo_user<T>(mut work: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    match User::sudo().map(|user| user.run(&mut work)) {
        Some(Ok(Err(cause))) if cause.kind() == io::ErrorKind::PermissionDenied => work(),
        Some(Ok(done)) => done,
        Some(Err(_)) | None => work(),
    }
}

/// Does `work`, which reads these paths, as the user who ran sudo if root is refused any of them.
pub fn reading<T>(paths: &[PathBuf], work: impl Fn() -> T) -> T {
    let is_refused = |path: &PathBuf| {
        // Opening a FIFO would be taken for its reader.
        let flags = if path.is_file() || path.is_dir() { 0 } else { libc::O_PATH };
        let opened = File::options().read(true).custom_flags(flags).open(path);
        opened.is_err_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied)
    };
    match User::sudo() {
        Some(user) if paths.iter().any(is_refused) => user.run(&work).unwrap_or_else(|_| work()),
        _ => work(),
    }
}
