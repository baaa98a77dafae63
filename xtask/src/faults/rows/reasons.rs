//! Slow ranks whose line or reason must be named, and the time that they cost.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use tracer_tests::cgroup::Cgroup;
use tracer_tests::command::CommandExt;
use tracer_tests::job::{Job, Launch};
use tracer_tests::planted;
use tracer_tests::tracer::attach;

use super::train;
use crate::faults::row::{ATTACHED, Check, LASTING, Row};
use crate::faults::score::{self, Fault};
use crate::faults::trial::Moment::{After, Agent, Before};

/// What `workloads/planted.py` adds to a step.
const SECONDS: f64 = 0.08;
const LONG_WINDOWS: &str = "sampling.period = \"2s\"\nsampling.window = \"1500ms\"";

#[derive(Clone, Copy)]
enum Workload {
    Gloo,
    Gpu,
    Trainer,
}

impl Workload {
    fn name(self) -> &'static str {
        match self {
            Self::Gloo => "gloo",
            Self::Gpu => "GPU",
            Self::Trainer => "Trainer",
        }
    }

    fn launch(self) -> Result<Launch> {
        match self {
            Self::Gloo => Launch::ddp(3),
            Self::Gpu => Launch::gpu("ddp", 2),
            Self::Trainer => Launch::trainer(2),
        }
    }

    /// Steps without end. `fault` and `rank` are Python, for `planted.in_each`.
    fn line(self, setup: &str, fault: &str, rank: &str) -> String {
        let steps = match self {
            Self::Gloo => format!("repeat(planted.in_each(lambda: step(delay=0.06), {fault}, {rank}))"),
            Self::Gpu => format!("repeat(planted.in_each(step, {fault}, {rank}))"),
            Self::Trainer => {
                format!("Plant.fault = planted.in_each(lambda: time.sleep(0.05), {fault}, {rank}); train()")
            }
        };
        format!("import planted, time; {setup}; {steps}")
    }

    fn row(self, name: &str, line: String, checks: Vec<Check>) -> Row {
        Row::new(&format!("{name}, {}", self.name()), move || self.launch(), move |_| line.clone(), checks).at(ATTACHED)
    }

    fn slow_rank(self, name: &str, setup: &str, fault: &str, reason: Check) -> Row {
        self.row(name, self.line(setup, fault, "1"), vec![found("straggler", &[1]), reason]).lasting(5)
    }
}

fn found(kind: &'static str, culprits: &'static [u64]) -> Check {
    Check::verdict(Fault { kind, culprits, cause: Some("host"), ..Fault::NONE })
}

/// The place has each of the lines with these comments, and these other words.
fn explained(reason: &'static str, comments: &[&str], words: &[&str]) -> Check {
    let mut mentions: Vec<_> = comments.iter().map(|comment| planted::line("planted.py", comment)).collect();
    mentions.extend(words.iter().map(|&word| word.to_owned()));
    Check::new("reason and line", move |report, _| score::explains(report, reason, &mentions))
}

pub fn all() -> Vec<Row> {
    let mut rows = Vec::new();
    for workload in [Workload::Gloo, Workload::Gpu, Workload::Trainer] {
        rows.extend(on_every_workload(workload));
    }
    let gloo = Workload::Gloo;
    let loader = planted::line("gpu_ddp.py", "loads slowly");
    rows.extend([
        gloo.slow_rank(
            "reason: a rank writes a file",
            "pass",
            "planted.save",
            explained("io", &["writes"], &["shard.bin"]),
        ),
        gloo.slow_rank(
            "reason: a rank asks a server",
            "pass",
            "script.RANK == 1 and planted.start_server()",
            explained("io", &["asks"], &["127.0.0.1:29611"]),
        ),
        gloo.slow_rank(
            "reason: a rank waits for a lock",
            "pass",
            "planted.start_holder()",
            explained("lock", &["needs", "holds"], &[]),
        ),
        gloo.row(
            "reason: a rank shares its CPU",
            gloo.line("pass", "planted.work", "script.RANK"),
            vec![found("straggler", &[1]), explained("cpu_wait", &[], &[])],
        )
        .recorded_by(beside_hogs),
        gloo.row(
            "jitter: a different rank collects each step",
            gloo.line("planted.make_garbage()", "planted.collect", "None"),
            vec![found("jitter", &[]), explained("gc", &["collects"], &[])],
        )
        .lasting(8),
        Row::new(
            "reason: a worker loads slowly, GPU",
            || Launch::gpu("ddp", 2),
            |rank| train(rank, "pass", "Faults.seconds_a_batch.value = 0.2"),
            vec![found("straggler", &[1]), explained("data", &[], &[&loader, "DataLoader worker"])],
        )
        .at(ATTACHED)
        .lasting(6),
    ]);
    rows
}

