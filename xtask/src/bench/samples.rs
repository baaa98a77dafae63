//! Sampling stacks: what it costs a rank, and what the tracer takes beside eight of them.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tracer_tests::job::{Job, Launch};
use tracer_tests::trace::Trace;
use tracer_tests::tracer::{Capture, attach};

use super::measure::{cpu_seconds, median};
use super::table::Table;

const ROUNDS: usize = 9;

pub fn run(table: &mut Table) -> Result<()> {
    let mut gloo = Launch::ddp(8)?.start()?;
    gloo.send_all("repeat(lambda: step(delay=0.07))")?;
    beside_eight(table, "gloo", &gloo)?;
    drop(gloo);
    let mut gpu = Launch::gpu("ddp", 8)?.start()?;
    gpu.send_all("repeat(step)")?;
    beside_eight(table, "the CUDA double", &gpu)
}

fn beside_eight(table: &mut Table, title: &str, job: &Job) -> Result<()> {
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    // The first look at the job ends meanwhile.
    sleep(Duration::from_secs(8));
    let began = Instant::now();
    let spent = cpu_seconds(capture.process.pid())?;
    sleep(Duration::from_secs(10));
    let share = (cpu_seconds(capture.process.pid())? - spent) / began.elapsed().as_secs_f64();
    let rate = samples_a_second(&capture.stop()?, job.pids()[0])?;
    table
        .row(format!("the tracer's CPU for 8 ranks on {title}"), share * 100.0, "%")
        .at_most(15.0)
        .note(format!("{rate:.0} samples a second of each"));
    Ok(())
}

/// Of the thread that has the most time in samples.
fn samples_a_second(trace: &Trace, pid: u32) -> Result<f64> {
    let spans = trace.spans(|span| span.cat == "sample" && span.pid == pid);
    let samples: f64 = spans.iter().filter_map(|span| span.arg("samples").as_f64()).sum();
    ensure!(samples > 0.0, "nothing was sampled");
    Ok(samples / spans.iter().map(|span| span.dur / 1e6).sum::<f64>())
}

/// The share of a running thread's time that it loses to sampling. A step varies by far more than that, so the thread
/// reads its clock in a loop, and adds up the gaps.
pub fn time_taken(job: &mut Job) -> Result<f64> {
    let mut gaps = |is_sampled: bool| -> Result<f64> {
        let mut capture = Capture::start(attach(&job.pids()).args((!is_sampled).then_some("--no-stack-samples")))?;
        job.run("step(); time.sleep(1.5)")?;
        let share = median(5, || {
            job.run("write_share_of_gaps(0.4)")?;
            Ok(fs::read_to_string(job.dir().join("gaps"))?.parse()?)
        })?;
        let samples = capture.stop()?.spans(|span| span.cat == "sample").len();
        ensure!((samples > 0) == is_sampled, "the trace has {samples} spans of samples");
        Ok(share)
    };
    median(ROUNDS, || Ok(gaps(true)? - gaps(false)?))
}
