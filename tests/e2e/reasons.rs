//! Why a rank is slow, from samples of its stacks: on each Python, in traces, in text and on the page.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_tests::assets::{self, NCCL_NEWEST};
use tracer_tests::command::CommandExt;
use tracer_tests::job::{Job, Launch};
use tracer_tests::perfetto::{self, browser};
use tracer_tests::planted;
use tracer_tests::process::wait_for;
use tracer_tests::tracer::{Capture, attach, json, pid_list, tracer};

use crate::verdicts::assert_only;

const PYTHONS: [&str; 6] = ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"];

/// Records the job for a while, with this fault in each step of rank 1.
fn record(job: &mut Job, fault: &str, options: &[&str]) -> Result<Capture> {
    job.send_all(&format!("repeat(planted.in_each(step, {fault}, 1))"))?;
    let mut capture = Capture::start(attach(&job.pids()).args(["--duration=2500ms"]).args(options))?;
    capture.wait()?;
    Ok(capture)
}

fn culprit(capture: &Capture) -> Result<Value> {
    let report = json(tracer(["analyze"]).arg(capture.path("trace.trec")))?;
    assert_only(&report, "straggler", &[1]);
    Ok(report["findings"][0]["culprits"][0].clone())
}

#[test]
fn the_slow_line_and_garbage_collection_are_named_on_every_python() -> Result<()> {
    let mut pythons = Vec::new();
    for version in PYTHONS {
        pythons.push(assets::conda(&[&format!("python={version}")])?.join("bin/python"));
    }
    // Debian's has no symbols.
    assets::system(&["python3"])?;
    pythons.push("/usr/bin/python3".into());
    for python in pythons {
        let launch = Launch::bare(&python, 2)?;
        let slow = culprit(&record(&mut launch.start()?, "planted.log_metrics", &[])?)?;
        let place = format!("log_metrics ({})", planted::line("planted.py", "is slow"));
        assert_eq!((&slow["reason"], &slow["where"]), (&json!("code"), &json!(place)), "{}", python.display());

        let mut job = launch.start()?;
        job.run("planted.make_garbage()")?;
        let collecting = culprit(&record(&mut job, "planted.collect", &[])?)?;
        assert_eq!(collecting["reason"], "gc", "{}: {collecting}", python.display());
    }
    Ok(())
}

#[test]
fn collections_are_spans_and_perfetto_draws_the_samples_as_a_flame_chart() -> Result<()> {
    let mut job = Launch::bare(&assets::pytorch()?.join("bin/python"), 2)?.start()?;
    job.run("planted.make_garbage()")?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run("repeat(step, 40)")?;
    job.send(1, "repeat(planted.collect, 10)")?;
    let collecting_micros = job.wait(1)?.wall_ns as f64 / 1e3;
    job.run("repeat(step, 5)")?;
    let trace = capture.stop()?;

    let collections = trace.named("Garbage collection");
    assert!(collections.iter().all(|span| span.pid == job.pids()[1] && span.cat == "gc"));
    let micros: f64 = collections.iter().map(|span| span.dur).sum();
    assert!((micros / collecting_micros - 1.0).abs() < 0.2, "{micros} µs of {collecting_micros}");

    let binary = capture.path("trace.pftrace");
    tracer(["export", "-o"]).arg(&binary).arg(capture.path("trace.trec")).read()?;
    let callers = "select distinct parent.name from slice join slice parent on slice.parent_id = parent.id \
                   where slice.name like 'collect (%'";
    let side_lanes = "select name from thread where name like 'samples%lane%' union select name from track where name like 'samples%lane%'";
    for answers in perfetto::query(&[&capture.path("trace.json"), &binary], &[perfetto::PROBLEMS, side_lanes, callers])?
    {
        assert!(answers[0].is_empty() && answers[1].is_empty(), "{answers:?}");
        assert!(matches!(&answers[2][..], [only] if only[0].starts_with("repeat (script.py:")), "{answers:?}");
    }
    Ok(())
}

