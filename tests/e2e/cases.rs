//! The traces of `tests/cases`, as they are and as a user's folder may hold them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;
use tracer_tests::command::CommandExt;
use tracer_tests::report::{analyze, assert_near, collective, column};
use tracer_tests::tracer::{expect_failure, export, tracer};

use crate::verdicts::assert_only;

fn case(name: &str) -> PathBuf {
    tracer_tests::repository().join("tests/cases").join(name)
}

/// A copy of a case in which each file's text has been changed.
fn changed(name: &str, change: impl Fn(&str, String) -> String) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    for entry in fs::read_dir(case(name))? {
        let file = entry?.file_name();
        let text = fs::read_to_string(case(name).join(&file))?;
        fs::write(folder.path().join(&file), change(&file.to_string_lossy(), text))?;
    }
    Ok(folder)
}

/// The same, with only the events that `keep` accepts, which it may change.
fn with_events(name: &str, keep: impl Fn(u64, &mut Value) -> bool) -> Result<TempDir> {
    changed(name, |_, text| {
        let mut trace: Value = serde_json::from_str(&text).unwrap();
        let rank = trace["distributedInfo"]["rank"].as_u64().unwrap();
        trace["traceEvents"].as_array_mut().unwrap().retain_mut(|event| keep(rank, event));
        trace.to_string()
    })
}

#[track_caller]
fn assert_rank_2_is_30_ms_late(report: &Value) {
    assert_only(report, "straggler", &[2]);
    assert_eq!(report["ranks"][2]["late"], 12);
    assert_near(&report["ranks"][2]["lateness_ms"], 12.0 * 30.0, 0.01);
}

#[track_caller]
fn assert_caveat(report: &Value, words: &[&str]) {
    let has_all = |caveat: &Value| words.iter().all(|word| caveat.as_str().unwrap().contains(word));
    assert!(report["caveats"].as_array().unwrap().iter().any(has_all), "{words:?}: {:#}", report["caveats"]);
}

#[test]
fn kernels_with_no_arguments_are_known_by_the_ranges_around_their_launches() -> Result<()> {
    let report = analyze(&case("kineto-without-args"))?;
    let row = collective(&report, "allreduce");
    assert!(row["calls"] == 48 && row["bytes"] == 48_000_000 && row["device_time_us"] == 1_128_000.0, "{row}");
    assert_rank_2_is_30_ms_late(&report);
    Ok(())
}

#[test]
fn each_place_that_names_a_collective_is_enough_by_itself() -> Result<()> {
    for (place, bytes) in
        [("record_param_comms", 48_000_000), ("nccl:all_reduce", 48_000_000), ("the kernel's name", 0)]
    {
        let folder = with_events("kineto-four-ranks", |_, event| {
            if event["cat"] == "kernel" {
                event["args"] = json!({"correlation": event["args"]["correlation"]});
                if bytes > 0 {
                    event["name"] = "void rccl_main_kernel<1>(ncclDevComm*)".into();
                }
            }
            event["name"] == place || event["name"] != "record_param_comms" && event["name"] != "nccl:all_reduce"
        })?;
        let report = analyze(folder.path())?;
        let row = collective(&report, "allreduce");
        assert!(row["calls"] == 48 && row["bytes"] == bytes, "{place}: {row}");
        assert_rank_2_is_30_ms_late(&report);
        assert_eq!(report["caveats"].to_string().contains("record_shapes"), bytes == 0);
    }
    Ok(())
}

#[test]
fn a_trace_of_the_host_alone_has_its_collectives_and_exports_no_new_span() -> Result<()> {
    let folder = with_events("kineto-four-ranks", |_, event| event["cat"] != "kernel")?;
    let report = analyze(folder.path())?;
    let row = collective(&report, "allreduce");
    assert!(row["calls"] == 48 && row["bytes"] == 48_000_000 && row["device_time_us"].is_null(), "{row}");
    assert_eq!(export(&[folder.path()], &folder.path().join("out.json"))?.spans(|_| true).len(), 4 * 12 * 5);
    Ok(())
}

#[test]
fn ranks_are_compared_with_no_seq_and_no_step_marks_also_if_one_began_later() -> Result<()> {
    assert_rank_2_is_30_ms_late(&analyze(&case("kineto-no-schedule"))?);

    let folder =
        with_events("kineto-no-schedule", |rank, event| rank != 1 || event["args"]["correlation"].as_u64() > Some(3))?;
    let report = analyze(folder.path())?;
    assert_only(&report, "straggler", &[2]);
    assert_near(&report["ranks"][2]["lateness_ms"], 9.0 * 30.0, 0.01);
    Ok(())
}

