//! A cgroup of the test's own, in which its processes can be frozen.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Its processes thaw, and it goes, when it is dropped.
pub struct Frozen {
    folder: PathBuf,
    pids: Vec<u32>,
}

impl Frozen {
    pub fn new(pids: &[u32]) -> Result<Self> {
        let roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new);
        let root =
            roots.iter().find(|root| root.join("cgroup.controllers").exists()).context("no cgroup v2 is mounted")?;
        let frozen = Self { folder: root.join(format!("tracer-test-{}", pids[0])), pids: pids.to_vec() };
        fs::create_dir(&frozen.folder)?;
        for pid in pids {
            fs::write(frozen.folder.join("cgroup.procs"), pid.to_string())?;
        }
        fs::write(frozen.folder.join("cgroup.freeze"), "1")?;
        Ok(frozen)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        // A process that has ended has left by itself.
        for pid in &self.pids {
            let _ = fs::write(self.folder.with_file_name("cgroup.procs"), pid.to_string());
        }
        let _ = fs::remove_dir(&self.folder);
    }
}
