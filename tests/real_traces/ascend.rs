use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_tests::command::CommandExt;
use tracer_tests::report::{analyze, assert_near, collective};
use tracer_tests::tracer::{export, tracer};

use crate::gunzip;

pub use every_link_of_the_vendors_comes_back as every_link_of_the_vendors_comes_back_at_level_0;
pub use every_link_of_the_vendors_comes_back as every_link_of_the_vendors_comes_back_at_level_1;

fn nanos(event: &Value) -> i64 {
    event["ts"].as_str().unwrap().replace('.', "").parse().unwrap()
}

pub fn every_link_of_the_vendors_comes_back(path: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (input, output) = (folder.path().join("trace_view.json"), folder.path().join("out.json"));
    let Value::Array(events) = gunzip(path)? else { panic!("it is an array") };
    let (links, mut rest): (Vec<_>, Vec<_>) = events.into_iter().partition(|event| event["cat"] == "async_npu");
    fs::write(&input, serde_json::to_vec(&rest)?)?;
    let trace = export(&[&input], &output)?;
    let tasks = trace.spans(|span| span.args.contains_key("stream"));
    let ours: BTreeMap<_, _> = tasks
        .iter()
        .filter_map(|task| Some((trace.unix_nanos(task).0, trace.unix_nanos(trace.owner(task.arg("External id"))?).0)))
        .collect();
    let theirs: Vec<_> =
        links.iter().filter(|link| link["ph"] == "s").map(|link| (link["id"].as_i64().unwrap(), nanos(link))).collect();
    assert_eq!(theirs.len(), 210);
    for (task, operator) in &theirs {
        assert_eq!(ours.get(task), Some(operator), "the task at {task}");
    }
    assert!(tasks.iter().any(|task| task.arg("External id").is_null()));

    // Another order, a byte-order mark, CRLF, and numbers in place of numeric strings.
    let plain = fs::read(&output)?;
    rest.reverse();
    let lines = rest.iter().map(|event| {
        event["ts"].as_str().map_or(event.to_string(), |ts| {
            event.to_string().replace(&format!("\"ts\":\"{ts}\""), &format!("\"ts\":{ts}"))
        })
    });
    fs::write(&input, format!("\u{feff}[\r\n{}\r\n]\r\n", lines.collect::<Vec<_>>().join(",\r\n")))?;
    export(&[&input], &output)?;
    assert!(fs::read(&output)? == plain);
    Ok(())
}

pub fn the_figures_are_those_of_the_vendors_tables(step_table: &Path) -> Result<()> {
    let report = analyze(&step_table.with_file_name("level1_trace_view.json.gz"))?;
    let table = fs::read_to_string(step_table)?;
    let (header, row) = table.split_once('\n').unwrap();
    let vendors: BTreeMap<_, f64> =
        header.trim_end().split(',').zip(row.split(',').map(|cell| cell.trim().parse().unwrap())).collect();
    let columns = [
        ("compute_ms", "Computing"),
        ("exposed_communication_ms", "Communication(Not Overlapped)"),
        ("idle_ms", "Free"),
    ];
    for (key, column) in columns {
        assert_near(&report["steps"][0][key], vendors[column] / 1e3, 0.02);
    }
    assert_near(&report["steps"][0]["time_ms"], (vendors["Stage"] + vendors["Preparing"]) / 1e3, 0.02);

    let communication: Value =
        serde_json::from_slice(&fs::read(step_table.with_file_name("level1_communication.json"))?)?;
    let total = &communication["step50"]["collective"]["Total Op Info"]["Communication Time Info"];
    let allreduces = collective(&report, "allreduce");
    assert_near(&allreduces["device_time_us"], total["Elapse Time(ms)"].as_f64().unwrap() * 1e3, 0.02);
    assert_eq!(allreduces["calls"], 4);
    assert_eq!(allreduces["bytes"], 4 * (4_097_000 + 16_781_312 + 37_752_832 + 2_469_696));
    assert_eq!(report["findings"], json!([]));
    assert_eq!(report["checks"]["host_bound"]["state"], "clear");
    Ok(())
}

pub fn the_clock_reference_is_read_from_start_info(start_info: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let profile = folder.path().join("PROF_1");
    for (name, text) in [
        ("host/start_info", fs::read_to_string(start_info)?),
        ("host/end_info", fs::read_to_string(start_info.with_file_name("end_info"))?),
        (
            "mindstudio_profiler_output/msprof_1.json",
            r#"[{"ph": "X", "name": "a", "pid": 1, "tid": 1, "ts": "5", "dur": 1}]"#.into(),
        ),
    ] {
        fs::create_dir_all(profile.join(name).parent().unwrap())?;
        fs::write(profile.join(name), text)?;
    }
    tracer(["export", "PROF_1", "-o", "out.json", "--diagnostics", "told"]).current_dir(&folder).read()?;
    let log = fs::read_to_string(folder.path().join("told/diagnostics.jsonl"))?;
    let reference: Value = serde_json::from_str(log.lines().find(|line| line.contains("CLOCK_REFERENCE")).unwrap())?;
    let vendors: Value = serde_json::from_slice(&fs::read(start_info)?)?;
    for key in ["collectionTimeBegin", "clockMonotonicRaw"] {
        assert_eq!(reference[key].to_string(), vendors[key].as_str().unwrap());
    }
    Ok(())
}
