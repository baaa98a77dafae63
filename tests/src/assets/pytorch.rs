//! Real PyTorch. `$TRACER_TORCH_CPU_VERSION` and `$TRACER_TORCH_CUDA_VERSION` choose other releases.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::{cached, conda, key, venv};
use crate::command::{CommandExt, announce};

pub const TORCH_NEWEST: &str = "2.16.0";

/// The release of torch_npu that goes with [`pytorch`].
pub const TORCH_NPU: &str = "2.10.0";

/// The prefix of conda-forge's PyTorch 2.10, with `bin/python` and `lib/libtorch_cpu.so`.
///
/// The OpenBLAS build is a download of 180 MB, far less than the MKL one or PyPI's wheel. torch_npu's wheel of the same
/// version imports into it, which the 2.7 and 2.14 pairs do not: their pybind11 versions differ.
pub fn pytorch() -> Result<PathBuf> {
    let version = std::env::var("TRACER_TORCH_CPU_VERSION").unwrap_or("2.10.0".into());
    conda(&["python=3.11", &format!("pytorch =={version} cpu_generic*"), "numpy", "pyyaml"])
}

/// The prefix of PyPI's CUDA build of PyTorch, in the release that this run is for.
///
/// It is a download of about 3 GB, which `cargo xtask test` does not ask for.
pub fn pytorch_cuda() -> Result<PathBuf> {
    pytorch_cuda_of(&torch_cuda_version())
}

pub fn torch_cuda_version() -> String {
    std::env::var("TRACER_TORCH_CUDA_VERSION").unwrap_or(TORCH_NEWEST.into())
}

/// It brings its own NCCL, and the headers of the CUDA that it was built with.
pub fn pytorch_cuda_of(version: &str) -> Result<PathBuf> {
    venv(&[&format!("torch=={version}"), "cuda-toolkit[crt]", "numpy"])
}

/// A virtual environment on top of [`pytorch`], with Hugging Face's Trainer.
pub fn transformers() -> Result<PathBuf> {
    const REQUIREMENTS: [&str; 2] = ["transformers==4.57.*", "accelerate==1.12.*"];
    let python = pytorch()?.join("bin/python");
    cached(&format!("venv-{}", key([&*python.to_string_lossy(), &REQUIREMENTS.join(" ")])), |dir| {
        announce(format_args!("Downloading {} from PyPI into {}", REQUIREMENTS.join(" "), dir.display()));
        Command::new(&python).args(["-m", "venv", "--system-site-packages"]).arg(dir).read()?;
        let pip = ["-m", "pip", "install", "--no-cache-dir", "--no-compile"];
        Command::new(dir.join("bin/python")).args(pip).args(REQUIREMENTS).read().map(drop)
    })
}
