//! Real libraries that are spoiled, so that a reader fails as it would on a release that it does not understand.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;
use tracer_tests::assets::{self, Arch, NCCL_NEWEST, UCC_NEWEST};
use tracer_tests::command::CommandExt;
use tracer_tests::job::{Job, Launch};
use tracer_tests::report::analyze;
use tracer_tests::tracer::{Capture, attach, json, pid_list, tracer};

/// A copy of a library in which a symbol or a log's text differs, as it may in another release.
struct Spoiled {
    path: PathBuf,
    original: PathBuf,
    _folder: TempDir,
}

impl Spoiled {
    /// The word gets another last letter wherever it stands, so the job must not call a function of that name.
    fn new(original: &Path, word: &str) -> Result<Self> {
        let folder = tracer_tests::scratch("spoiled")?;
        let path = folder.path().join("library");
        fs::copy(original, &path)?;
        let bytes = fs::read(&path)?;
        let file = fs::File::options().write(true).open(&path)?;
        let places: Vec<_> = memchr::memmem::find_iter(&bytes, word).collect();
        assert!(!places.is_empty(), "{} has no {word}", original.display());
        for place in places {
            file.write_all_at(b"X", (place + word.len() - 1) as u64)?;
        }
        Ok(Self { path, original: original.canonicalize()?, _folder: folder })
    }

    /// The job sees it in the original's place.
    fn mounted_for(&self, launch: Launch) -> Launch {
        let mount = r#"mount --bind "$0" "$1" && shift && exec "$@""#;
        launch.under([&self.path, &self.original]).under(["unshare", "--mount", "sh", "-c", mount])
    }
}

/// Each as its library, its version and what it lacks.
fn listed(report: &Value) -> Vec<Value> {
    let rows = report["unread"].as_array().unwrap().iter();
    rows.map(|row| json!([row["library"], row["version"], row["what"]])).collect()
}

fn command(job: &Job, name: &str) -> Command {
    tracer([name, "--pid", &pid_list(&job.pids())])
}

/// The job does not hang, so only what is unread keeps the `needing` checks from being clear. Returns the attach's report.
fn assert_unread(job: &mut Job, steps: &str, expected: Value, needing: &[&str]) -> Result<Value> {
    let snapshot = json(&mut command(job, "snapshot"))?;
    assert!(listed(&snapshot).contains(&expected), "{:#}", snapshot["unread"]);
    assert_eq!(listed(&json(&mut command(job, "doctor"))?), listed(&snapshot));
    let text = command(job, "snapshot").read()?;
    let release = format!("{} {}", expected[0].as_str().unwrap(), expected[1].as_str().unwrap());
    assert!(text.lines().take(5).any(|line| line.starts_with("Not read:") && line.contains(&release)), "{text}");

    let mut capture = Capture::start(attach(&job.pids()).arg("--tree"))?;
    job.run(steps)?;
    capture.stop()?;
    let attached = analyze(&capture.path("trace.trec"))?;
    assert_eq!(listed(&attached), listed(&snapshot));
    for report in [&snapshot, &attached] {
        assert!(report["checks"]["hang"]["state"] != "found", "{:#}", report["findings"]);
        for kind in needing {
            let check = &report["checks"][kind];
            assert!(check["state"] == "unchecked" && check["why"].to_string().contains(&release), "{kind}: {check}");
        }
    }
    Ok(attached)
}

const BETWEEN_RANKS: [&str; 5] = ["hang", "mismatch", "straggler", "stall", "jitter"];

#[test]
fn nccl_with_no_layout_rules_out_nothing_between_ranks() -> Result<()> {
    let spoiled = Spoiled::new(&assets::nccl(NCCL_NEWEST, Arch::HOST)?, "ncclCommCuDevice")?;
    let mut job = spoiled.mounted_for(Launch::nccl(NCCL_NEWEST, 2)?).start()?;
    let expected = json!(["nccl", NCCL_NEWEST, "communicators"]);
    assert_unread(&mut job, "repeat times=30; allreduce; sync", expected, &BETWEEN_RANKS).map(drop)
}

#[test]
fn a_stripped_nccl_lacks_its_connections_and_still_rules_out_a_mismatch() -> Result<()> {
    let mut job = Launch::nccl_at(&assets::stripped_nccl("2.27.5")?, 2)?.start()?;
    let expected = json!(["nccl", "2.27.5", "connections"]);
    let report = assert_unread(&mut job, "repeat times=30; allreduce; sync", expected, &[])?;
    assert_eq!(report["checks"]["mismatch"]["state"], "clear");
    Ok(())
}

