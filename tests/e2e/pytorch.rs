//! Real PyTorch: DDP over gloo, with `torch.profiler` as the answer key.

use std::fs;

use anyhow::Result;
use serde_json::Value;
use tracer_tests::command::CommandExt;
use tracer_tests::job::Launch;
use tracer_tests::perfetto;
use tracer_tests::trace::{Event, Trace};
use tracer_tests::tracer::{Capture, attach, export, json, tracer};

fn names(spans: &[&Event]) -> Vec<String> {
    spans.iter().map(|span| span.name.clone()).collect()
}

#[test]
fn steps_ranges_and_gloo_collectives_need_no_profiler() -> Result<()> {
    let mut job = Launch::ddp(2)?.start()?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run(r#"repeat(step, 5); step(name='a "b"\x01\n</script>'); collectives()"#)?;
    let trace = capture.stop()?;
    for (rank, pid) in job.pids().into_iter().enumerate() {
        let ranges = names(&trace.spans(|span| span.cat == "user_annotation" && span.pid == pid));
        let step = [
            "my_step",
            "Optimizer.zero_grad#SGD.zero_grad",
            "DistributedDataParallel.forward",
            "backward",
            "Optimizer.step#SGD.step",
        ];
        assert_eq!(
            (&ranges[..25], &*ranges[25]),
            (&step.repeat(5).iter().map(|&it| it.to_owned()).collect::<Vec<_>>()[..], "a \"b\"\x01\n</script>")
        );
        let calls = trace.collectives(pid);
        let shown = calls.iter().map(|it| {
            format!("{} {} {} {}", it.name, it.arg("In msg nelems"), it.arg("Out msg nelems"), it.arg("dtype"))
        });
        let transfer = [r#"gloo_send 7 null "Float""#, r#"gloo_recv null 7 "Float""#][rank];
        let rest =
            [r#"gloo_broadcast 5 5 "Long""#, r#"gloo_allgather 3 6 "Float""#, "gloo_barrier null null null", transfer];
        // One bucket holds the 16 × 16 weights and the 16 biases.
        assert_eq!(shown.collect::<Vec<_>>(), [&[r#"gloo_allreduce 272 272 "Float""#; 6][..], &rest].concat());
        assert!(
            calls.iter().all(|it| it.arg("Rank") == rank && it.arg("Group size") == 2) && calls[6].arg("Root") == 1
        );
        assert!(calls[..6].iter().all(|it| {
            trace.owner(it.arg("External id")).is_some_and(|range| range.name == "backward" && range.contains(it))
        }));
    }
    let seqs = |pid| {
        trace
            .collectives(pid)
            .iter()
            .map(|it| (it.arg("Seq").clone(), it.arg("Communicator").clone()))
            .collect::<Vec<_>>()
    };
    assert!(seqs(job.pids()[0]) == seqs(job.pids()[1]) && seqs(job.pids()[0])[0].0.is_u64());
    let steps = &json(tracer(["analyze"]).arg(capture.path("trace.trec")))?["steps"];
    assert!(steps.as_array().unwrap().len() == 5 && steps[0]["backward_ms"].as_f64() > Some(0.0), "{steps}");

    let mut counted = Capture::start(attach(&job.pids()).arg("--steps=3"))?;
    job.run("repeat(step, 10)")?;
    counted.wait()?;
    let trace = Trace::read(counted.path("trace.json"))?;
    assert!(
        ["Optimizer.step#SGD.step", "backward", "gloo_allreduce"].iter().all(|name| trace.named(name).len() == 2 * 3)
    );
    Ok(())
}

#[test]
fn the_profilers_windows_are_followed_and_its_trace_is_merged_whole() -> Result<()> {
    let mut job = Launch::ddp(2)?.start()?;
    let mut capture = Capture::start(attach(&job.pids()).arg("--follow-profiler"))?;
    job.run("step(); profiled('a', lambda: repeat(step, 2)); step(); step(); profiled('b', lambda: repeat(step, 3)); step()")?;
    capture.interrupt()?;
    for (window, steps) in [(0, 2), (1, 3)] {
        assert_eq!(
            Trace::read(capture.path(&format!("trace_{window}.json")))?.named("gloo_allreduce").len(),
            2 * steps
        );
    }
    let (recording, profile, output) =
        (capture.path("trace.trec"), job.dir().join("b0.json"), capture.path("merged.json"));
    let merged = export(&[&recording, &profile], &output)?;
    let read = |path| -> Result<Value> { Ok(serde_json::from_slice(&fs::read(path)?)?) };
    let (before, after) = (read(&profile)?, read(&output)?);
    for (key, value) in before.as_object().unwrap() {
        match value.as_array().filter(|_| key == "traceEvents") {
            Some(events) => {
                for event in events {
                    // The processes are named and ordered by rank instead.
                    let is_label = event["name"] == "process_name" || event["name"] == "process_sort_index";
                    assert!(is_label || after[key].as_array().unwrap().contains(event), "{event}");
                }
            }
            None => assert_eq!(&after[key], value),
        }
    }
    let label = merged.events.iter().find(|event| event.name == "process_name" && event.pid == job.pids()[0]);
    assert!(label.unwrap().arg("name").as_str().unwrap().starts_with("rank 0"));
    let own = |name: &str| merged.spans(|span| span.name == name && span.pid == job.pids()[0]);
    assert_eq!((own("my_step").len(), own("gloo_allreduce").len()), (2 + 3, 2 + 3));
    assert!(
        own("c10d::allreduce_").iter().zip(&own("gloo_allreduce")[2..]).all(|(theirs, ours)| theirs.contains(ours))
    );
    let starts: Vec<_> = merged.events.iter().filter(|it| it.ph == "s").map(|it| it.id.as_u64()).collect();
    assert_eq!(starts.iter().collect::<std::collections::BTreeSet<_>>().len(), starts.len());
    let problems = perfetto::query(&[&profile, &output], &[perfetto::PROBLEMS])?;
    assert_eq!(problems[1], problems[0]);
    assert!(
        tracer(["export", "-o"]).args([&profile, &recording, &profile]).output()?.status.code() == Some(1)
            && read(&profile)? == before
    );
    Ok(())
}

#[test]
fn operators_agree_with_the_profiler_and_a_caught_error_stays_caught() -> Result<()> {
    let mut job = Launch::ddp(1)?.start()?;
    let mut capture = Capture::start(attach(&job.pids()).args(["--probes=+aten", "--max-overhead=100%"]))?;
    job.run("profiled('a', step); failing()")?;
    let (trace, profile) = (capture.stop()?, Trace::read(job.dir().join("a0.json"))?);
    let theirs = profile.spans(|span| span.name.starts_with("aten::"));
    let ours: Vec<_> = theirs
        .iter()
        .map(|it| trace.owner(it.arg("External id")).unwrap_or_else(|| panic!("{it:?} is missing")))
        .collect();
    assert!(theirs.len() > 50 && names(&ours) == names(&theirs) && ours.is_sorted_by(|a, b| a.ts <= b.ts));
    for (outer, inner) in (0..ours.len()).flat_map(|outer| (outer + 1..ours.len()).map(move |inner| (outer, inner))) {
        assert_eq!(
            ours[outer].contains(ours[inner]),
            theirs[outer].contains(theirs[inner]),
            "{:?} and {:?}",
            ours[outer],
            ours[inner]
        );
    }
    let failed = *trace.named("aten::mm").last().unwrap();
    assert!(failed.arg("unwound") == true && trace.named("aten::relu").last().unwrap().ts >= failed.end() - 0.001);

    let mut slow =
        Capture::start(attach(&job.pids()).arg("--operators=mm").env("TRACER_ATTACH", "perf").args(["--probes=aten"]))?;
    job.run("step()")?;
    assert_eq!(names(&slow.stop()?.of_category("cpu_op")), ["aten::mm"]);
    let refused = tracer_tests::tracer::expect_failure(
        attach(&job.pids()).arg("--operators=*").env("TRACER_ATTACH", "perf").current_dir(job.dir()),
        1,
    )?;
    assert!(refused.contains("Narrow --function or --operators"));
    Ok(())
}

#[test]
fn a_loaders_worker_that_blocks_on_a_fifo_is_named_with_its_file_and_line() -> Result<()> {
    let mut job = Launch::ddp(3)?.start()?;
    let fifo = job.dir().join("shard-7");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU)?;
    for rank in 0..3 {
        job.send(rank, &if rank == 1 { format!("epoch({fifo:?})") } else { "epoch()".into() })?;
    }
    let source = fs::read_to_string(tracer_tests::repository().join("tests/workloads/ddp.py"))?;
    let line = source.lines().position(|line| line.contains("# blocks here")).unwrap() + 1;
    for option in ["--interval=1s", "--no-probes"] {
        let finding = crate::verdicts::eventually(&job, &[option])?;
        let (culprits, place) =
            (finding["culprits"].as_array().unwrap(), finding["culprits"][0]["where"].as_str().unwrap());
        assert!(
            finding["kind"] == "hang"
                && culprits.len() == 1
                && culprits[0]["rank"] == 1
                && finding["waiting_ranks"] == serde_json::json!([0, 2]),
            "{finding}"
        );
        assert!(
            place.starts_with("DataLoader worker ")
                && place.ends_with(&format!("in openat({}), ddp.py:{line}", fifo.display())),
            "{place}"
        );
    }
    Ok(())
}

#[test]
fn a_rank_that_writes_over_its_environment_keeps_its_job() -> Result<()> {
    let mut job = Launch::ddp(2)?.env("TRACER_JOB", "titled").start()?;
    let mut capture = Capture::start(attach(&job.pids()).args(["-o", "x.trec"]))?;
    // As setproctitle does. A library that is loaded makes the tracer read the process again.
    let wipe = "import ctypes; start, end = map(int, open('/proc/self/stat').read().split()[49:51]); \
                ctypes.memset(start, 0, end - start); open('/proc/self/comm', 'w').write('titled'); \
                import sqlite3, time; time.sleep(1)";
    job.run(&format!("{wipe}; repeat(step, 2)"))?;
    capture.interrupt()?;
    let dump = tracer(["lab", "dump"]).arg(capture.path("x.trec")).read()?;
    let records: Vec<_> = dump.lines().filter(|line| line.contains(r#""record":"process""#)).collect();
    assert!(records.iter().any(|line| line.contains(r#""name":"titled""#)), "{records:#?}");
    assert!(records.iter().all(|it| it.contains(r#""RANK":"#) && it.contains(r#""job":"titled""#)), "{records:#?}");
    Ok(())
}

#[test]
fn a_launcher_that_maps_pytorch_gets_a_warning_and_a_rank_with_helpers_does_not() -> Result<()> {
    let mut job = Launch::ddp(1)?.start()?;
    // It ends when its parent does, and closes the pipe.
    let child = |name: &str, variables: &str| {
        format!("import os, subprocess; {name} = subprocess.Popen('cat', stdin=-1, env=dict(os.environ, {variables}))")
    };
    for (line, is_warned) in [(child("helper", ""), false), (child("other", "RANK='1'"), true)] {
        job.run(&line)?;
        let mut capture = Capture::start(attach(&job.pids()).args(["-o", "x.trec"]))?;
        capture.interrupt()?;
        assert_eq!(
            capture.process.stderr().contains("1 rank that is not traced; for a launcher, add --tree"),
            is_warned
        );
    }
    Ok(())
}
