//! A library that is one folder and one line, `tracer/src/libraries/toy/`, reaches every part of the program.

use anyhow::Result;
use tracer_tests::agent::Agent;
use tracer_tests::job::Launch;
use tracer_tests::process::wait_for;
use tracer_tests::tracer::{Capture, attach, json, tracer};

use crate::verdicts::{assert_only, eventually, verdicts};

#[test]
fn its_calls_are_in_the_trace_and_name_a_straggler() -> Result<()> {
    let mut job = Launch::toy(3)?.start()?;
    job.run("repeat times=5; allreduce")?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run_each(|rank| format!("repeat times=20; sleep ms={}; allreduce", if rank == 1 { 60 } else { 10 }))?;
    let trace = capture.stop()?;

    let mut numbers: Vec<_> = trace.named("toyAllReduce").iter().filter_map(|span| span.arg("Seq").as_u64()).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, (5..25).flat_map(|seq| [seq; 3]).collect::<Vec<_>>());
    assert_only(&json(tracer(["analyze"]).arg(capture.path("trace.trec")))?, "straggler", &[1]);
    Ok(())
}

#[test]
fn a_snapshot_reads_its_counts_and_names_who_stayed_away() -> Result<()> {
    let mut job = Launch::toy(3)?.start()?;
    job.run("repeat times=5; allreduce")?;
    for rank in [0, 1] {
        job.send(rank, "allreduce")?;
    }
    let finding = eventually(&job, &["--no-probes"])?;
    assert_eq!(finding["kind"], "hang");
    assert_eq!(finding["seq"], 5);
    assert_eq!(finding["culprits"].as_array().unwrap().len(), 1);
    assert_eq!(finding["culprits"][0]["rank"], 2);
    Ok(())
}

#[test]
fn the_agent_counts_its_calls_and_keeps_the_evidence_of_a_hang() -> Result<()> {
    let mut job = Launch::toy(2)?.start()?;
    let agent = Agent::start(&job.pids(), "max_overhead = 100\nstall_after = \"2s\"")?;
    agent.wait_for_processes(2)?;
    job.run("repeat times=30; sleep ms=5; allreduce")?;
    agent.wait_for_metric("tracer_collectives_total", |count| count == 60.0)?;
    job.send(0, "allreduce")?;
    let hang = [("hang".to_owned(), vec![1])];
    wait_for("the hang", || Ok((verdicts(&json(tracer(["analyze"]).arg(agent.data_dir()))?) == hang).then_some(())))
}