#[test]
fn a_process_that_cannot_be_sampled_costs_a_note_and_nothing_else() -> Result<()> {
    // It passes for an interpreter, and has nothing that one has.
    let impostor =
        assets::Compile::new("libpython3.99.so").source("workloads/plugged.c").arg("-Dplugged=Py_Initialize").shared();
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.preloading(&impostor.build()?).start()?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run_each(|rank| format!("repeat times=30; sleep ms={}; allreduce; sync", 10 + 60 * rank))?;
    assert_eq!(capture.stop()?.collectives(job.pids()[1]).len(), 30);
    let report = json(tracer(["analyze"]).arg(capture.path("trace.trec")))?;
    assert_only(&report, "straggler", &[1]);
    let note = format!("the Python stacks of process {} cannot be sampled", job.pids()[1]);
    assert_eq!(report["caveats"].to_string().matches(&note).count(), 1, "{}", report["caveats"]);
    job.finish()
}

#[test]
fn without_samples_no_line_is_named_and_the_lost_time_is_still_given() -> Result<()> {
    let mut job = Launch::bare(&assets::pytorch()?.join("bin/python"), 2)?.start()?;
    let capture = record(&mut job, "lambda: time.sleep(0.06)", &["--no-stack-samples"])?;
    assert!(culprit(&capture)?["reason"].is_null());
    let lost = &json(tracer(["analyze"]).arg(capture.path("trace.trec")))?["lost_time"];
    // Each step has 20 ms of work beside the 60 that are lost.
    assert!(lost["by_rank"][0]["rank"] == 1 && (0.6..0.85).contains(&lost["share"].as_f64().unwrap()), "{lost}");
    Ok(())
}

#[test]
fn the_page_has_the_job_the_lost_time_and_the_culprits_lines_beside_its_peers() -> Result<()> {
    let mut job = Launch::ddp(2)?.env("TRACER_JOB", "<b>nightly").start()?;
    job.send_all("import planted; repeat(planted.in_each(step, planted.log_metrics, 1))")?;
    let mut capture = Capture::start(attach(&job.pids()).arg("--duration=3s"))?;
    capture.wait()?;
    let line = format!("log_metrics ({})", planted::line("planted.py", "is slow"));
    assert_starts_with_the_verdict(
        &capture.process.stdout(),
        &["STRAGGLER", "rank 1, host", &line, "since 20", "Next: "],
    );
    let sections = [
        "<b>nightly: straggler",
        "Duration",
        "rank 1 against its peers",
        &line,
        "Lost time",
        "Steps of rank 1",
        "Steps of rank 0",
    ];
    assert_page_has(&capture.path("trace.trec"), &sections)
}

#[test]
fn a_stuck_loader_under_the_trainer_is_a_short_text_that_reaches_the_users_script() -> Result<()> {
    let mut job = Launch::trainer(2)?.start()?;
    job.send(0, "train()")?;
    job.send(1, "Plant.is_shard_stuck = True; train()")?;
    wait_for("the shard", || Ok(job.dir().join("shard").exists().then_some(())))?;
    std::thread::sleep(Duration::from_secs(1));
    let recording = job.dir().join("hang.trec");
    let text = tracer(["snapshot", "--pid", &pid_list(&job.pids()), "-o"]).arg(&recording).read()?;
    let line = planted::line("trainer.py", "blocks here");
    let place = format!("{line} in Samples.__getitem__");
    assert_starts_with_the_verdict(&text, &["HANG", "rank 1, host", "DataLoader worker", &place, "since 20", "Next: "]);
    assert!(text.lines().count() <= 50, "{text}");
    // Both ranks' stacks have it, and so has the worker's.
    assert!(text.matches(&format!("{})", planted::line("trainer.py", "trains"))).count() >= 3, "{text}");
    assert!(text.contains("frames of transformers") && text.contains("Left out: 1 worker"), "{text}");

    let verbose = tracer(["analyze", "--verbose"]).arg(&recording).read()?;
    assert!(
        verbose.contains("transformers/trainer.py:")
            && verbose.contains("_worker_loop")
            && !verbose.contains("Left out")
    );
    assert_page_has(&recording, &["Who waits for whom", "collective #", &place])
}

#[track_caller]
fn assert_starts_with_the_verdict(text: &str, words: &[&str]) {
    let start = text.lines().take(10).collect::<Vec<_>>().join("\n");
    assert!(words.iter().all(|word| start.contains(word)), "{words:?} are not all in the first ten lines of\n{text}");
}

fn assert_page_has(recording: &Path, words: &[&str]) -> Result<()> {
    let page = recording.with_extension("html");
    tracer(["analyze", "--html"]).args([&page, recording]).read()?;
    let shown = browser(|command| command.arg("document").arg(&page))?;
    let text = shown["text"].as_str().unwrap();
    assert_eq!(shown["events"], json!([]));
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in\n{text}");
    Ok(())
}
