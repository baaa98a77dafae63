//! The agent's metrics and the alert rules, in the real Prometheus.

use std::fs;
use std::process::Command;

use anyhow::Result;
use tracer_tests::agent::Agent;
use tracer_tests::command::CommandExt;
use tracer_tests::job::Launch;
use tracer_tests::process::wait_for;
use tracer_tests::prometheus::{Prometheus, program};
use tracer_tests::repository;

#[test]
fn the_rules_pass_their_own_tests() -> Result<()> {
    let mut promtool = Command::new(program("promtool")?);
    let printed = promtool
        .args(["test", "rules", "alerts_test.yml"])
        .current_dir(repository().join("deploy/prometheus"))
        .read()?;
    assert!(printed.contains("SUCCESS"), "{printed}");
    Ok(())
}

#[test]
fn the_alert_names_the_host_that_is_not_waiting_and_none_comes_while_the_job_is_healthy() -> Result<()> {
    let mut job = Launch::ddp(4)?.env("TRACER_JOB", "big").start()?;
    let first = Agent::start(&job.pids()[..2], "host = \"n01\"")?;
    let second = Agent::start(&job.pids()[2..], "host = \"n02\"")?;
    first.wait_for_processes(2)?;
    second.wait_for_processes(2)?;
    let prometheus = Prometheus::start(&[&first, &second], "1s")?;
    job.run("repeat(step, 4)")?;
    let has_counted = |total: &Vec<serde_json::Value>| total.first().is_some_and(|total| total["value"][1] == "16");
    wait_for("one allreduce a step and a rank", || {
        Ok(Some(prometheus.query("sum(tracer_collectives_total)")?).filter(has_counted))
    })?;

    job.run("repeat(lambda: step(delay=0.05), 400)")?;
    assert_eq!(prometheus.query("count_over_time(ALERTS%5B1h%5D)")?, [] as [serde_json::Value; 0]);

    // Both ranks of the second host block, so its own agent sees no one wait.
    let fifo = job.fifo()?;
    job.send(2, &format!("open({fifo:?})"))?;
    job.hang_on(3)?;
    for alert in prometheus.wait_for_firing()? {
        let labels = &alert["labels"];
        assert!(labels["alertname"] == "RankHoldsUpItsJob" && labels["training_job"] == "big", "{alert:#}");
        assert!(
            labels["host"] == "n02"
                && labels["instance"] == second.address
                && (labels["rank"] == "2" || labels["rank"] == "3")
        );
    }
    assert_eq!(first.metric("tracer_finding{cause=\"unknown\",kind=\"hang\",rank=\"\"")?, 1.0);

    let metrics = job.dir().join("metrics");
    fs::write(&metrics, first.get("/metrics")?)?;
    Command::new(program("promtool")?).args(["check", "metrics"]).stdin(fs::File::open(metrics)?).run()
}
