//! The engine: how fast it starts and stops, what it loses, and whether it keeps to a budget.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};
use tracer_tests::assets::{self, Arch, NCCL_NEWEST};
use tracer_tests::job::Launch;
use tracer_tests::process::{Signal, wait_for};
use tracer_tests::tracer::{Capture, attach, is_probed, tracer};

use super::measure::{events, median, usage};
use super::table::Table;

pub fn run(table: &mut Table) -> Result<()> {
    let (library, mut job) = (assets::nccl(NCCL_NEWEST, Arch::HOST)?, Launch::nccl(NCCL_NEWEST, 1)?.start()?);
    let start = median(5, || {
        let began = Instant::now();
        let mut capture = Capture::start(&mut attach(&job.pids()))?;
        let seconds = began.elapsed().as_secs_f64();
        capture.interrupt().map(|()| seconds)
    })?;
    table
        .row("from the command to `Tracing`", start, "s")
        .at_most(0.5)
        .note(format!("a libnccl of {} MB", fs::metadata(&library)?.len() / 1_000_000));

    job.send(0, "log on=0; repeat; allreduce count=0")?;
    let mut capture = Capture::start(attach(&job.pids()).args(["--duration=30s", "-o", "x.trec"]))?;
    capture.wait()?;
    let (recorded, lost) = events(&capture)?;
    table
        .row("lost with one thread flat out for 30 s", lost, "events")
        .at_most(0.0)
        .note(format!("of {:.1} million", recorded / 1e6));
    table.row("an event on disk", fs::metadata(capture.path("x.trec"))?.len() as f64 / recorded, "bytes").at_most(12.0);
    let drained = usage(tracer(["lab", "drain", &job.pids()[0].to_string()]).arg(capture.path("y.trec")))?.stdout;
    let (count, seconds) = drained.trim().split_once(' ').context("no figures")?;
    table
        .row(
            "ring to disk, on one core",
            count.parse::<f64>()? / seconds.parse::<f64>()? / 1e6,
            "million events a second",
        )
        .at_least(5.0);
    drop(job);

    let job = Launch::nccl(NCCL_NEWEST, 8)?.start()?;
    let stop = median(3, || {
        let mut capture = Capture::start(&mut attach(&job.pids()))?;
        let (checks, began) = (
            job.pids().into_iter().map(|pid| is_probed(pid, &library, &[])).collect::<Result<Vec<_>>>()?,
            Instant::now(),
        );
        capture.process.signal(Signal::INT)?;
        checks.iter().try_for_each(|is_there| wait_for("the probes to go", || Ok((!is_there()?).then_some(()))))?;
        let seconds = began.elapsed().as_secs_f64();
        capture.wait().map(|()| seconds)
    })?;
    table.row("from Ctrl-C to probes gone, 8 processes", stop, "s").at_most(0.5);
    drop(job);
    budget(table)
}

/// The workload counts its own calls, in turns with and without the tracer.
fn budget(table: &mut Table) -> Result<()> {
    let mut job = Launch::functions(1)?.start()?;
    let mut rate = |options: Option<&str>| -> Result<f64> {
        let capture = options
            .map(|option| Capture::start(attach(&job.pids()).args(["--function=leaf_endbr", option, "-o", "x.trec"])))
            .transpose()?;
        job.send(0, "repeat; call form=endbr")?;
        std::thread::sleep(std::time::Duration::from_secs(4));
        let timing = job.wait(0)?;
        capture.into_iter().try_for_each(|mut capture| capture.interrupt())?;
        Ok(timing.iterations as f64 / timing.wall_ns as f64)
    };
    let loss = median(5, || Ok(100.0 * (1.0 - rate(Some("--max-overhead=10%"))? / rate(None)?)))?;
    table.row("a function called flat out, under a budget of 10%", loss, "% slower").at_most(20.0);
    Ok(())
}
