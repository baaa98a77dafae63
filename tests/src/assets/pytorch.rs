//! Real PyTorch. `$TRACER_TORCH_CPU_VERSION` and `$TRACER_TORCH_CUDA_VERSION` choose other releases.

use std::path::PathBuf;

use anyhow::Result;

use super::{conda, venv};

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

/// The prefix of PyPI's PyTorch 2.11, which is the CUDA 13 build with NCCL 2.28.9, and of CUDA's headers.
///
/// It is a download of 2.7 GB, which `cargo xtask test` does not ask for.
pub fn pytorch_cuda() -> Result<PathBuf> {
    let version = std::env::var("TRACER_TORCH_CUDA_VERSION").unwrap_or("2.11.0".into());
    venv(&[&format!("torch=={version}"), "nvidia-cuda-crt==13.0.*", "numpy"])
}
