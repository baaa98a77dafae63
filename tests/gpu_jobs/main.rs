//! Tests on PyTorch's CUDA build under torchrun, with the real libnccl and the CUDA double. They need root.
//!
//! The verdicts on these jobs are scored by `cargo xtask faults`.

mod double;
mod hardware;
mod history;
mod membership;
mod tracing;
