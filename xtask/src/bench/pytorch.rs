//! What the probes cost real PyTorch.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracer_tests::job::{Job, Launch};
use tracer_tests::tracer::{Capture, attach, json, tracer};

use super::measure::{best_turn, events};
use super::table::Table;

/// The best turn without the probes and with them, the hits of one turn, and the seconds until `Tracing`.
fn with_and_without(job: &mut Job, line: &str, turns: f64, options: &[&str]) -> Result<[f64; 4]> {
    const RUNS: usize = 5;
    let mut best = [f64::MAX; 4];
    for _ in 0..4 {
        best[0] = best[0].min(best_turn(job, RUNS, line)?.wall_ns);
        let began = Instant::now();
        let mut capture = Capture::start(attach(&job.pids()).args(["-o", "x.trec"]).args(options))?;
        best[3] = best[3].min(began.elapsed().as_secs_f64());
        std::thread::sleep(Duration::from_secs(1));
        best[1] = best[1].min(best_turn(job, RUNS, line)?.wall_ns);
        capture.interrupt()?;
        best[2] = events(&capture)?.0 / turns / RUNS as f64;
    }
    Ok(best)
}

pub fn run(table: &mut Table) -> Result<()> {
    // A step of 30 ms varies by more than the probes add, so the added time is taken from a tiny model with the same calls.
    let mut tiny = Launch::ddp(1)?.start()?;
    let [plain, traced, hits, _] = with_and_without(&mut tiny, "repeat(step, 300)", 300.0, &["--no-stack-samples"])?;
    let sampling = super::samples::time_taken(&mut tiny)?;
    let step = best_turn(&mut Launch::ddp(1)?.env("WIDTH", "1024").start()?, 5, "repeat(step, 5)")?.wall_ns;
    table
        .row("DDP step: added by the default probes", (traced - plain) / 1e3, "µs")
        .note(format!("{hits:.0} hits a step"));
    table.row("DDP step: taken by the sampling of stacks", sampling * 100.0, "%");
    table
        .row("DDP step: share of both", ((traced - plain) / step + sampling) * 100.0, "%")
        .at_most(0.5)
        .note(format!("of a step of {:.0} ms", step / 1e6));

    let line = "repeat(batch.neg, 20000)";
    let [plain, traced, hits, start] =
        with_and_without(&mut tiny, line, 2e4, &["--probes=aten", "--max-overhead=100%"])?;
    let profiled =
        best_turn(&mut tiny, 5, &format!("with profile(activities=[ProfilerActivity.CPU]): {line}"))?.wall_ns;
    table.row("aten: added to an operator", traced - plain, "ns").note(format!("{hits:.0} traps"));
    table.row("aten: torch.profiler adds", profiled - plain, "ns");
    table.row("aten: from the command to `Tracing`", start, "s").at_most(1.0);
    let listing = json(&mut tracer(["probes", "--probes=aten", "--pid", &tiny.pids()[0].to_string()]))?;
    let sites =
        listing["groups"][0]["sites"].as_array().context("no sites")?.iter().filter(|site| site["place"] != "entry");
    let emulated = sites.clone().filter(|site| site["trap"] == "emulated").count();
    table
        .row("aten: exit sites that are emulated", emulated as f64 / sites.clone().count() as f64 * 100.0, "%")
        .note(format!("of {}", sites.count()));
    Ok(())
}