fn on_every_workload(workload: Workload) -> Vec<Row> {
    let is_slow = || explained("code", &["is slow"], &["log_metrics"]);
    let loses = || Check::new("lost time", |report, _| score::loses_in_each_step(report, SECONDS)).at(ATTACHED);
    let mut slow_line =
        workload.slow_rank("reason: a rank is slow in one line", "pass", "planted.log_metrics", is_slow());
    slow_line.checks.push(loses());
    slow_line.agent_settings = LONG_WINDOWS;
    slow_line.moments = &[Before, After, Agent];
    let mut jitter = workload
        .row(
            "jitter: a different rank is late each step",
            workload.line("pass", "planted.log_metrics", "None"),
            vec![found("jitter", &[]), is_slow(), loses()],
        )
        .lasting(6);
    let stall_checks = vec![
        found("stall", &[1]),
        explained("code", &["stalls"], &["checkpoint"]).at(ATTACHED),
        Check::new("length", |report, _| score::stalls_for(report, 4.0)),
    ];
    let mut stall = workload
        .row(
            "stall: a rank stalls once",
            workload.line("pass", "planted.once(planted.checkpoint, 10)", "1"),
            stall_checks,
        )
        .at(&[Before, Agent])
        .lasting(8);
    if matches!(workload, Workload::Gloo) {
        jitter.is_quick = true;
        stall.is_quick = true;
    }
    let deadlock = vec![found("hang", &[1]), explained("lock", &["deadlocks first", "deadlocks second"], &[])];
    vec![
        slow_line,
        workload
            .slow_rank(
                "reason: a rank collects garbage",
                "planted.make_garbage()",
                "planted.collect",
                explained("gc", &["collects"], &[]),
            )
            .lasting(7),
        workload
            .row(
                "reason: a rank has a CPU quota",
                workload.line("pass", "planted.work", "script.RANK"),
                vec![found("straggler", &[1]), explained("throttled", &[], &[])],
            )
            .recorded_by(under_quota),
        jitter,
        stall,
        workload
            .row(
                "hang: two threads of a rank deadlock",
                workload.line("pass", "planted.once(planted.deadlock, 3)", "1"),
                deadlock,
            )
            .at(LASTING)
            .hangs()
            .lasting(5),
    ]
}

fn record(job: &Job, folder: &Path) -> Result<Vec<PathBuf>> {
    let path = folder.join("job.trec");
    attach(&job.pids()).args(["--duration=6s", "-o"]).arg(&path).read()?;
    Ok(vec![path])
}

fn under_quota(job: &mut Job, folder: &Path) -> Result<Vec<PathBuf>> {
    sleep(Duration::from_secs(1));
    let _cgroup = Cgroup::limited(&job.pids()[1..2], 4)?;
    record(job, folder)
}

/// Rank 1 has the last CPU, with processes that never sleep. The other ranks have the first.
fn beside_hogs(job: &mut Job, folder: &Path) -> Result<Vec<PathBuf>> {
    let mut hogs = Launch::functions(8)?.start()?;
    let last = std::thread::available_parallelism()?.get() - 1;
    let pin = |pid: u32, cpu: usize| Command::new("taskset").args(["-acp", &cpu.to_string(), &pid.to_string()]).read();
    for (rank, pid) in job.pids().into_iter().enumerate() {
        pin(pid, if rank == 1 { last } else { 0 })?;
    }
    for pid in hogs.pids() {
        pin(pid, last)?;
    }
    hogs.send_all("repeat; call")?;
    record(job, folder)
}
