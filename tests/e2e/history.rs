//! The Flight Recorder of real PyTorch over gloo, read from outside.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_tests::assets::system;
use tracer_tests::job::Launch;
use tracer_tests::recorder::{assert_histories_equal_dumps, calls, look};
use tracer_tests::tracer::{Capture, attach, json, tracer};

fn with_ring(ranks: usize, entries: usize) -> Result<Launch> {
    Ok(Launch::ddp(ranks)?.env("TORCH_FR_BUFFER_SIZE", entries.to_string()))
}

#[test]
fn a_wrapped_ring_equals_the_jobs_own_dump_and_gives_earlier_calls_to_the_trace() -> Result<()> {
    let mut job = with_ring(2, 90)?.start()?;
    job.run("varied(40)")?;
    assert_histories_equal_dumps(&mut job, "gloo")?;

    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run("time.sleep(1); dist.all_reduce(torch.ones(77))")?;
    let trace = capture.stop()?;
    let past = trace.spans(|span| span.cat == "history" && span.pid == job.pids()[0]);
    let traced = trace.collectives(job.pids()[0]);
    assert_eq!(traced.len(), 1);
    // On a busy host the first look may come after the new call, which takes the place of the oldest.
    assert!([89, 90].contains(&past.len()), "{} past calls", past.len());
    assert!(past.iter().all(|span| span.arg("history") == true && span.ts < traced[0].ts));
    let last = past.iter().rfind(|span| span.arg("collective") == "allreduce").unwrap();
    assert_eq!((last.arg("input_sizes"), last.arg("input_dtypes")), (&json!([[40, 2]]), &json!(["Double"])));
    // The barrier comes between the two.
    assert_eq!(traced[0].arg("Seq").as_u64(), last.arg("seq").as_u64().map(|seq| seq + 2));
    Ok(())
}

#[test]
fn a_moving_job_gives_no_torn_entry() -> Result<()> {
    let mut job = with_ring(1, 300)?.start()?;
    job.run("repeat(numbered, 300)")?;
    let first = calls(&look(&job)?["processes"][0], "gloo")[0].clone();
    job.send(0, "repeat(numbered)")?;
    let mut seen = 0;
    for _ in 0..8 {
        for call in calls(&look(&job)?["processes"][0], "gloo") {
            let number = call["number"].as_u64().unwrap() - first["number"].as_u64().unwrap() + 1;
            let sizes = [vec![number % 7 + 1], vec![1; number as usize % 13]].concat();
            assert_eq!(call["operation"]["inputs"], json!([{"sizes": sizes, "dtype": "Float"}]), "{call}");
            assert_eq!(call["seq"].as_u64(), first["seq"].as_u64().map(|seq| seq + number - 1), "{call}");
            seen += 1;
        }
    }
    assert!(seen >= 300, "only {seen} calls were read");
    Ok(())
}

#[test]
fn changed_memory_is_unread_and_gives_no_entry() -> Result<()> {
    system(&["binutils"])?;
    let mut job = with_ring(1, 50)?.start()?;
    job.run("repeat(numbered, 70); import tamper")?;
    let intact = calls(&look(&job)?["processes"][0], "gloo");
    assert_eq!(intact.len(), 50);
    for change in ["endless_ring", "ring_elsewhere", "other_ids", "noise_in_an_entry", "circular_map"] {
        job.run(&format!("import tamper; tamper.restore(); tamper.{change}()"))?;
        let report = look(&job)?;
        assert_eq!(calls(&report["processes"][0], "gloo"), Vec::<Value>::new(), "{change}");
        assert_eq!(report["unread"][0]["what"], "history", "{change}");
        assert!(report["unread"][0]["why"].to_string().contains("failed the checks"), "{change}: {}", report["unread"]);
    }
    job.run("import tamper; tamper.restore()")?;
    assert_eq!(calls(&look(&job)?["processes"][0], "gloo"), intact);
    Ok(())
}

/// Gloo takes two numbers for such a barrier, and its history none.
#[test]
fn a_hang_after_a_monitored_barrier_is_not_named_for_a_later_call() -> Result<()> {
    let mut job = with_ring(2, 2000)?.start()?;
    job.run("dist.monitored_barrier()")?;
    let later = "[dist.broadcast(torch.ones(1), 1, async_op=True) for _ in range(3)]";
    job.send(0, &format!("first = dist.all_reduce(torch.ones(1), async_op=True); rest = {later}; first.wait()"))?;
    let finding = crate::verdicts::eventually(&job, &["--no-probes"])?;
    assert_eq!(finding["culprits"][0]["rank"], 1);
    assert_ne!(finding["collective"], "broadcast", "{finding:#}");
    Ok(())
}

#[test]
fn a_recorder_that_is_off_is_named_with_its_variable() -> Result<()> {
    let report = look(&with_ring(1, 0)?.start()?)?;
    assert!(report["caveats"].to_string().contains("TORCH_FR_BUFFER_SIZE=2000"), "{}", report["caveats"]);
    Ok(())
}

#[test]
fn a_hang_names_its_collective_and_the_rank_that_was_late_before_it() -> Result<()> {
    let mut job = with_ring(3, 2000)?.start()?;
    job.run_each(|rank| format!("repeat(lambda: step(delay={}), 20)", if rank == 2 { 0.05 } else { 0.0 }))?;
    job.run("import dumps; dumps.write('gloo')")?;
    job.send(0, "step()")?;
    job.send(2, "step()")?;
    let finding = crate::verdicts::eventually(&job, &["--no-probes"])?;
    assert_eq!(finding["culprits"].as_array().unwrap().iter().map(|it| &it["rank"]).collect::<Vec<_>>(), [1]);
    let dump: Value = serde_json::from_slice(&fs::read(job.dir().join("json-dumps/rank1.json"))?)?;
    assert_eq!(finding["collective"], "allreduce");
    assert_eq!(finding["seq"], dump["entries"].as_array().unwrap().len());

    let live = look(&job)?;
    let dumped = json(tracer(["analyze"]).arg(job.dir().join("dumps")))?;
    for report in [live, dumped] {
        let lateness_ms = |rank: usize| report["history"][rank]["lateness_ms"].as_f64().unwrap();
        assert!(lateness_ms(2) > 0.7 * 20.0 * 50.0 && lateness_ms(2) > lateness_ms(0), "{}", report["history"]);
    }
    Ok(())
}
