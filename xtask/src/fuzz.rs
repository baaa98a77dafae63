//! `cargo xtask fuzz`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use tracer_tests::assets::{self, Arch, NCCL_NEWEST, UCC_NEWEST, cache_dir};
use tracer_tests::command::{CommandExt, announce};
use tracer_tests::job::Launch;
use tracer_tests::repository;
use tracer_tests::tracer::{Capture, attach, binary};

use crate::root;

/// Mapped libraries do not count towards this.
const MEMORY_CAP: &str = "--data=2000000000";

#[derive(clap::Args)]
pub struct Options {
    /// For each sample
    #[arg(long, default_value = "2m")]
    duration: String,
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn run(Options { duration, seed }: Options) -> Result<()> {
    if !root::is_ready() {
        // In this build an overflow is a fault too, where a release would wrap.
        return root::rerun_with(&["--workspace"]);
    }
    let (folder, mut failed) = (tempfile::tempdir_in(cache_dir()?)?, Vec::new());
    let samples = samples(folder.path().into())?;
    for pair in samples.chunks(2) {
        let runs = pair.iter().map(|sample| {
            let (scratch, mut command) = (tempfile::tempdir_in(cache_dir()?)?, Command::new("prlimit"));
            command.arg(MEMORY_CAP).arg(binary()).args([
                "lab",
                "fuzz",
                "--duration",
                &duration,
                "--seed",
                &seed.to_string(),
            ]);
            Ok((command.arg(sample).arg(scratch.path()).spawn()?, scratch))
        });
        for (mut child, scratch) in runs.collect::<Result<Vec<_>>>()? {
            failed.extend((!child.wait()?.success()).then(|| scratch.keep().join("input")));
        }
    }
    ensure!(failed.is_empty(), "these inputs ended the reader: {failed:#?}");
    Ok(())
}

/// Recordings of each library, a trace of each dialect, and libraries of each architecture.
fn samples(folder: PathBuf) -> Result<Vec<PathBuf>> {
    announce("Making the samples");
    let mut samples = vec![repository().join("tests/recordings/v1.trec")];
    let (profile, export) = (folder.join("kineto.json"), folder.join("PROF"));
    let jobs = [
        (Launch::ucc(UCC_NEWEST, 2)?, "alltoallv; gatherv; bcast req=a; barrier; wait req=a".to_owned()),
        (
            Launch::npu()?,
            format!("export({export:?}); repeat(step, 3); drain(); export(); communicate(); profiled({profile:?})"),
        ),
    ];
    for (index, (launch, line)) in jobs.iter().enumerate() {
        let mut job = launch.start()?;
        let mut capture =
            Capture::start(attach(&job.pids()).args(["--probes=+aten", "--operators=mm,add", "-o", "x.trec"]))?;
        job.run(line)?;
        capture.interrupt()?;
        samples.push(folder.join(format!("{index}.trec")));
        fs::copy(capture.path("x.trec"), &samples[index + 1])?;
    }
    samples
        .extend(fs::read_dir(export.join("mindstudio_profiler_output"))?.flatten().map(|entry| entry.path()).take(1));
    // Nearly all of NCCL is code for the device, which nothing here reads.
    let nccl = folder.join("libnccl.so");
    Command::new("objcopy")
        .args(["--remove-section=.nv_fatbin", "--strip-debug"])
        .arg(assets::nccl(NCCL_NEWEST, Arch::HOST)?)
        .arg(&nccl)
        .read()?;
    let arm = assets::wheel("torch-npu", "2.9.1", Arch::Aarch64)?.join("torch_npu/lib/libtorch_npu.so");
    Ok(samples.into_iter().chain([profile, assets::ucc(UCC_NEWEST)?.join("lib/libucc.so.1"), nccl, arm]).collect())
}
