//! `cargo xtask`: everything that a developer runs, with its set-up.

mod bench;
mod demo;
mod dist;
mod ebpf;
mod faults;
mod fuzz;
mod hardware;
mod image;
mod lint;
mod newest;
mod root;
mod rust_src;
mod soak;
mod test;
mod vm;

use clap::Parser;

/// Set-up, tests, benchmarks and packaging. Each command gets what it needs, and uses sudo where it needs root.
#[derive(Parser)]
#[command(bin_name = "cargo xtask", max_term_width = 100)]
enum Task {
    /// Start a 4-rank UCC job, attach to it, and leave a trace
    Demo(demo::Options),
    /// Run the tests
    Test(test::Options),
    /// Plant faults in live jobs, and score each verdict as right, silent or wrong
    Faults(faults::Options),
    /// Run the latest PyTorch, NCCL, UCC and torch_npu, and fail if anything in them is unread
    Newest,
    /// Pack the bundle that proves tracer on a host with a real GPU
    Hardware(hardware::Options),
    /// Check the formatting, lints and types of all Rust and Python
    Lint,
    /// Remake the committed eBPF objects from their sources
    BuildEbpf,
    /// Measure speed and memory against their targets
    Bench(bench::Options),
    /// Run the core tests under QEMU, on other kernels and on arm64
    Vm(vm::Options),
    /// Build the container image, and run it as the DaemonSet would
    Image,
    /// Attach and detach a thousand times, capture for minutes, and start jobs under an agent
    Soak(soak::Options),
    /// Feed changed recordings, traces and libraries to their readers
    Fuzz(fuzz::Options),
    /// Make the tarballs, the Debian packages and the wheels
    Dist(dist::Options),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Demo(options) => demo::run(options),
        Task::Test(options) => test::run(options),
        Task::Faults(options) => faults::run(options),
        Task::Newest => newest::run(),
        Task::Hardware(options) => hardware::run(options),
        Task::Lint => lint::run(),
        Task::BuildEbpf => ebpf::run(),
        Task::Bench(options) => bench::run(options),
        Task::Vm(options) => vm::run(options),
        Task::Image => image::run(),
        Task::Soak(options) => soak::run(options),
        Task::Fuzz(options) => fuzz::run(options),
        Task::Dist(options) => dist::run(options),
    }
}
