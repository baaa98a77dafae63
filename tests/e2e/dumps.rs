//! The dumps that real PyTorch writes of its Flight Recorder, as the only input.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;
use tracer_tests::command::CommandExt;
use tracer_tests::job::Launch;
use tracer_tests::process::wait_for;
use tracer_tests::tracer::{expect_failure, export, json, tracer};

use crate::verdicts::{assert_only, eventually, verdicts};

fn analyze(input: &Path) -> Result<Value> {
    json(tracer(["analyze"]).arg(input))
}

#[test]
fn dumps_name_the_rank_that_differs_however_they_were_saved() -> Result<()> {
    let mut job = Launch::remembering_ddp(4)?.start()?;
    job.run("import dumps; dumps.write('gloo')")?;
    let healthy = analyze(&job.dir().join("dumps"))?;
    assert_eq!((verdicts(&healthy), healthy["history"].as_array().unwrap().len()), (Vec::new(), 4));
    let texts = job.dir().join("json-dumps");
    fs::remove_dir_all(job.dir().join("dumps"))?;
    fs::remove_dir_all(&texts)?;

    for rank in 0..4 {
        job.send(rank, if rank == 2 { "dist.barrier()" } else { "dist.all_reduce(torch.ones(5))" })?;
    }
    eventually(&job, &["--no-probes"])?;
    let pickles = job.dump()?;
    let is_written = |rank| fs::read(texts.join(format!("rank{rank}.json"))).is_ok_and(|text| text.ends_with(b"}"));
    wait_for("the dumps in JSON", || Ok((0..4).all(is_written).then_some(())))?;
    for folder in [&pickles, &texts] {
        let report = analyze(folder)?;
        assert_only(&report, "mismatch", &[2]);
        let summary = report["findings"][0]["summary"].as_str().unwrap();
        assert!(summary.contains("barrier") && summary.contains("allreduce"), "{summary}");
    }
    let trace = export(&[&pickles], &job.dir().join("out.json"))?;
    assert_eq!(trace.spans(|span| span.cat == "history" && span.arg("state") != "completed").len(), 4);

    Command::new("gzip").arg(pickles.join("trace_rank_0")).read()?;
    let text = fs::read(texts.join("rank1.json"))?;
    fs::remove_file(pickles.join("trace_rank_1"))?;
    fs::write(pickles.join("node7_rank1.json"), ["\u{feff}".as_bytes(), &text, b"\r\n"].concat())?;
    assert_only(&analyze(&pickles)?, "mismatch", &[2]);

    // A rank is killed as it writes.
    let last = pickles.join("trace_rank_3");
    let whole = fs::read(&last)?;
    fs::write(&last, &whole[..whole.len() / 2])?;
    let report = analyze(&pickles)?;
    // Two that agree are no majority of four.
    assert_only(&report, "mismatch", &[]);
    assert_eq!(report["findings"][0]["absent_ranks"], serde_json::json!([3]));
    assert!(report["caveats"].to_string().contains("trace_rank_3"), "{}", report["caveats"]);
    assert!(expect_failure(tracer(["analyze"]).arg(&last), 1)?.contains("Copy it again"));

    let unnumbered = job.dir().join("dump.json");
    fs::write(&unnumbered, text)?;
    assert!(expect_failure(tracer(["analyze"]).arg(&unnumbered), 1)?.contains("End the name with the rank"));
    Ok(())
}

#[test]
fn a_pickle_is_never_run_and_never_ends_the_reader() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let witness = folder.path().join("ran");
    let start = b"\x80\x02}(X\x07\0\0\0versionX\x03\0\0\x002.9X\x07\0\0\0entries";
    let command = format!("cos\nsystem\n(S'touch {}'\ntR", witness.display());
    let nested = ["]".repeat(200_000), "a".repeat(199_999)].concat();
    // Each list holds the one before it twice, so that copying them out would take 2^60 steps.
    let mut doubled = b"]q\0".to_vec();
    for level in 0..60 {
        doubled.extend([b'0', b']', b'(', b'h', level, b'h', level, b'e', b'q', level + 1]);
    }
    for entries in [command.as_bytes(), nested.as_bytes(), &doubled] {
        let path = folder.path().join("trace_rank_0");
        fs::write(&path, [start, entries, b"u."].concat())?;
        let error = expect_failure(tracer(["analyze"]).arg(&path), 1)?;
        assert!(error.contains("cannot be read as a Flight Recorder dump"), "{error}");
    }
    assert!(!witness.exists());
    Ok(())
}

/// The entries have the shape that PyTorch 2.16 gives the forms that take a list.
#[test]
fn ranks_may_gather_and_scatter_tensors_of_uneven_sizes() -> Result<()> {
    let findings = |lists: [[u64; 2]; 2]| -> Result<Vec<Value>> {
        let folder = tracer_tests::scratch("dumps")?;
        for (rank, list) in lists.into_iter().enumerate() {
            let own = vec![[list[rank]]];
            let all = list.map(|size| [size]).to_vec();
            let entry = |id: u64, name: &str, inputs: &[[u64; 1]], outputs: &[[u64; 1]]| {
                serde_json::json!({
                    "record_id": id, "pg_id": 0, "process_group": ["0", "default_pg"], "collective_seq_id": id + 1,
                    "p2p_seq_id": 0, "op_id": id, "profiling_name": name, "input_sizes": inputs, "output_sizes": outputs,
                    "time_created_ns": 1_790_000_000_000_000_000u64, "retired": true,
                    "time_discovered_completed_ns": 1_790_000_000_001_000_000u64,
                })
            };
            let entries = [entry(0, "nccl2:all_gather", &own, &all), entry(1, "nccl2:reduce_scatter", &all, &own)];
            let dump = serde_json::json!({"pg_config": {"0": {"ranks": "[0, 1]"}}, "entries": entries});
            fs::write(folder.path().join(format!("rank{rank}.json")), dump.to_string())?;
        }
        let report = analyze(folder.path())?;
        Ok(report["findings"].as_array().unwrap().iter().map(|finding| finding["kind"].clone()).collect())
    };
    assert!(findings([[3, 5], [3, 5]])?.is_empty());
    assert_eq!(findings([[3, 5], [3, 6]])?, ["mismatch"]);
    Ok(())
}
