//! Everything after the capture, on large inputs that are made here.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tracer_tests::assets::{NCCL_NEWEST, cache_dir, venv};
use tracer_tests::command::CommandExt;
use tracer_tests::job::Launch;
use tracer_tests::tracer::{Capture, attach, pid_list, tracer};

use super::measure::{median, usage};
use super::table::Table;

/// The system's folder for temporary files may be in memory.
fn scratch() -> Result<tempfile::TempDir> {
    Ok(tempfile::tempdir_in(cache_dir()?)?)
}

fn synthesize(folder: &Path, ranks: u64, collectives: u64) -> Result<PathBuf> {
    let folder = folder.join(format!("{ranks}x{collectives}"));
    tracer(["lab", "synthesize", &format!("--ranks={ranks}"), &format!("--collectives={collectives}")])
        .arg(&folder)
        .read()?;
    Ok(folder)
}

struct Loaded {
    seconds: f64,
    peak_mb: f64,
    items: u64,
    /// The device tasks that have an operator.
    linked: u64,
}

fn load(trace: &Path) -> Result<Loaded> {
    let used = usage(tracer(["lab", "load"]).arg(trace))?;
    let said: Value = serde_json::from_str(&used.stdout)?;
    Ok(Loaded {
        seconds: said["seconds"].as_f64().context("no time")?,
        peak_mb: used.peak_mb,
        items: said["items"].as_u64().context("no items")?,
        linked: said["linked"].as_u64().context("no links")?,
    })
}

pub fn export(table: &mut Table) -> Result<()> {
    for millions in [2, 20] {
        let folder = scratch()?;
        // A collective and its launch are two spans.
        let (input, output) =
            (synthesize(folder.path(), 8, millions * 1_000_000 / 16)?, folder.path().join("out.json"));
        let used = usage(tracer(["export", "-o"]).args([&output, &input]))?;
        table.row(format!("{millions} million spans: peak memory"), used.peak_mb, "MB").at_most(256.0);
        table
            .row(format!("{millions} million spans: to JSON"), millions as f64 / used.seconds, "million a second")
            .at_least(1.0);
        if millions == 2 {
            usage(tracer(["export", "-o"]).args([&output.with_extension("pftrace"), &input]))?;
            let sizes = (fs::metadata(output.with_extension("pftrace"))?.len(), fs::metadata(&output)?.len());
            table.row(".pftrace against JSON", sizes.0 as f64 / sizes.1 as f64, "times").at_most(0.2);
        }
    }
    Ok(())
}

pub fn analyze(table: &mut Table) -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 4)?.start()?;
    job.run("allreduce; sync")?;
    (0..3).try_for_each(|rank| job.send(rank, "allreduce; sync"))?;
    let seconds = median(3, || {
        let used = usage(&mut tracer(["snapshot", "--pid", &pid_list(&job.pids())]))?;
        ensure!(used.stdout.contains("Rank 3 has not entered"), "{}", used.stdout);
        Ok(used.seconds)
    })?;
    table.row("a verdict on 4 ranks that are hung", seconds, "s").at_most(2.0);
    drop(job);

    let (folder, mut times) = (scratch()?, Vec::new());
    for ranks in [128, 1024] {
        let used = usage(tracer(["analyze"]).arg(synthesize(folder.path(), ranks, 10_000)?))?;
        ensure!(used.stdout.contains(&format!("Rank {} came late", ranks - 1)), "{}", used.stdout);
        table.row(format!("{ranks} ranks of 10,000 collectives"), used.seconds, "s").at_most(10.0);
        table.row(format!("{ranks} ranks: peak memory"), used.peak_mb, "MB").at_most(256.0);
        times.push(used.seconds);
    }
    table.row("eight times the ranks take", times[1] / times[0], "times as long");
    Ok(())
}

