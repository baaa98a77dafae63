//! The releases of the traced libraries that the tests run on.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use super::{Arch, cached, conda, system, wheel};
use crate::command::CommandExt;

pub const NCCL_NEWEST: &str = "2.32.7";
pub const NCCL_ALL: [&str; 6] = ["2.18.3", "2.21.5", "2.26.2", "2.27.5", "2.28.9", NCCL_NEWEST];
pub const UCC_NEWEST: &str = "1.8.0";
pub const UCC_ALL: [&str; 6] = ["1.3.0", "1.4.4", "1.5.1", "1.6.0", "1.7.0", UCC_NEWEST];

/// The NCCL releases that this run covers: the oldest, a middle one and the newest, unless told otherwise.
pub fn nccl_versions() -> Vec<String> {
    versions("TRACER_NCCL_VERSIONS", &["2.18.3", "2.27.5", NCCL_NEWEST])
}

/// The UCC releases that this run covers: the oldest and the newest, unless told otherwise.
pub fn ucc_versions() -> Vec<String> {
    versions("TRACER_UCC_VERSIONS", &["1.3.0", UCC_NEWEST])
}

pub(super) fn versions(variable: &str, default: &[&str]) -> Vec<String> {
    std::env::var(variable).unwrap_or_else(|_| default.join(",")).split(',').map(str::to_owned).collect()
}

/// NVIDIA's `libnccl.so.2` of this version. Its header is at `../include/nccl.h`.
pub fn nccl(version: &str, arch: Arch) -> Result<PathBuf> {
    // Every release so far has a CUDA 12 build; a version such as `2.28.9+cu13` asks for another.
    let (version, cuda) = version.split_once('+').unwrap_or((version, "cu12"));
    let library = wheel(&format!("nvidia-nccl-{cuda}"), version, arch)?.join("nvidia/nccl/lib/libnccl.so.2");
    ensure!(library.exists(), "the wheel has no {}", library.display());
    Ok(library)
}

/// The same without its symbols, as distributions ship it. The double finds those in `libnccl.so.2.symbols`.
pub fn stripped_nccl(version: &str) -> Result<PathBuf> {
    let original = nccl(version, Arch::HOST)?;
    let folder = cached(&format!("stripped-nccl-{version}"), |folder| {
        system(&["binutils"])?;
        Command::new("strip").arg("-o").arg(folder.join("libnccl.so.2")).arg(&original).read()?;
        Ok(std::os::unix::fs::symlink(&original, folder.join("libnccl.so.2.symbols"))?)
    })?;
    Ok(folder.join("libnccl.so.2"))
}

/// The prefix of conda-forge's UCC of this version, with `lib/libucc.so.1`. The newest comes with Open MPI.
pub fn ucc(version: &str) -> Result<PathBuf> {
    let spec = format!("ucc={version}");
    if version == UCC_NEWEST { conda(&[&spec, "openmpi=5"]) } else { conda(&[&spec]) }
}
