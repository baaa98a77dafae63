//! Test dependencies, fetched or built on first use into a cache outside the checkout.
//!
//! The cache is `$TRACER_CACHE`, or else `tracer-dev` in the XDG cache folder. Deleting it is always safe.

mod compile;
mod frameworks;
mod libraries;
mod packages;
mod pytorch;

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

pub use compile::Compile;
pub use frameworks::{FRAMEWORKS_OFFLINE, frameworks, site_packages};
pub use libraries::{
    NCCL_ALL, NCCL_NEWEST, UCC_ALL, UCC_NEWEST, nccl, nccl_versions, stripped_nccl, ucc, ucc_versions,
};
pub use packages::{Arch, conda, debian, latest_in_conda, system, venv, wheel};
pub use pytorch::{
    TORCH_ALL, TORCH_NEWEST, TORCH_NPU, TORCH_OLDEST, TorchNpu, pytorch, pytorch_of, torch_npu, torch_npu_version,
    torch_version, torch_versions,
};

pub fn cache_dir() -> Result<PathBuf> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let dir = set("TRACER_CACHE")
        .or_else(|| Some(set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")))?.join("tracer-dev")))
        .context("there is no home folder for the test cache; set TRACER_CACHE")?;
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}; set TRACER_CACHE", dir.display()))?;
    Ok(dir.canonicalize()?)
}

/// The cache folder `name`, which `fill` populates once however many threads and processes ask.
///
/// Environments embed their own path, so a folder is filled in place and a marker, written last, says that it is whole.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let dir = cache_dir()?.join(name);
    let marker = dir.join(".complete");
    if marker.exists() {
        return Ok(dir);
    }
    let _lock = lock(name)?;
    if !marker.exists() {
        if dir.exists() {
            fs::remove_dir_all(&dir).with_context(|| format!("cannot clear the unfinished {}", dir.display()))?;
        }
        fs::create_dir(&dir)?;
        fill(&dir).with_context(|| format!("cannot prepare {}", dir.display()))?;
        File::create(marker)?;
    }
    Ok(dir)
}

/// Waits for the cache-wide lock `name`, which is held until the file is dropped.
fn lock(name: &str) -> Result<File> {
    let dir = cache_dir()?.join(".locks");
    fs::create_dir_all(&dir)?;
    let path = dir.join(name);
    // A lock file left by a run under sudo is not writable, and need not be.
    let file = File::open(&path).or_else(|_| File::create(&path))?;
    file.lock().with_context(|| format!("cannot lock {}", path.display()))?;
    Ok(file)
}

/// A short digest of `parts`, for the name of a cache folder.
pub(crate) fn key<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let mut digest = Sha256::new();
    for part in parts {
        digest.update(part.as_ref().len().to_le_bytes());
        digest.update(part);
    }
    digest.finalize()[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}
