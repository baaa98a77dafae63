//! What earlier releases stored still opens whole. `tests/recordings/README.md` says how each file was made.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use tracer_tests::clickhouse::ClickHouse;
use tracer_tests::command::CommandExt;
use tracer_tests::repository;
use tracer_tests::trace::{Event, Trace};
use tracer_tests::tracer::{export, json, tracer};

use crate::fleet::{ask, assert_same};
use crate::verdicts::assert_only;

const JOBS: [&str; 7] =
    ["gloo-steps", "nccl-hang", "nccl-mismatch", "nccl-straggler", "npu-queue", "ucc-hang", "ucc-healthy"];
/// These have a recording and rows from each of the hosts n0 and n1.
const FLEET_JOBS: [&str; 3] = ["nccl-mismatch", "nccl-straggler", "ucc-healthy"];

fn version1(job: &str) -> PathBuf {
    repository().join("tests/recordings/version1").join(job)
}

fn files(folder: &Path, start: &str, end: &str) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.starts_with(start) && name.ends_with(end) {
            found.push(folder.join(name));
        }
    }
    assert!(!found.is_empty(), "{} has no {start}*{end}", folder.display());
    found.sort();
    Ok(found)
}

fn released_report(job: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(version1(job).join("report.json"))?)?)
}

/// A later release may add keys, and nothing else.
#[track_caller]
fn assert_keeps(now: &Value, released: &Value, place: &str) {
    match (now, released) {
        (Value::Object(_), Value::Object(released)) => {
            for (key, value) in released {
                assert_keeps(&now[key], value, &format!("{place}.{key}"));
            }
        }
        (Value::Array(now), Value::Array(released)) if now.len() == released.len() => {
            for (index, (now, released)) in now.iter().zip(released).enumerate() {
                assert_keeps(now, released, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(now, released, "{place}"),
    }
}

/// The ids that only tie events together are replaced by their order of first use.
fn renumbered(trace: Trace) -> Vec<Event> {
    let mut numbers = HashMap::new();
    let mut renumber = |kind: &'static str, id: &mut Value| {
        let next = numbers.len();
        *id = (*numbers.entry((kind, id.to_string())).or_insert(next)).into();
    };
    let mut events = trace.events;
    for event in &mut events {
        renumber("flow", &mut event.id);
        if let Some(id) = event.args.get_mut("External id") {
            renumber("external", id);
        }
    }
    events
}

#[test]
fn recordings_of_version_1_give_the_reports_that_their_release_gave() -> Result<()> {
    for job in JOBS {
        let report = json(tracer(["analyze"]).args(files(&version1(job), "", ".trec")?))?;
        let mut released = released_report(job)?;
        // These are sentences for people, and that release ruled out more than it had checked.
        for key in ["caveats", "ruled_out", "next"] {
            assert!(!report[key].is_null());
            released.as_object_mut().unwrap().remove(key);
        }
        for finding in released["findings"].as_array_mut().unwrap() {
            finding.as_object_mut().unwrap().remove("summary");
        }
        assert_keeps(&report, &released, job);
    }
    Ok(())
}

#[test]
fn recordings_of_version_1_give_the_traces_that_their_release_gave() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for job in JOBS {
        let recordings = files(&version1(job), "", ".trec")?;
        let recordings: Vec<_> = recordings.iter().map(PathBuf::as_path).collect();
        let now = renumbered(export(&recordings, &folder.path().join("trace.json"))?);
        let released = renumbered(Trace::read(version1(job).join("trace.json.gz"))?);
        assert_eq!(now.len(), released.len(), "{job}");
        for (now, released) in now.iter().zip(&released) {
            assert_eq!(now, released, "{job}");
        }
    }
    Ok(())
}

fn insert_released_rows(server: &ClickHouse, job: &str, host: &str) -> Result<()> {
    for request in files(&version1(job), host, ".insert")? {
        server.insert(&fs::read(request)?)?;
    }
    Ok(())
}

#[test]
fn rows_of_version_1_give_their_verdicts() -> Result<()> {
    let server = ClickHouse::two_shards()?;
    for job in FLEET_JOBS {
        insert_released_rows(&server, job, "n0")?;
        insert_released_rows(&server, job, "n1")?;
        assert_same(&ask(&server, job)?, &released_report(job)?);
    }
    Ok(())
}

#[test]
fn a_fleet_of_both_releases_gives_the_verdicts_of_one() -> Result<()> {
    for (old_host, new_host) in [("n0", "n1"), ("n1", "n0")] {
        let server = ClickHouse::two_shards()?;
        for job in FLEET_JOBS {
            insert_released_rows(&server, job, old_host)?;
            tracer(["lab", "ship", &server.url(0)]).args(files(&version1(job), new_host, ".trec")?).read()?;
            assert_same(&ask(&server, job)?, &released_report(job)?);
        }
    }
    Ok(())
}

#[test]
fn a_recording_of_version_2_opens_whole() -> Result<()> {
    let recording = repository().join("tests/recordings/v2.trec");
    let report = json(tracer(["analyze"]).arg(&recording))?;
    // Four ranks of NCCL ran `allreduce; sync` three times, and then all but rank 2 once more.
    assert_only(&report, "hang", &[2]);
    assert_eq!(report["findings"][0]["seq"], 3);
    let trace = export(&[&recording], &tempfile::tempdir()?.path().join("trace.json"))?;
    assert_eq!(trace.named("ncclAllReduce").len(), 4 * 3 + 3);
    Ok(())
}
