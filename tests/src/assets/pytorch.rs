//! Real PyTorch and torch_npu.

use std::env;
use std::path::PathBuf;

use anyhow::Result;

use super::libraries::versions;
use super::{Arch, conda, venv, wheel};

pub const TORCH_NEWEST: &str = "2.16.0";
/// It has only the first NCCL backend, and the newest only the second.
pub const TORCH_OLDEST: &str = "2.11.0";
pub const TORCH_ALL: [&str; 6] = [TORCH_OLDEST, "2.12.1", "2.13.0", "2.14.1", "2.15.0", TORCH_NEWEST];
/// The last release that imports into conda-forge's small build of PyTorch. Their pybind11 must be the same.
pub const TORCH_NPU: &str = "2.10.0";

/// The release that this run is for.
pub fn torch_version() -> String {
    env::var("TRACER_TORCH_VERSION").unwrap_or(TORCH_NEWEST.into())
}

/// The releases that the tests of PyTorch's NCCL backends cover: the oldest and the newest, unless told otherwise.
pub fn torch_versions() -> Vec<String> {
    versions("TRACER_TORCH_VERSIONS", &[TORCH_OLDEST, TORCH_NEWEST])
}

/// The prefix of an environment with PyPI's PyTorch, which is its CUDA build and a download of about 3 GB.
pub fn pytorch() -> Result<PathBuf> {
    pytorch_of(&torch_version())
}

/// It brings its own NCCL, and the headers of the CUDA that it was built with.
pub fn pytorch_of(version: &str) -> Result<PathBuf> {
    venv(&[&format!("torch=={version}"), "cuda-toolkit[crt]", "numpy"])
}

pub struct TorchNpu {
    /// The prefix of the PyTorch that goes with it.
    pub pytorch: PathBuf,
    /// The folder that has the package.
    pub wheel: PathBuf,
}

pub fn torch_npu_version() -> String {
    env::var("TRACER_TORCH_NPU_VERSION").unwrap_or(TORCH_NPU.into())
}

pub fn torch_npu(version: &str) -> Result<TorchNpu> {
    let pytorch = match version.split(".post").next().unwrap_or_default() {
        TORCH_NPU => conda(&["python=3.11", &format!("pytorch =={TORCH_NPU} cpu_generic*"), "numpy", "pyyaml"])?,
        release => pytorch_of(release)?,
    };
    Ok(TorchNpu { pytorch, wheel: wheel("torch-npu", version, Arch::HOST)? })
}
