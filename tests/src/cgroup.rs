//! A cgroup of the test's own, in which its processes can be frozen or held to a quota.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Its processes leave it, and it goes, when it is dropped.
pub struct Cgroup {
    pub folder: PathBuf,
    /// The one above it that the test has not made.
    root: PathBuf,
    pids: Vec<u32>,
}

impl Cgroup {
    pub fn frozen(pids: &[u32]) -> Result<Self> {
        let cgroup = Self::new(version_2()?, pids)?;
        fs::write(cgroup.folder.join("cgroup.freeze"), "1")?;
        Ok(cgroup)
    }

    /// Together they get this much of one CPU.
    pub fn limited(pids: &[u32], percent: u32) -> Result<Self> {
        let micros = percent * 1000;
        let version_1 = Path::new("/sys/fs/cgroup/cpu");
        if version_1.join("cpu.cfs_quota_us").exists() {
            let cgroup = Self::new(version_1, pids)?;
            fs::write(cgroup.folder.join("cpu.cfs_quota_us"), micros.to_string())?;
            return Ok(cgroup);
        }
        let cgroup = Self::new(version_2()?, pids)?;
        fs::write(cgroup.folder.join("cpu.max"), format!("{micros} 100000"))
            .context("the root cgroup must have `cpu` in its cgroup.subtree_control")?;
        Ok(cgroup)
    }

    /// At this path below a cgroup of the test's own, in version 2.
    pub fn at(path: &str, pids: &[u32]) -> Result<Self> {
        Self::below(version_2()?, path, pids)
    }

    /// The same in the `pids` hierarchy of version 1. `None` if that is not mounted.
    pub fn of_version_1_at(path: &str, pids: &[u32]) -> Result<Option<Self>> {
        let root = Path::new("/sys/fs/cgroup/pids");
        root.join("tasks").exists().then(|| Self::below(root, path, pids)).transpose()
    }

    /// Its processes come back to this one when it is dropped.
    pub fn child(&self, path: &str, pids: &[u32]) -> Result<Self> {
        Self::holding(Self { folder: self.folder.join(path), root: self.folder.clone(), pids: pids.to_vec() })
    }

    /// The test's own, as `/proc/PID/cgroup` spells it.
    pub fn top(&self) -> String {
        format!("/tracer-test-{}", self.pids[0])
    }

    fn new(root: &Path, pids: &[u32]) -> Result<Self> {
        Self::below(root, "", pids)
    }

    fn below(root: &Path, path: &str, pids: &[u32]) -> Result<Self> {
        let folder = root.join(format!("tracer-test-{}", pids[0])).join(path);
        Self::holding(Self { folder, root: root.into(), pids: pids.to_vec() })
    }

    fn holding(cgroup: Self) -> Result<Self> {
        fs::create_dir_all(&cgroup.folder)?;
        for pid in &cgroup.pids {
            fs::write(cgroup.folder.join("cgroup.procs"), pid.to_string())?;
        }
        Ok(cgroup)
    }
}

fn version_2() -> Result<&'static Path> {
    let roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new);
    roots.into_iter().find(|root| root.join("cgroup.controllers").exists()).context("no cgroup v2 is mounted")
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A process that has ended has left by itself.
        for pid in &self.pids {
            let _ = fs::write(self.root.join("cgroup.procs"), pid.to_string());
        }
        for folder in self.folder.ancestors().take_while(|&folder| folder != self.root) {
            let _ = fs::remove_dir(folder);
        }
    }
}
