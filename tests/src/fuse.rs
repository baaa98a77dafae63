//! A FUSE mount that can be made to stall, or to refuse root.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::TempDir;

use crate::assets::system;
use crate::command::CommandExt;
use crate::process::{Process, Signal, wait_for};

/// Only the thread that made it sees it, with the processes that it starts from then on.
pub struct Mount {
    server: Process,
    dir: TempDir,
}

impl Mount {
    /// With a user, the mount is theirs alone, as a home on NFS with `root_squash` is.
    pub fn new(user: Option<u32>) -> Result<Self> {
        system(&["bindfs"])?;
        // SAFETY: file descriptors stay common to all threads.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }?;
        Command::new("mount").args(["--make-rprivate", "/"]).read()?;
        let dir = crate::scratch("fuse")?;
        fs::set_permissions(&dir, Permissions::from_mode(0o755))?;
        let [source, point] = ["source", "mount"].map(|name| dir.path().join(name));
        for folder in [&source, &point] {
            fs::create_dir(folder)?;
            chown(folder, user, user)?;
        }
        let mut command = Command::new("setpriv");
        if let Some(user) = user {
            command.args(as_user(user, "+sys_admin,+dac_override"));
        }
        let mut server = Process::spawn(command.args(["bindfs", "-f", "--no-allow-other"]).arg(source).arg(&point))?;
        let outside = fs::metadata(&dir)?.dev();
        wait_for("the mount", || {
            ensure!(server.status()?.is_none(), "{}", server.describe());
            Ok((!fs::metadata(&point).is_ok_and(|found| found.dev() == outside)).then_some(()))
        })?;
        Ok(Self { server, dir })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join("mount").join(name)
    }

    /// Where a file of the mount really is.
    pub fn source(&self, name: &str) -> PathBuf {
        self.dir.path().join("source").join(name)
    }

    /// Copies a file in, and returns its path in the mount.
    pub fn add(&self, file: &Path, name: &str) -> Result<PathBuf> {
        fs::copy(file, self.source(name))?;
        Ok(self.path(name))
    }

    pub fn stall(&self) -> Result<()> {
        self.server.signal(Signal::STOP)
    }

    pub fn resume(&self) -> Result<()> {
        self.server.signal(Signal::CONT)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = self.server.signal(Signal::KILL);
        let _ = Command::new("umount").args(["--lazy", "--no-canonicalize"]).arg(self.dir.path().join("mount")).read();
    }
}

/// The options with which `setpriv` runs a program as this user, with these capabilities.
pub fn as_user(user: u32, capabilities: &str) -> Vec<String> {
    let options =
        format!("--reuid={user} --regid={user} --clear-groups --inh-caps={capabilities} --ambient-caps={capabilities}");
    options.split(' ').map(String::from).collect()
}