/// A real profile of 200 DDP steps, with its events repeated to the size of a usual trace, and of ten.
pub fn kineto(table: &mut Table) -> Result<()> {
    const USUAL_BYTES: usize = 50_000_000;
    let (mut job, folder) = (Launch::ddp(1)?.start()?, scratch()?);
    let mut capture = Capture::start(attach(&job.pids()).args(["-o", "x.trec"]))?;
    job.run("profiled('p', lambda: repeat(step, 200))")?;
    capture.interrupt()?;
    let text = fs::read_to_string(job.dir().join("p0.json"))?;
    let (head, rest) =
        text.split_at(text.find("\"traceEvents\": [").context("no events")? + "\"traceEvents\": [".len());
    let (events, tail) = rest.split_at(rest.rfind(']').context("no end")?);
    let grow = |name: &str, bytes: usize| -> Result<PathBuf> {
        let (path, copies) = (folder.path().join(name), bytes / events.len());
        let mut file = BufWriter::new(File::create(&path)?);
        [head]
            .into_iter()
            .chain([events, ","].repeat(copies))
            .chain([events, tail])
            .try_for_each(|part| file.write_all(part.as_bytes()))?;
        Ok(path)
    };
    let (usual, large) = (grow("usual.json", USUAL_BYTES)?, grow("large.json", 10 * USUAL_BYTES)?);
    let python = venv(&[])?.join("bin/python");
    let script =
        "import json, sys, time; start = time.time(); kept = json.load(open(sys.argv[1])); print(time.time() - start)";
    let theirs = median(5, || Ok(Command::new(&python).args(["-c", script]).arg(&usual).read()?.trim().parse()?))?;
    let spans = events.matches("\"ph\": \"X\"").count() * (USUAL_BYTES / events.len() + 1);
    let ours = median(5, || {
        let loaded = load(&usual)?;
        ensure!(spans > 0 && loaded.items >= spans as u64, "only {} of {spans} spans were read", loaded.items);
        Ok(loaded.seconds)
    })?;
    table
        .row("a Kineto trace of 50 MB, against json.load", theirs / ours, "times as fast")
        .at_least(5.0)
        .note(format!("{ours:.2} s"));
    let merged = usage(tracer(["export", "-o"]).args([
        folder.path().join("merged.json"),
        capture.path("x.trec"),
        large.clone(),
    ]))?;
    table
        .row("merging one of 500 MB: peak memory", merged.peak_mb, "MB")
        .at_most(256.0)
        .note(format!("{:.1} s", merged.seconds));
    table.row("analysing it: peak memory", usage(tracer(["analyze"]).arg(large))?.peak_mb, "MB").at_most(256.0);
    Ok(())
}

pub fn correlate(table: &mut Table) -> Result<()> {
    let mut times = Vec::new();
    for millions in [1, 10] {
        let folder = scratch()?;
        let path = folder.path().join("trace_view.json");
        write_trace_view(&path, millions * 1_000_000)?;
        let loaded = load(&path)?;
        ensure!(loaded.linked == millions * 1_000_000, "only {} tasks have their operator", loaded.linked);
        table
            .row(format!("{millions} million device tasks"), loaded.linked as f64 / loaded.seconds, "a second")
            .at_least(250e3)
            .note(format!("{:.1} s, and {:.0} MB at most", loaded.seconds, loaded.peak_mb));
        times.push(loaded.seconds);
    }
    table.row("ten times the tasks take", times[1] / times[0], "times as long").at_most(15.0);
    Ok(())
}

/// Each task has its operator, its enqueue and dequeue, and the two ends of its flow.
fn write_trace_view(path: &Path, tasks: u64) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    write!(file, r#"[{{"ph":"M","name":"process_name","pid":2,"args":{{"name":"Ascend Hardware"}}}}"#)?;
    for (task, ts) in (0..tasks).map(|task| (task, 1_000_000 + task * 20)) {
        let number = format!(r#""args":{{"correlation_id":{task}}}"#);
        write!(file, r#",{{"ph":"X","name":"aten::mm","cat":"cpu_op","pid":1,"tid":1,"ts":{ts},"dur":9}}"#)?;
        write!(file, r#",{{"ph":"X","name":"Enqueue","cat":"enqueue","pid":1,"tid":1,"ts":{ts}.5,"dur":2,{number}}}"#)?;
        write!(
            file,
            r#",{{"ph":"X","name":"Dequeue@mm","cat":"dequeue","pid":1,"tid":2,"ts":{},"dur":4,{number}}}"#,
            ts + 5
        )?;
        write!(file, r#",{{"ph":"s","cat":"HostToDevice","id":"{task}","pid":3,"tid":2,"ts":{}}}"#, ts + 6)?;
        write!(file, r#",{{"ph":"f","cat":"HostToDevice","id":"{task}","pid":2,"tid":7,"ts":{}}}"#, ts + 15)?;
        write!(file, r#",{{"ph":"X","name":"mm","pid":2,"tid":7,"ts":{},"dur":3}}"#, ts + 15)?;
    }
    write!(file, "]")?;
    Ok(file.flush()?)
}
