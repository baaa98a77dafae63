//! The DDP job on PyTorch's CUDA build: what tracing costs it, and how soon its hang is judged.

use std::time::Duration;

use anyhow::{Result, ensure};
use tracer_tests::job::{Job, Launch};
use tracer_tests::tracer::{Capture, attach, tracer};

use super::measure::{best_turn, cpu_seconds, events, median, usage};
use super::table::Table;

const ROUNDS: usize = 7;
const RUNS: usize = 3;

/// One step of the first rank, without the tracer and with it.
struct Round {
    plain_ns: f64,
    traced_ns: f64,
    hits: f64,
    /// The share of a core that the tracer took meanwhile.
    tracer_cpu: f64,
}

fn round(job: &mut Job, steps: usize) -> Result<Round> {
    let line = format!("repeat(step, {steps})");
    let plain_ns = best_turn(job, RUNS, &line)?.wall_ns;
    let mut capture = Capture::start(attach(&[job.launcher()]).args(["--tree", "-o", "x.trec"]))?;
    // The first look at the job ends meanwhile, and the first call starts the sampling.
    job.run("step()")?;
    std::thread::sleep(Duration::from_secs(3));
    let began = std::time::Instant::now();
    let spent = cpu_seconds(capture.process.pid())?;
    let traced_ns = best_turn(job, RUNS, &line)?.wall_ns;
    let tracer_cpu = (cpu_seconds(capture.process.pid())? - spent) / began.elapsed().as_secs_f64();
    capture.interrupt()?;
    let hits = events(&capture)?.0 / (RUNS * steps + 1) as f64 / job.size() as f64;
    Ok(Round { plain_ns, traced_ns, hits, tracer_cpu })
}

fn median_of(rounds: &[Round], figure: impl Fn(&Round) -> f64) -> Result<f64> {
    let mut figures = rounds.iter().map(figure);
    median(rounds.len(), || Ok(figures.next().unwrap_or(f64::NAN)))
}

pub fn run(table: &mut Table) -> Result<()> {
    let mut job = Launch::gpu("ddp", 2)?.start()?;
    let rounds = (0..ROUNDS).map(|_| round(&mut job, 10)).collect::<Result<Vec<_>>>()?;
    let step_ns = median_of(&rounds, |round| round.plain_ns)?;
    let added = median_of(&rounds, |round| round.traced_ns / round.plain_ns - 1.0)?;
    table.row("DDP step: added", added * 100.0, "%").at_most(0.5).note(format!("of a step of {:.0} ms", step_ns / 1e6));
    table.row("the tracer's own CPU, for 2 ranks", median_of(&rounds, |round| round.tracer_cpu)? * 100.0, "%");

    // A host that is ahead of its device hides what it pays. With one row in a batch the device is always idle.
    drop(job);
    let mut job = Launch::gpu("ddp", 1)?.start()?;
    job.run("Settings.rows = 1")?;
    let rounds = (0..ROUNDS).map(|_| round(&mut job, 100)).collect::<Result<Vec<_>>>()?;
    let added_ns = median_of(&rounds, |round| round.traced_ns - round.plain_ns)?;
    table.row("DDP step: added to the host's time", added_ns / 1e3, "µs").note(format!("{:.0} hits", rounds[0].hits));
    table.row("DDP step: the same, if none of it were hidden", added_ns / step_ns * 100.0, "%").at_most(0.5);
    Ok(())
}

/// One rank of four has skipped a collective, and each remembers 2,000 calls.
pub fn history(table: &mut Table) -> Result<()> {
    let mut job = Launch::gpu("ddp", 4)?.start()?;
    job.run("repeat(lambda: dist.all_reduce(metrics), 2000); step()")?;
    job.send(1, "Faults.skips_metrics = True")?;
    job.send_all("repeat(step)")?;
    std::thread::sleep(Duration::from_secs(2));
    let launcher = job.launcher().to_string();
    let dumps = job.dump()?.to_string_lossy().into_owned();
    for (title, arguments) in [
        ("snapshot of 4 hung ranks, with full rings", &["snapshot", "--tree", "--pid", &launcher][..]),
        ("analyze of their dumps", &["analyze", &dumps]),
    ] {
        let seconds = median(3, || {
            let used = usage(&mut tracer(arguments))?;
            ensure!(used.stdout.starts_with("MISMATCH") && used.stdout.contains(" 2000 "), "{}", used.stdout);
            Ok(used.seconds)
        })?;
        table.row(title, seconds, "s").at_most(2.0);
    }
    Ok(())
}
