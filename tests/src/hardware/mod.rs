//! The bundle that proves `tracer` on a real GPU: the program, the GPU workloads, and the scripts in this folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::command::CommandExt;
use crate::repository;

/// Of the archive, and of the one folder in it.
pub const NAME: &str = "tracer-hardware";
const MAX_BYTES: u64 = 60_000_000;

const SCRIPTS: [&str; 10] = [
    "src/hardware/check.py",
    "src/hardware/checks.py",
    "src/hardware/jobs.py",
    "workloads/script.py",
    "workloads/dumps.py",
    "workloads/gpu.py",
    "workloads/gpu_ddp.py",
    "workloads/gpu_fsdp.py",
    "workloads/gpu_pipeline.py",
    "workloads/gpu_ring.py",
];

/// Returns the path of the archive, which it makes in `folder`.
pub fn pack(tracer: &Path, folder: &Path) -> Result<PathBuf> {
    let stage = tempfile::tempdir()?;
    let contents = stage.path().join(NAME);
    fs::create_dir(&contents)?;
    fs::copy(tracer, contents.join("tracer"))?;
    Command::new("cp").args(SCRIPTS).arg(&contents).current_dir(repository().join("tests")).read()?;

    fs::create_dir_all(folder)?;
    let archive = folder.join(format!("{NAME}.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "--mode=u=rwX,go=rX", "--sort=name", "-czf"]).arg(&archive);
    tar.arg("-C").arg(stage.path()).arg(NAME).read()?;
    let bytes = archive.metadata()?.len();
    ensure!(bytes <= MAX_BYTES, "{} has {bytes} bytes, and may have {MAX_BYTES}", archive.display());
    Ok(archive)
}
