use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_tests::report::{analyze, assert_near, collective, column};
use tracer_tests::tracer::{export, json, tracer};

use crate::gunzip;

fn events(trace: &Value, is_wanted: impl Fn(&str, &str) -> bool) -> Vec<&Value> {
    let text = |event: &Value, key| event[key].as_str().unwrap_or_default().to_owned();
    let all = trace["traceEvents"].as_array().unwrap().iter();
    all.filter(|event| is_wanted(&text(event, "cat"), &text(event, "name"))).collect()
}

pub fn every_nccl_kernel_gets_its_bandwidth(path: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let original = gunzip(path)?;
    let trace = export(&[path], &folder.path().join("out.json.gz"))?;
    assert_eq!(trace.events.len(), events(&original, |_, _| true).len());
    let kernels = trace.spans(|span| span.cat == "kernel" && span.name.starts_with("nccl"));
    assert_eq!(kernels.len(), 21);
    for kernel in kernels {
        let size = if kernel.arg("dtype") == "Long" { 8.0 } else { 4.0 };
        let bytes = kernel.arg("In msg nelems").as_f64().unwrap() * size;
        // With two ranks the factor is 1 for an allreduce as for a broadcast.
        for key in ["algbw_gbps", "busbw_gbps"] {
            assert_near(kernel.arg(key), bytes / kernel.dur / 1e3, 1e-9);
        }
    }

    let report = analyze(path)?;
    assert!(collective(&report, "allreduce")["calls"] == 15 && collective(&report, "broadcast")["calls"] == 6);
    // The job's author has marked its backward passes by hand. DDP's copying of its buckets is within those marks too.
    let passes = events(&original, |category, name| category == "user_annotation" && name == "## backward ##");
    assert_eq!(column(&report, "backward_ms").len(), 3);
    let start = |event: &Value| event["ts"].as_f64().unwrap();
    let end = |event: &Value| start(event) + event["dur"].as_f64().unwrap();
    for (step, pass) in passes.iter().enumerate() {
        let mut nodes = events(&original, |_, name| name.starts_with("autograd::engine::evaluate_function"));
        nodes.retain(|node| (start(pass)..end(pass)).contains(&start(node)));
        let first = nodes.iter().map(|node| start(node)).fold(f64::MAX, f64::min);
        let last = nodes.iter().map(|node| end(node)).fold(f64::MIN, f64::max);
        assert_near(&report["steps"][step]["backward_ms"], (last - first) / 1e3, 0.001);
    }
    Ok(())
}

pub fn a_trace_that_is_cut_anywhere_yields_only_its_own_events(path: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let spans = |path: &Path| -> Result<BTreeSet<String>> {
        let trace = export(&[path], &folder.path().join("out.json"))?;
        let span = |it: &&tracer_tests::trace::Event| format!("{} {:?}", it.name, trace.unix_nanos(it));
        Ok(trace.spans(|_| true).iter().map(span).collect())
    };
    let all = spans(path)?;
    let archive = fs::read(path)?;
    let mut text = Vec::new();
    flate2::read::GzDecoder::new(&archive[..]).read_to_end(&mut text)?;
    for bytes in [archive, text] {
        let mut before = 0;
        for fifths in 1..5 {
            fs::write(folder.path().join("cut"), &bytes[..bytes.len() * fifths / 5])?;
            let read = spans(&folder.path().join("cut"))?;
            assert!(read.is_subset(&all) && read.len() > before, "{} after {before}", read.len());
            before = read.len();
        }
    }
    Ok(())
}

