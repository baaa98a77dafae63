//! Other tools' traces, and what happens to them on the way to a user's disk.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_tests::command::CommandExt;
use tracer_tests::tracer::{expect_failure, export, tracer};

#[test]
fn a_kineto_trace_reads_the_same_with_its_numbers_as_text_or_with_a_point() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let analyze = |number: fn(u64) -> Value, dtype: &str| {
        let args = json!({"Collective name": "allreduce", "Group size": number(4), "dtype": dtype, "In msg nelems": number(900), "Out msg nelems": number(900)});
        let kernel = json!({"ph": "X", "cat": "kernel", "name": "ncclKernel", "pid": number(0), "tid": number(7), "ts": number(5), "dur": number(10), "args": args});
        let trace = json!({"distributedInfo": {"rank": number(3), "world_size": number(4)}, "traceEvents": [kernel]});
        fs::write(folder.path().join("in.json"), trace.to_string())?;
        tracer_tests::tracer::json(tracer(["analyze", "in.json"]).current_dir(&folder))
    };
    let spellings: [fn(u64) -> Value; 3] = [|it| json!(it), |it| json!(it.to_string()), |it| json!(it as f64)];
    for number in spellings {
        let report = analyze(number, "Float")?;
        assert_eq!([&report["ranks"][0]["rank"], &report["collectives"][0]["bytes"]], [3, 3600]);
    }
    assert!(analyze(spellings[0], "Float3")?["caveats"].to_string().contains("Float3"));
    Ok(())
}

#[test]
fn a_late_rank_is_found_from_kineto_traces_alone_whatever_its_clock() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for rank in 0..4 {
        let events = (0..30).flat_map(|step| {
            let (begins, late) = (step * 100_000 + rank * 7_000_000, if rank == 2 { 30_000 } else { 0 });
            let args = json!({"correlation": step, "Collective name": "allreduce", "Group size": 4, "Process Group Name": "0", "dtype": "Float", "In msg nelems": 9, "Out msg nelems": 9});
            [
                json!({"ph": "X", "cat": "user_annotation", "name": format!("ProfilerStep#{step}"), "pid": 50, "tid": 50, "ts": begins, "dur": 99_000}),
                json!({"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 50, "tid": 50, "ts": begins + 10, "dur": 5, "args": {"correlation": step}}),
                json!({"ph": "X", "cat": "kernel", "name": "ncclDevKernel_AllReduce", "pid": 0, "tid": 7, "ts": begins + 50_000 + late, "dur": 31_000 - late, "args": args}),
            ]
        });
        let trace = json!({"schemaVersion": 1, "host_name": format!("n{rank}"), "distributedInfo": {"rank": rank, "world_size": 4}, "traceEvents": events.collect::<Vec<_>>()});
        fs::write(folder.path().join(format!("{rank}.json")), trace.to_string())?;
    }
    let report = tracer_tests::tracer::json(tracer(["analyze"]).arg(folder.path()))?;
    assert_eq!(crate::verdicts::verdicts(&report), [("straggler".to_owned(), vec![2])]);
    Ok(())
}

#[test]
fn a_span_with_no_readable_time_gets_a_warning() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (input, output) = (folder.path().join("input.json"), folder.path().join("out.json"));
    for (ts, dur, warnings) in [("5", "0", 0), ("5", "NaN", 1), ("5", "null", 1), ("\"n/a\"", "2", 1)] {
        let event =
            format!(r#"{{"ph": "X", "cat": "cpu_op", "name": "a", "pid": 1, "tid": 1, "ts": {ts}, "dur": {dur}}}"#);
        for text in [format!("[{event}]"), format!(r#"{{"schemaVersion": 1, "traceEvents": [{event}]}}"#)] {
            fs::write(&input, &text)?;
            let stderr = tracer(["export", "-o"]).args([&output, &input]).output()?.stderr;
            assert_eq!(String::from_utf8(stderr)?.matches("is not a number").count(), warnings, "{text}");
        }
    }
    Ok(())
}

#[test]
fn a_bad_input_gives_its_name_and_the_cause() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let deep = format!(r#"{{"traceEvents": [], "a": {}"#, "[".repeat(100_000));
    let cases: [(&[u8], &str); 9] = [
        (b"", "is empty"),
        (b"\x7fELF....", "it is not JSON"),
        (br#"{"name": "package"}"#, "it has no trace events"),
        (br#"{"traceEvents": [{"ph": "X", "na"#, "is cut short"),
        (br#"{"traceEvents": 7}"#, "`[` was expected"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03\xab", "is cut short"),
        (deep.as_bytes(), "nests more than 128 deep"),
        (b"TREC\x01\0\0\0TRFM", "no whole frame"),
        (b"TREC\x09\0\0\0", "Use a newer tracer"),
    ];
    for (bytes, cause) in cases {
        fs::write(folder.path().join("input.bin"), bytes)?;
        let stderr = expect_failure(tracer(["export", "input.bin", "-o", "out.json"]).current_dir(&folder), 1)?;
        assert!(
            stderr.contains("input.bin") && stderr.contains(cause) && !folder.path().join("out.json").exists(),
            "{stderr}"
        );
    }
    Ok(())
}

#[test]
fn names_with_quotes_control_bytes_or_invalid_utf8_stay_text() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let input = folder.path().join("in.json");
    fs::write(&input, b"{\"traceEvents\": [{\"ph\": \"X\", \"cat\": \"cpu_op\", \"name\": \"a\\\"\x01\xff\", \"pid\": 5, \"tid\": 5, \"ts\": 1, \"dur\": 1, \"args\": {\"x\": NaN}}]}")?;
    assert_eq!(export(&[&input], &folder.path().join("out.json"))?.of_category("cpu_op")[0].name, "a\"\x01\u{fffd}");
    let native = folder.path().join("out.pftrace");
    tracer(["export", "-o"]).args([&native, &input]).read()?;
    assert_eq!(tracer_tests::perfetto::query(&[&native], &["select name from slice"])?[0][0], [["a\"\x01\u{fffd}"]]);
    Ok(())
}
