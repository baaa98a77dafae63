//! `cargo xtask test`.

use std::iter::once;
use std::thread;

use anyhow::{Result, ensure};
use tracer_tests::assets::{self, Arch, NCCL_ALL, TORCH_ALL, UCC_ALL};
use tracer_tests::command::announce;
use tracer_tests::tracer::{binary, cargo};

use crate::root::Root;

#[derive(clap::Args)]
pub struct Options {
    /// Run on every NCCL, UCC and PyTorch release that the tests know, not only a few (2 GB more to download, or 12 GB with --gpu-jobs)
    #[arg(long)]
    all_versions: bool,
    /// Run the tests on PyTorch with NCCL and the CUDA double instead (3 GB more to download)
    #[arg(long)]
    gpu_jobs: bool,
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
    /// Options for the test binaries, such as `--ignored` or `--nocapture`
    #[arg(last = true)]
    harness: Vec<String>,
}

pub fn run(options: Options) -> Result<()> {
    announce(format_args!("Test dependencies are kept in {}", assets::cache_dir()?.display()));
    // Each test gets what it needs by itself. The largest downloads start early, to overlap with the build.
    let downloads = (options.filters.is_empty() && !options.gpu_jobs).then(|| thread::spawn(download_libraries));
    let tracer = binary();
    downloads.map_or(Ok(()), |thread| thread.join().expect("downloading does not panic"))?;

    let root = Root::new(tracer)?;
    let runner = root.command("env");
    let runner: Vec<_> =
        once(runner.get_program()).chain(runner.get_args()).map(|word| word.to_string_lossy()).collect();
    let mut command = cargo();
    command
        .args(["test", "--workspace", "--features=tracer/lab", "--no-fail-fast", "--config"])
        .arg(format!("target.'cfg(all())'.runner={}", serde_json::to_string(&runner)?))
        .args(if options.gpu_jobs { &["--test=gpu_jobs", "--", "--test-threads=1"][..] } else { &["--"] })
        .args(options.filters)
        .args(options.harness);
    if options.all_versions {
        command.env("TRACER_NCCL_VERSIONS", NCCL_ALL.join(",")).env("TRACER_UCC_VERSIONS", UCC_ALL.join(","));
        command.env("TRACER_TORCH_VERSIONS", TORCH_ALL.join(","));
    }
    let status = command.status()?;
    root.hand_back(&[])?;
    ensure!(status.success(), "some tests failed; run one again with `cargo xtask test NAME`");
    Ok(())
}

fn download_libraries() -> Result<()> {
    for version in assets::ucc_versions() {
        assets::ucc(&version)?;
    }
    for version in assets::nccl_versions() {
        assets::nccl(&version, Arch::HOST)?;
    }
    assets::frameworks().map(drop)
}
