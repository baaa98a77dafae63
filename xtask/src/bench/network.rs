//! Sampling the connections of rings that the double plays: what it costs, and how true its times are.

use std::time::Instant;

use anyhow::{Result, ensure};
use tracer_tests::assets::NCCL_NEWEST;
use tracer_tests::job::{Job, Launch};
use tracer_tests::tracer::{Capture, attach};

use super::measure::{median, threads_cpu_seconds};
use super::table::Table;

const ROUNDS: usize = 5;
const SAMPLING_THREADS: [&str; 2] = ["network", "connections"];

pub fn run(table: &mut Table) -> Result<()> {
    cost(table)?;
    accuracy(table)
}

/// Returns once the sampler, which starts at a rank's first call, has found the connections.
fn attach_to(job: &mut Job, options: &[&str]) -> Result<Capture> {
    let capture = Capture::start(attach(&job.pids()).args(options))?;
    job.run("ring; sync; sleep ms=1000")?;
    job.take_log()?;
    Ok(capture)
}

fn cost(table: &mut Table) -> Result<()> {
    const RINGS: &str = "repeat times=30; ring slice_us=2000; sync";
    let mut job = Launch::ring(NCCL_NEWEST, 8, 1)?.start()?;
    let mut shares = Vec::new();
    let ratio = median(ROUNDS, || {
        let mut unsampled = attach_to(&mut job, &["-o", "x.trec", "--no-network-samples"])?;
        let plain_ns = job.run(RINGS)?[0].wall_ns;
        unsampled.interrupt()?;

        let mut sampled = attach_to(&mut job, &["-o", "x.trec"])?;
        let spent = || threads_cpu_seconds(sampled.process.pid(), |name| SAMPLING_THREADS.contains(&name));
        let before = spent()?;
        let began = Instant::now();
        let sampled_ns = job.run(RINGS)?[0].wall_ns;
        shares.push((spent()? - before) / began.elapsed().as_secs_f64());
        sampled.interrupt()?;
        Ok(sampled_ns as f64 / plain_ns as f64)
    })?;
    ensure!(shares.iter().all(|&share| share > 0.0), "nothing was sampled");
    table
        .row("sampling 8 ranks: of one core, at most", shares.into_iter().fold(0.0, f64::max) * 100.0, "%")
        .at_most(5.0);
    table
        .row("a ring with sampling: added", (ratio - 1.0) * 100.0, "%")
        .note("the job's threads share every core with it");
    Ok(())
}

fn accuracy(table: &mut Table) -> Result<()> {
    const RINGS: usize = 100;
    let mut job = Launch::ring(NCCL_NEWEST, 2, 1)?.start()?;
    let mut capture = attach_to(&mut job, &[])?;
    job.run(&format!("repeat times={RINGS}; ring slice_us=4000; sync; sleep ms=10"))?;
    let trace = capture.stop()?;

    let mut errors = Vec::new();
    let mut lengths = Vec::new();
    for (pid, log) in job.pids().into_iter().zip(job.take_log()?) {
        let kernels = log.iter().filter(|call| call.name == "kernel");
        for (call, kernel) in log.iter().filter(|call| call.is_collective()).zip(kernels) {
            let logged_micros = (kernel.end_ns - kernel.start_ns) as f64 / 1e3;
            let spans = trace.spans(|it| {
                it.cat == "collective_network" && it.pid == pid && it.args.get("Seq") == call.args.get("Seq")
            });
            errors.push(spans.first().map_or(1.0, |span| (span.dur / logged_micros - 1.0).abs()));
            lengths.push(logged_micros / 1e3);
        }
    }
    ensure!(errors.len() == 2 * RINGS, "the double logged {} kernels", errors.len());
    errors.sort_by(f64::total_cmp);
    lengths.sort_by(f64::total_cmp);
    let length = format!("of {} collectives of {:.0} ms", errors.len(), lengths[RINGS]);
    table.row("a collective's time against the double's: median error", errors[RINGS] * 100.0, "%").note(length);
    table.row("the same: 95th percentile", errors[2 * RINGS * 95 / 100] * 100.0, "%").at_most(10.0);
    table.row("the same: worst", errors[2 * RINGS - 1] * 100.0, "%").at_most(10.0);
    Ok(())
}
