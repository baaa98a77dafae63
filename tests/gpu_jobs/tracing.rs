//! A late attach to torchrun, held against the job's own log.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::Value;
use tracer_tests::agent::Agent;
use tracer_tests::assets::{TORCH_NEWEST, TORCH_OLDEST};
use tracer_tests::job::{Call, Job, Launch, assert_trace_equals_log};
use tracer_tests::tracer::{Capture, attach, json, tracer};

const STEPS: usize = 6;
/// PyTorch's Flight Recorder, which the log is taken from, does not keep these.
const NOT_LOGGED: [&str; 2] = ["Reduce op", "Root"];

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn trace_equals_log(job: &mut Job) -> Result<()> {
    job.take_log()?;
    let mut capture = Capture::start(attach(&[job.launcher()]).arg("--tree"))?;
    job.run(&format!("repeat(step, {STEPS})"))?;
    let trace = capture.stop()?;
    let logs = job.take_log()?;
    assert_trace_equals_log(&trace, &job.pids(), &logs, &NOT_LOGGED);

    let titles = trace.events.iter().filter(|event| event.name == "process_name");
    let ranked = titles.filter(|event| event.arg("name").as_str().unwrap().to_lowercase().contains("rank"));
    let mut ranked: Vec<_> = ranked.map(|event| event.pid.as_u64().unwrap() as u32).collect();
    ranked.sort_by_key(|pid| job.pids().iter().position(|rank| rank == pid));
    assert_eq!(ranked, job.pids());

    let report = json(tracer(["analyze"]).arg(capture.path("trace.trec")))?;
    assert_eq!(report["findings"], Value::Array(Vec::new()));
    let logged: Vec<Vec<_>> = logs.iter().map(|log| log.iter().filter(|call| call.is_step()).collect()).collect();
    steps_equal_log(list(&report["steps"]), &logged);
    Ok(())
}

/// The first step only marks where the second starts. A row is the mean over the ranks.
fn steps_equal_log(rows: &[Value], logged: &[Vec<&Call>]) {
    assert_eq!(rows.len(), STEPS - 1);
    let mean_ms = |nanos: &dyn Fn(&[&Call]) -> i64| {
        logged.iter().map(|steps| nanos(steps) as f64).sum::<f64>() / logged.len() as f64 / 1e6
    };
    let told = |key: &str| rows.iter().map(|row| row[key].as_f64().unwrap()).sum::<f64>();
    let own_time = mean_ms(&|steps| steps[STEPS - 1].end_ns - steps[0].end_ns);
    assert!((told("time_ms") / own_time - 1.0).abs() < 0.05, "{own_time} ms in all, and {rows:?}");
    for (index, row) in rows.iter().enumerate() {
        let is_inside = |step: &Call| (step.start_ns..step.end_ns + 200_000).contains(&row["end_ns"].as_i64().unwrap());
        assert!(logged.iter().any(|steps| is_inside(steps[index + 1])), "{row}");
    }
    if logged[0][0].args.contains_key("forward_ns") {
        // The job's own clock is read outside the call of the model, and so takes in a little more.
        let own = mean_ms(&|steps| steps[1..].iter().map(|step| step.args["forward_ns"].as_i64().unwrap()).sum());
        assert!((0.7 * own..=own).contains(&told("forward_ms")), "{own} ms in forward, and {rows:?}");
    }
}

/// The descriptions of the groups that a snapshot shows, after holding that it shows them on the true ranks alone.
fn groups_in_snapshot(job: &Job, options: &[&str]) -> Result<BTreeSet<String>> {
    let report = json(tracer(["snapshot", "--tree", "--pid", &job.launcher().to_string()]).args(options))?;
    let mut groups = BTreeSet::new();
    let mut ranks = Vec::new();
    for process in list(&report["processes"]) {
        assert_eq!(process["rank"].is_null(), list(&process["nccl"]).is_empty(), "{}", process["pid"]);
        ranks.extend(process["rank"].as_u64().map(|_| process["pid"].as_u64().unwrap() as u32));
        for comm in list(&process["nccl"]) {
            groups.insert(comm["process_group"]["description"].as_str().unwrap().to_owned());
        }
    }
    assert_eq!(ranks, job.pids());
    Ok(groups)
}

fn agent_shows_only_true_ranks(job: &mut Job) -> Result<()> {
    job.take_log()?;
    let mut agent = Agent::start(&[job.launcher()], "max_overhead = \"100%\"")?;
    agent.wait_for_metric("tracer_agent_processes", |processes| processes > job.size() as f64)?;
    job.run("repeat(step, 3)")?;
    let logged = job.take_log()?.iter().flatten().filter(|call| call.is_collective()).count();
    agent.wait_for_metric("tracer_collectives_total", |calls| calls == logged as f64)?;
    let metrics = agent.get("/metrics")?;
    let ranks: BTreeSet<_> = metrics.split("rank=\"").skip(1).map(|rest| rest.split('"').next().unwrap()).collect();
    assert_eq!(Vec::from_iter(ranks), (0..job.size()).map(|rank| rank.to_string()).collect::<Vec<_>>());
    agent.stop()
}

fn everything_is_true(launch: Launch, groups: &[&str]) -> Result<Job> {
    let mut job = launch.start()?;
    trace_equals_log(&mut job)?;
    assert_eq!(Vec::from_iter(groups_in_snapshot(&job, &[])?), groups);
    agent_shows_only_true_ranks(&mut job)?;
    Ok(job)
}

#[test]
fn ddp_with_loader_workers() -> Result<()> {
    let job = everything_is_true(Launch::gpu("ddp", 4)?, &["default_pg"])?;
    groups_in_snapshot(&job, &["--no-probes"])?;

    // With no look at its parent, a worker must still not pass for the rank.
    let rank = job.pids()[1];
    let workers = std::fs::read_to_string(format!("/proc/{rank}/task/{rank}/children"))?;
    let worker = workers.split(' ').next().unwrap();
    let alone = &json(&mut tracer(["snapshot", "--no-probes", "--pid", worker]))?["processes"][0];
    assert!(alone["pid"].to_string() == worker && alone["rank"].is_null() && list(&alone["nccl"]).is_empty());
    Ok(())
}

#[test]
fn fsdp2() -> Result<()> {
    everything_is_true(Launch::gpu("fsdp", 2)?, &["default_pg"]).map(drop)
}

#[test]
fn a_pipeline() -> Result<()> {
    everything_is_true(Launch::gpu("pipeline", 4)?, &["default_pg"]).map(drop)
}

/// The first backend makes a group's communicator at its first call, and no step calls `evaluation`.
#[test]
fn lazily_made_subgroups() -> Result<()> {
    let launch = Launch::gpu_with(TORCH_OLDEST, "subgroups", 4)?;
    everything_is_true(launch, &["data_parallel", "default_pg", "tensor_parallel"]).map(drop)
}

#[test]
fn eagerly_made_subgroups() -> Result<()> {
    let launch = Launch::gpu_with(TORCH_NEWEST, "subgroups", 4)?;
    everything_is_true(launch, &["data_parallel", "default_pg", "evaluation", "tensor_parallel"]).map(drop)
}