#[test]
fn a_clock_that_is_off_makes_no_rank_late_although_no_trace_names_its_host() -> Result<()> {
    let folder = with_events("kineto-without-args", |rank, event| {
        event["ts"] = json!(event["ts"].as_f64().unwrap() + if rank == 1 { 7e6 } else { 0.0 });
        true
    })?;
    let report = analyze(folder.path())?;
    assert_rank_2_is_30_ms_late(&report);
    assert_eq!(report["ranks"][1]["late"], 0);
    Ok(())
}

#[test]
fn gloos_ranges_are_collectives() -> Result<()> {
    let report = analyze(&case("kineto-gloo"))?;
    let row = collective(&report, "allreduce");
    assert!(row["calls"] == 48 && row["bytes"] == 48_000_000, "{row}");
    assert_rank_2_is_30_ms_late(&report);
    assert_near(&report["findings"][0]["cost"]["ms_a_step"], 30.0, 0.02);
    Ok(())
}

#[test]
fn sizes_that_may_differ_are_no_mismatch_and_those_that_may_not_are_one() -> Result<()> {
    for (name, is_mismatch) in [
        ("all_to_all", false),
        ("reduce_scatter", false),
        ("all_gather", false),
        ("_reduce_scatter_base", true),
        ("allreduce", true),
    ] {
        let folder = with_events("kineto-four-ranks", |rank, event| {
            if event["args"]["Collective name"].is_string() {
                event["args"]["Collective name"] = name.into();
                for key in ["In msg nelems", "Out msg nelems"] {
                    event["args"][key] = json!(if rank == 3 { 7 } else { 1000 });
                }
            }
            true
        })?;
        let report = analyze(folder.path())?;
        assert_eq!(report["checks"]["mismatch"]["state"] == "found", is_mismatch, "{name}: {:#}", report["findings"]);
    }
    Ok(())
}

#[test]
fn steps_hold_with_two_optimizers_and_with_nested_ones_with_or_without_marks() -> Result<()> {
    let unmarked = with_events("kineto-steps", |_, event| !event["name"].to_string().contains("ProfilerStep"))?;
    for (folder, steps) in [(&*case("kineto-steps"), 4), (unmarked.path(), 3)] {
        for (file, backward, optimizer) in [("two-optimizers.json", 50.0, 29.0), ("nested-optimizers.json", 0.0, 25.0)]
        {
            let report = analyze(&folder.join(file))?;
            let columns = ["time_ms", "backward_ms", "optimizer_ms"].map(|key| column(&report, key));
            assert_eq!(columns, [100.0, backward, optimizer].map(|ms| vec![ms; steps]), "{file}");
        }
    }
    Ok(())
}

#[test]
fn a_merged_trace_names_and_orders_its_processes_by_rank() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let output = folder.path().join("out.json");
    export(&[&case("kineto-four-ranks")], &output)?;
    let trace: Value = serde_json::from_slice(&fs::read(output)?)?;
    let labels =
        |name: &'static str| trace["traceEvents"].as_array().unwrap().iter().filter(move |event| event["name"] == name);
    let order: BTreeMap<_, _> =
        labels("process_sort_index").map(|it| (it["pid"].as_u64(), it["args"]["sort_index"].as_u64())).collect();
    let mut names: Vec<_> = labels("process_name").collect();
    names.sort_by_key(|label| order[&label["pid"].as_u64()]);
    let names: Vec<_> = names.iter().map(|label| label["args"]["name"].as_str().unwrap()).collect();
    let expected: Vec<_> =
        (0..4).flat_map(|rank| [format!("rank {rank} (python)"), format!("rank {rank}: GPU {rank}")]).collect();
    assert_eq!(names, expected);
    Ok(())
}

#[test]
fn comms_and_param_come_from_imported_traces_and_say_what_they_leave_out() -> Result<()> {
    let export = |input: &Path, format: &str, file: &str| -> Result<(Vec<Value>, String)> {
        let folder = tempfile::tempdir()?;
        let done = tracer(["export", "--format", format, "-o"]).args([folder.path(), input]).output()?;
        Ok((serde_json::from_slice(&fs::read(folder.path().join(file))?)?, String::from_utf8(done.stderr)?))
    };
    for rank in 0..4 {
        let (records, said) = export(&case("kineto-four-ranks"), "comms", &format!("rank{rank}.json"))?;
        let is_right = |it: &Value| it["comms"] == "ALLREDUCE" && it["in_msg_size"] == 250_000 && it["world_size"] == 4;
        assert!(records.len() == 12 && records.iter().all(is_right) && !said.contains("warning"), "{records:?} {said}");
    }
    let (records, _) = export(&case("kineto-gloo"), "param", "1.json")?;
    assert_eq!(records.iter().filter(|it| it["comms"] == "all_reduce" && it["world_size"] == 4).count(), 12);

    // The other replicas of its stage are not among the inputs.
    let (records, said) = export(&case("pipeline-slow-stage/rank0.json.gz"), "param", "0.json")?;
    assert!(records.is_empty() && said.contains("members are not all known are left out (102)"), "{said}");
    Ok(())
}