#[test]
fn ucc_with_no_layout_rules_out_nothing_between_ranks() -> Result<()> {
    let spoiled = Spoiled::new(&assets::ucc(UCC_NEWEST)?.join("lib/libucc.so.1"), "ucc_team_get_attr")?;
    let mut job = spoiled.mounted_for(Launch::ucc(UCC_NEWEST, 2)?).start()?;
    let expected = json!(["ucc", UCC_NEWEST, "communicators"]);
    assert_unread(&mut job, "repeat times=30; allreduce", expected, &BETWEEN_RANKS).map(drop)
}

#[test]
fn pytorch_whose_recorder_has_moved_leaves_a_past_mismatch_unchecked() -> Result<()> {
    let python = assets::pytorch()?.join("bin/python");
    let ask = "import importlib.util as it; print(it.find_spec('torch').submodule_search_locations[0])";
    let package = PathBuf::from(Command::new(python).args(["-c", ask]).read()?.trim());
    let spoiled = Spoiled::new(&package.join("lib/libtorch_cpu.so"), "FlightRecorderIN3c105EventEE3getEvE8instance")?;
    let mut job = spoiled.mounted_for(Launch::ddp(2)?).start()?;
    let expected = json!(["torch", assets::torch_version(), "history"]);
    let attached = assert_unread(&mut job, "repeat(step, 20)", expected, &[])?;
    // The calls that were recorded need no history.
    assert_eq!(attached["checks"]["mismatch"]["state"], "clear");
    let check = &json(&mut command(&job, "snapshot"))?["checks"]["mismatch"];
    assert!(check["state"] == "unchecked" && check["why"].to_string().contains("history of torch"), "{check}");
    Ok(())
}

#[test]
fn torch_npu_whose_queue_is_not_found_rules_out_nothing_in_it() -> Result<()> {
    let version = assets::torch_npu_version();
    let wheel = assets::torch_npu(&version)?.wheel;
    let spoiled = Spoiled::new(&wheel.join("torch_npu/lib/libtorch_npu.so"), "call Enqueue")?;
    let mut job = spoiled.mounted_for(Launch::npu()?).start()?;
    let expected = json!(["torch_npu", version, "queues"]);
    assert_unread(&mut job, "repeat(step, 10); drain()", expected, &["queue_stall", "host_bound"]).map(drop)
}

#[test]
fn a_python_with_no_global_lock_lacks_its_stacks() -> Result<()> {
    let python = assets::conda(&["python-freethreading=3.14"])?.join("bin/python");
    let version = Command::new(&python).args(["-c", "import platform; print(platform.python_version())"]).read()?;
    let mut job = Launch::bare(&python, 2)?.start()?;
    assert_unread(&mut job, "repeat(step, 20)", json!(["python", version.trim(), "stacks"]), &[]).map(drop)
}

#[test]
fn a_job_with_no_known_library_is_named_for_its_package() -> Result<()> {
    let prefix = assets::frameworks()?;
    let ask = ["-c", "import importlib.metadata as it; print(it.version('jaxlib'))"];
    let version = Command::new(prefix.join("bin/python")).args(ask).read()?;
    let launch = Launch::python_in(&prefix, "jax_cpu.py", 2)?.envs(assets::FRAMEWORKS_OFFLINE);
    let mut job = launch.env("JAX_PLATFORMS", "cpu").first_line("step()").start()?;
    let report =
        assert_unread(&mut job, "repeat(step, 5)", json!(["jaxlib", version.trim(), "calls"]), &BETWEEN_RANKS)?;
    assert!(!report["next"].to_string().contains("tracer attach"), "{}", report["next"]);
    Ok(())
}

#[test]
fn whole_libraries_lack_nothing() -> Result<()> {
    let launches = [
        Launch::nccl(&assets::nccl_versions().pop().unwrap(), 2)?,
        Launch::ucc(UCC_NEWEST, 2)?,
        Launch::torchrun(2)?,
        Launch::npu()?,
    ];
    for launch in launches {
        let job = launch.start()?;
        let report = json(&mut tracer(["doctor", "--tree", "--pid", &pid_list(&job.roots())]))?;
        assert_eq!(report["unread"], json!([]));
    }
    Ok(())
}
