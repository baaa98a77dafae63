//! `cargo xtask fuzz`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use tracer_tests::assets::{self, Arch, NCCL_NEWEST, UCC_NEWEST, cache_dir};
use tracer_tests::command::{CommandExt, announce};
use tracer_tests::job::{Job, Launch};
use tracer_tests::repository;
use tracer_tests::tracer::{Capture, attach, binary, pid_list};

use crate::root;

/// Mapped libraries do not count towards this.
const MEMORY_CAP: &str = "--data=2000000000";

#[derive(clap::Args)]
pub struct Options {
    /// For each sample
    #[arg(long, default_value_t = 120)]
    seconds: u64,
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn run(Options { seconds, seed }: Options) -> Result<()> {
    if !root::is_ready() {
        // In this build an overflow is a fault too, where a release would wrap.
        return root::rerun_with(&["--workspace"]);
    }
    let folder = tempfile::tempdir_in(cache_dir()?)?;
    let mut samples: Vec<_> = samples(folder.path().into())?.into_iter().map(|path| vec![path]).collect();
    for case in ["kineto-without-args", "kineto-gloo", "kineto-four-ranks", "kineto-quote-in-name", "ascend-comm-bound"]
    {
        samples.push(files_in(&repository().join("tests/cases").join(case))?);
    }
    let mut remembering = Launch::remembering_ddp(2)?.start()?;
    remembering.run("step(); step(); import dumps; dumps.write('gloo')")?;
    for dumps in ["dumps", "json-dumps"] {
        samples.push(files_in(&remembering.dir().join(dumps))?);
    }
    let mut ring = Launch::ring(NCCL_NEWEST, 2, 1)?.start()?;
    ring.send_all("log on=0; repeat; ring loops=2 slice_us=2000; sync")?;
    for (job, name) in [(&remembering, "history.trec"), (&ring, "connections.trec")] {
        let path = folder.path().join(name);
        attach(&job.pids()).args(["--duration=2s", "-o"]).arg(&path).read()?;
        samples.push(vec![path]);
    }

    spoil_reads(&remembering, &["snapshot", "--no-probes", "--interval=50ms"], seconds, seed)?;
    spoil_reads(&ring, &["snapshot", "--no-probes", "--interval=50ms"], seconds / 2, seed)?;
    spoil_reads(&ring, &["attach", "--duration=1500ms"], seconds / 2, seed)?;
    ring.run("sync")?;
    spoil_files(&samples, seconds, seed)
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

fn capped_tracer() -> Command {
    let mut command = Command::new("prlimit");
    command.arg(MEMORY_CAP).arg(binary());
    command
}

/// Of each sample, the first file is changed, and the others are read with it.
fn spoil_files(samples: &[Vec<PathBuf>], seconds: u64, seed: u64) -> Result<()> {
    let mut failed = Vec::new();
    for pair in samples.chunks(2) {
        let mut runs = Vec::new();
        for files in pair {
            let scratch = tempfile::tempdir_in(cache_dir()?)?;
            let mut command = capped_tracer();
            command.args(["lab", "fuzz", &format!("--duration={seconds}s"), &format!("--seed={seed}")]);
            command.args(files[1..].iter().map(|other| format!("--beside={}", other.display())));
            runs.push((command.arg(&files[0]).arg(scratch.path()).spawn()?, scratch));
        }
        for (mut child, scratch) in runs {
            if !child.wait()?.success() {
                failed.push(scratch.keep());
            }
        }
    }
    ensure!(failed.is_empty(), "the inputs in these folders ended the reader: {failed:#?}");
    Ok(())
}

/// For the readers of live memory: the Flight Recorder's, and the proxy's. The job's own memory is not touched.
fn spoil_reads(job: &Job, arguments: &[&str], seconds: u64, seed: u64) -> Result<()> {
    let began = Instant::now();
    let mut runs = 0;
    while began.elapsed().as_secs() < seconds {
        runs += 1;
        let own_seed = ((seed << 32) + runs).to_string();
        let mut command = capped_tracer();
        command.args(arguments).args(["--pid", &pid_list(&job.pids())]).env("TRACER_LAB_SPOIL", &own_seed);
        let done = command.current_dir(job.dir()).output()?;
        let stderr = String::from_utf8_lossy(&done.stderr);
        ensure!(done.status.success() && !stderr.contains("panicked"), "{arguments:?} with seed {own_seed}: {stderr}");
    }
    println!("{} with spoiled reads: {runs} runs", arguments[0]);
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