#[test]
fn a_badly_written_name_and_a_missing_bracket_cost_a_warning_and_no_event() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (name, spans, warning) in
        [("kineto-quote-in-name", 2, "were repaired"), ("ascend-unclosed-array", 9, "is cut short")]
    {
        let trace = export(&[&case(name)], &folder.path().join("out.json"))?;
        assert_eq!(trace.spans(|_| true).len(), spans);
        assert!(trace.tracer.warnings.iter().any(|said| said.contains(warning)), "{:?}", trace.tracer.warnings);
    }
    assert_eq!(
        export(&[&case("kineto-quote-in-name")], &folder.path().join("out.json"))?.named(r#"{"k": "v"}(1): run"#).len(),
        1
    );
    Ok(())
}

#[test]
fn a_device_that_is_busy_with_a_collective_is_not_host_bound_and_an_idle_one_is() -> Result<()> {
    let report = analyze(&case("ascend-comm-bound"))?;
    let row = collective(&report, "allreduce");
    assert!(row["calls"] == 1 && row["bytes"] == 16_000_000 && row["device_time_us"] == 118_000.0, "{row}");
    assert_eq!(report["findings"], json!([]));
    let step = &report["steps"][0];
    assert_near(
        &json!(step["compute_ms"].as_f64().unwrap() + step["exposed_communication_ms"].as_f64().unwrap()),
        0.98 * 150.0,
        0.005,
    );

    let idle =
        changed("ascend-comm-bound", |_, text| text.replace("\"dur\": 480", "\"dur\": 48").replace("118000", "118"))?;
    assert_eq!(analyze(idle.path())?["findings"][0]["kind"], "host_bound");
    Ok(())
}

#[test]
fn an_ascend_trace_whose_pids_have_become_floats_keeps_its_process() -> Result<()> {
    let floats = changed("ascend-comm-bound", |_, text| {
        let mut events: Vec<Value> = serde_json::from_str(&text).unwrap();
        for event in &mut events {
            event["pid"] = json!(event["pid"].as_f64());
        }
        json!(events).to_string()
    })?;
    assert_eq!(analyze(floats.path())?["ranks"][0]["pid"], 50);
    Ok(())
}

#[test]
fn a_trace_beside_its_own_archive_counts_once() -> Result<()> {
    for (name, calls) in [("kineto-gloo", 48), ("ascend-comm-bound", 1)] {
        let folder = changed(name, |_, text| text)?;
        Command::new("gzip").args(["--keep", "--recursive"]).arg(folder.path()).read()?;
        let report = analyze(folder.path())?;
        assert_eq!(collective(&report, "allreduce")["calls"], calls);
        assert_caveat(&report, &[".json.gz is a copy of", "counts once"]);
    }
    Ok(())
}

#[test]
fn one_bad_rank_costs_a_warning_and_the_others_are_judged() -> Result<()> {
    type Damage = fn(String) -> String;
    let damages: [(Damage, &str); 6] = [
        (|_| String::new(), "is empty"),
        (|_| "<html>Access denied</html>".into(), "it is not JSON"),
        (|text| text[..30].into(), "is cut short"),
        (|text| text[..text.len() * 3 / 4].into(), "whole events are read"),
        (|text| text.repeat(2), "after its first JSON value"),
        (|text| text.replacen("\"ts\"", "\"ts", 1), "left out"),
    ];
    for (damage, warning) in damages {
        let folder =
            changed("kineto-without-args", |name, text| if name == "rank1.json" { damage(text) } else { text })?;
        fs::write(folder.path().join("config.json"), r#"{"lr": 0.1}"#)?;
        let report = analyze(folder.path())?;
        assert_only(&report, "straggler", &[2]);
        assert_caveat(&report, &["rank1.json", warning]);
        assert!(!report["caveats"].to_string().contains("config.json"));
    }
    let all_bad = changed("kineto-gloo", |_, text| text[..30].into())?;
    assert!(expect_failure(tracer(["analyze"]).arg(all_bad.path()), 1)?.contains("rank0.json is cut short"));
    Ok(())
}

#[test]
fn traces_are_found_in_a_folder_of_any_name_and_one_that_is_too_deep_is_named() -> Result<()> {
    let top = tempfile::tempdir()?;
    Command::new("cp").arg("-r").arg(case("kineto-gloo")).arg(top.path().join("session_1")).read()?;
    fs::create_dir_all(top.path().join("deep/".repeat(20)))?;
    let report = analyze(top.path())?;
    assert_only(&report, "straggler", &[2]);
    assert_caveat(&report, &["deep/deep is left out", "name it as an input"]);
    Ok(())
}

#[test]
fn a_culprit_whose_trace_names_no_host_is_shown_without_one() -> Result<()> {
    let text = tracer(["analyze"]).arg(case("kineto-gloo")).read()?;
    assert!(text.contains("  rank 2, pid 102"), "{text}");
    Ok(())
}
