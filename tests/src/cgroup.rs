//! A cgroup of the test's own, in which its processes can be frozen or held to a quota.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Its processes leave it, and it goes, when it is dropped.
pub struct Cgroup {
    folder: PathBuf,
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

    fn new(root: &Path, pids: &[u32]) -> Result<Self> {
        let cgroup = Self { folder: root.join(format!("tracer-test-{}", pids[0])), pids: pids.to_vec() };
        fs::create_dir(&cgroup.folder)?;
        for pid in pids {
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
            let _ = fs::write(self.folder.with_file_name("cgroup.procs"), pid.to_string());
        }
        let _ = fs::remove_dir(&self.folder);
    }
}
