//! Verdicts from profiles that have the devices' kernels: synthetic ones of several ranks, and PyTorch's own.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_tests::job::Launch;
use tracer_tests::report::{analyze, assert_near, collective, column};
use tracer_tests::tracer::{json, tracer};

use crate::verdicts::assert_only;

const RANKS: u64 = 4;
const STEPS: u64 = 10;
const STEP_MICROS: u64 = 100_000;

/// One step of a rank, in microseconds: its device idles, runs ten kernels, and is in an allreduce for the rest.
#[derive(Clone, Copy)]
struct Work {
    idle: u64,
    kernel: u64,
    grid: u64,
}

const USUAL: Work = Work { idle: 0, kernel: 5_000, grid: 64 };

fn span(name: &str, category: &str, (pid, tid): (u64, u64), start: u64, length: u64, args: Value) -> Value {
    json!({"ph": "X", "name": name, "cat": category, "pid": pid, "tid": tid, "ts": 1_000_000 + start, "dur": length, "args": args})
}

/// `compute` and `allreduce` make a task from its start and its length.
fn events(
    work: Work,
    marks: &str,
    compute: impl Fn(u64, u64) -> Value,
    allreduce: impl Fn(u64, u64) -> Value,
) -> Vec<Value> {
    let mut events = Vec::new();
    for step in 0..STEPS {
        let start = step * STEP_MICROS;
        events.push(span(&format!("ProfilerStep#{step}"), marks, (50, 50), start, STEP_MICROS, json!({})));
        events.extend((0..10).map(|index| compute(start + work.idle + index * work.kernel, work.kernel)));
        let busy = work.idle + 10 * work.kernel;
        events.push(allreduce(start + busy, STEP_MICROS - busy));
    }
    events
}

fn write_kineto(folder: &Path, rank: u64, work: Work) -> Result<()> {
    let compute = |start, length| span("sgemm", "kernel", (0, 7), start, length, json!({"grid": [work.grid, 1, 1]}));
    let allreduce =
        |start, length| span("ncclDevKernel_AllReduce_Sum_f32_RING_LL", "kernel", (0, 20), start, length, json!({}));
    let events = events(work, "user_annotation", compute, allreduce);
    let trace =
        json!({"schemaVersion": 1, "distributedInfo": {"rank": rank, "world_size": RANKS}, "traceEvents": events});
    Ok(fs::write(folder.join(format!("rank{rank}.json")), trace.to_string())?)
}

/// As torch_npu lays it out. The folders' names sort against the ranks.
fn write_ascend(folder: &Path, rank: u64, work: Work) -> Result<()> {
    let compute = |start, length| span("MatMul", "", (70, 2), start, length, json!({"Task Type": "AI_CORE"}));
    let allreduce = |start, length| {
        let name = format!("hcom_allReduce__586_{}_1", start / STEP_MICROS);
        span(&name, "", (80, 0), start, length, json!({"count": 1000, "data_type": "BFP16"}))
    };
    let mut events = events(work, "cpu_op", compute, allreduce);
    for (pid, name) in [(50, "Python"), (70, "Ascend Hardware"), (80, "Communication")] {
        events.push(json!({"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}}));
    }
    let own = folder.join(format!("node_{}_ascend_pt", 9 - rank));
    fs::create_dir_all(own.join("ASCEND_PROFILER_OUTPUT"))?;
    fs::write(own.join(format!("profiler_info_{rank}.json")), json!({"rank_id": rank}).to_string())?;
    Ok(fs::write(own.join("ASCEND_PROFILER_OUTPUT/trace_view.json"), json!(events).to_string())?)
}

fn with_rank_1(write: fn(&Path, u64, Work) -> Result<()>, work: Work) -> Result<Value> {
    let folder = tempfile::tempdir()?;
    for rank in 0..RANKS {
        write(folder.path(), rank, if rank == 1 { work } else { USUAL })?;
    }
    analyze(folder.path())
}

#[test]
fn slow_kernels_are_the_devices_fault_and_an_idle_device_is_the_hosts() -> Result<()> {
    for write in [write_kineto, write_ascend] {
        for (work, cause) in [(Work { kernel: 8_000, ..USUAL }, "device"), (Work { idle: 30_000, ..USUAL }, "host")] {
            let report = with_rank_1(write, work)?;
            assert_only(&report, "straggler", &[1]);
            assert_eq!(report["findings"][0]["cause"], cause);
            assert_near(&report["findings"][0]["cost"]["ms_a_step"], 30.0, 0.02);
        }
        let healthy = with_rank_1(write, USUAL)?;
        assert!(healthy["findings"] == json!([]) && healthy["checks"]["straggler"]["state"] == "clear", "{healthy:#}");
        let columns = ["compute_ms", "exposed_communication_ms", "idle_ms"].map(|key| column(&healthy, key));
        assert_eq!(columns, [50.0, 50.0, 0.0].map(|ms| vec![ms; STEPS as usize]));
    }
    assert_eq!(collective(&with_rank_1(write_ascend, USUAL)?, "allreduce")["bytes"], RANKS * STEPS * 2000);
    Ok(())
}

#[test]
fn a_device_that_has_more_to_compute_is_not_called_slow() -> Result<()> {
    let report = with_rank_1(write_kineto, Work { kernel: 8_000, grid: 100, ..USUAL })?;
    assert_only(&report, "straggler", &[1]);
    assert_eq!(report["findings"][0]["cause"], "unknown");
    Ok(())
}

#[test]
fn pytorchs_own_profiles_of_a_gloo_job_name_its_late_rank() -> Result<()> {
    let mut job = Launch::ddp(3)?.start()?;
    job.run("step(); step()")?;
    let folder = job.dir().to_owned();
    job.run_each(|rank| {
        let delay = if rank == 1 { 0.15 } else { 0.0 };
        let schedule = "torch.profiler.schedule(wait=0, warmup=1, active=8)";
        let save = format!("lambda it: it.export_chrome_trace({:?})", folder.join(job_file(rank)));
        format!(
            "p = torch.profiler.profile(schedule={schedule}, record_shapes=True, on_trace_ready={save}); p.start(); \
             [(step(delay={delay}), p.step()) for _ in range(9)]; p.stop()"
        )
    })?;
    let report = json(tracer(["analyze"]).args((0..3).map(job_file)).current_dir(job.dir()))?;
    assert_only(&report, "straggler", &[1]);
    assert_near(&report["findings"][0]["cost"]["ms_a_step"], 150.0, 0.3);
    assert_eq!(column(&report, "time_ms").len(), 8);
    assert!(column(&report, "backward_ms").iter().all(|&ms| ms > 0.0));
    assert_eq!(collective(&report, "allreduce")["calls"], 3 * 8);
    Ok(())
}

fn job_file(rank: usize) -> String {
    format!("profile{rank}.json")
}
