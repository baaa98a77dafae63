//! `cargo xtask newest`: runs a job on the latest release of each library, and fails if `tracer` leaves anything unread.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tracer_tests::assets::{self, NCCL_NEWEST, TORCH_NEWEST, UCC_NEWEST};
use tracer_tests::command::{CommandExt, announce};
use tracer_tests::job::Launch;
use tracer_tests::report::analyze;
use tracer_tests::tracer::{Capture, attach, json, pid_list, tracer};

use crate::root;

struct Trial {
    name: String,
    launch: Result<Launch>,
    /// It makes a few collectives.
    line: &'static str,
}

pub fn run() -> Result<()> {
    if !root::is_ready() {
        return root::rerun_with(&["--workspace"]);
    }
    let torch = latest_on_pypi("torch")?;
    let nccl = latest_on_pypi("nvidia-nccl-cu12")?;
    let npu = latest_on_pypi("torch-npu")?;
    let ucc = assets::latest_in_conda("ucc")?;
    for (name, latest, tested) in
        [("PyTorch", &torch, TORCH_NEWEST), ("NCCL", &nccl, NCCL_NEWEST), ("UCC", &ucc, UCC_NEWEST)]
    {
        if latest != tested {
            announce(format_args!("The tests are on {name} {tested}, and {latest} is out"));
        }
    }
    let trial = |name, launch, line| Trial { name, launch, line };
    let trials = [
        trial(format!("PyTorch {torch} with NCCL"), Launch::gpu_with(&torch, "ddp", 2), "repeat(step, 5)"),
        trial(format!("PyTorch {torch} with gloo"), Launch::ddp_with(&torch, 2), "repeat(step, 5)"),
        trial(format!("NCCL {nccl}"), Launch::nccl(&nccl, 2), "repeat times=5; allreduce; sync"),
        trial(format!("UCC {ucc}"), Launch::ucc(&ucc, 2), "repeat times=5; allreduce"),
        trial(format!("torch_npu {npu}"), joined_npus(&npu), "repeat(train, 5)"),
    ];
    let mut failed = Vec::new();
    for Trial { name, launch, line } in trials {
        match launch.and_then(|launch| check(&launch, line)) {
            Ok(()) => println!("read    {name}"),
            Err(error) => {
                println!("FAILED  {name}: {error:#}");
                failed.push(name);
            }
        }
    }
    ensure!(failed.is_empty(), "these are not fully read: {}", failed.join("; "));
    Ok(())
}

fn joined_npus(version: &str) -> Result<Launch> {
    Ok(Launch::npus_with(version, 2)?.first_line("prepare(0); join()"))
}

fn latest_on_pypi(package: &str) -> Result<String> {
    let python = assets::venv(&[])?.join("bin/python");
    // It starts with `torch (2.16.0)`.
    let listing = Command::new(python).args(["-m", "pip", "index", "versions", package]).read()?;
    Ok(listing.split(['(', ')']).nth(1).with_context(|| format!("pip named no release of {package}"))?.into())
}

/// An empty list proves nothing unless both ranks' calls and communicators were read.
fn check(launch: &Launch, line: &str) -> Result<()> {
    let mut job = launch.start()?;
    let mut capture = Capture::start(attach(&job.roots()).arg("--tree"))?;
    job.run(line)?;
    capture.stop()?;
    let attached = analyze(&capture.path("trace.trec"))?;
    let doctor = json(&mut tracer(["doctor", "--tree", "--pid", &pid_list(&job.roots())]))?;
    for report in [&attached, &doctor] {
        ensure!(report["unread"] == Value::Array(Vec::new()), "{:#}", report["unread"]);
    }
    let rows = |key: &str| attached[key].as_array().into_iter().flatten();
    let calling = rows("ranks").filter(|rank| rank["collectives"].as_u64() >= Some(5)).count();
    let joined = rows("processes").filter(|process| process["members"].get(0).is_some()).count();
    ensure!(calling == job.size(), "the collectives of {calling} ranks were recorded");
    ensure!(joined == job.size(), "the communicators of {joined} ranks were found");
    Ok(())
}