pub fn two_optimizers_are_one_step_and_missing_calls_no_mismatch(rank_0: &Path) -> Result<()> {
    let report = analyze(rank_0)?;
    assert_eq!(column(&report, "time_ms").iter().map(|ms| format!("{ms:.1}")).collect::<Vec<_>>(), ["607.3", "622.9"]);
    assert!(column(&report, "backward_ms").iter().all(|&ms| ms > 0.0));

    // Each file is a sample of its rank's events, so the two have different collectives in one place of a step.
    let both = json(tracer(["analyze"]).args([rank_0, &rank_0.with_file_name("two_optimizers_rank1.json.gz")]))?;
    assert_eq!(both["findings"], json!([]));
    assert_ne!(both["checks"]["mismatch"]["state"], "clear");
    Ok(())
}

pub fn gloos_ranges_are_its_collectives(path: &Path) -> Result<()> {
    let original = gunzip(path)?;
    let ranges = events(&original, |_, name| name == "gloo:all_reduce");
    let elements: u64 = ranges.iter().map(|range| range["args"]["Input Dims"][0][0].as_u64().unwrap()).sum();
    let report = analyze(path)?;
    assert_eq!(collective(&report, "allreduce")["calls"], 10);
    assert_eq!(collective(&report, "allreduce")["bytes"], 4 * elements);
    assert!(column(&report, "synchronization_ms")[0] <= column(&report, "time_ms")[0]);
    Ok(())
}

pub fn kernels_with_no_arguments_are_known_by_their_launches(worker_0: &Path) -> Result<()> {
    let workers = worker_0.parent().unwrap();
    let report = analyze(workers)?;
    // Each `SendRecv` kernel was launched inside `nccl:all_to_all`.
    let rows = [collective(&report, "alltoall"), collective(&report, "allreduce")];
    assert_eq!(rows.map(|row| &row["calls"]), [40, 24]);
    assert_eq!(rows.iter().map(|row| row["device_time_us"].as_f64().unwrap()).sum::<f64>().round(), 48_542.0);
    assert_eq!(report["checks"]["mismatch"]["state"], "clear");

    let folder = tempfile::tempdir()?;
    let trace = export(&[workers], &folder.path().join("out.json"))?;
    let mut first = trace.spans(|span| span.cat == "kernel" && span.arg("Collective name") == "alltoall");
    first.sort_by_key(|kernel| trace.unix_nanos(kernel).0);
    let mut devices = BTreeSet::new();
    first.retain(|kernel| devices.insert(kernel.arg("device").as_u64()));
    assert!(first.len() == 8 && first[7].arg("device") == 7, "{first:?}");
    assert_eq!(((trace.unix_nanos(first[7]).0 - trace.unix_nanos(first[0]).0) as f64 / 1e5).round(), 76.0);
    let latest =
        report["ranks"].as_array().unwrap().iter().max_by_key(|rank| rank["lateness_ms"].as_f64().unwrap().to_bits());
    assert_eq!(latest.unwrap()["rank"], 7);
    Ok(())
}

pub fn rccls_kernels_count_and_those_that_say_nothing_get_a_warning(path: &Path) -> Result<()> {
    let report = analyze(path)?;
    let allreduces = collective(&report, "allreduce");
    assert!(allreduces["calls"] == 6 && collective(&report, "broadcast")["calls"] == 6);
    assert_eq!(allreduces["bytes"], 70_137_072);
    assert_near(&allreduces["busbw_gbps"], 2.60, 0.005);
    assert!(report["caveats"].to_string().contains("5 of its 17 NCCL kernels"), "{:#}", report["caveats"]);
    Ok(())
}

pub fn the_format_of_2021_has_steps_and_their_parts(path: &Path) -> Result<()> {
    let report = analyze(path)?;
    let range = |key| {
        let rounded = || column(&report, key).into_iter().map(|ms| ms.round() as u64);
        (rounded().count(), rounded().min().unwrap(), rounded().max().unwrap())
    };
    assert_eq!(range("time_ms"), (6, 164, 181));
    assert_eq!(range("data_wait_ms"), (6, 63, 73));
    assert!(["backward_ms", "optimizer_ms", "compute_ms", "idle_ms"].iter().all(|key| range(key).1 > 0));
    Ok(())
}
