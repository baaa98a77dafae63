//! Healthy jobs, of which the recording is not whole, or is there twice.

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use tracer_tests::agent::Agent;
use tracer_tests::job::Job;
use tracer_tests::process::Signal;
use tracer_tests::tracer::{Capture, attach};

use super::nccl;
use crate::faults::row::{Check, Recorder, Row};
use crate::faults::score;

/// Several kinds in turn, so that a call which is lost seems to change their order.
const STEP: &str = "allreduce; allgather; broadcast; allreduce count=5; reduce_scatter; sync; sleep ms=2";
const PART: Duration = Duration::from_millis(700);
const STEPS_IN_OVERLAP: u64 = 600;

pub fn all() -> Vec<Row> {
    let row = |name, recorder: Recorder, check| {
        Row::new(name, nccl::<4>, |_| String::new(), vec![Check::healthy(), check]).recorded_by(recorder).quick()
    };
    let has_gap = || Check::new("not cleared", |report, _| score::is_unchecked_for_gaps(report));
    vec![
        row("gap: one rank lost events", lost_events, has_gap()),
        row(
            "gap: one rank's probes were paused",
            |job, folder| split(job, folder, &["--max-overhead=0.5%"], |_| Ok(())),
            has_gap(),
        ),
        row("gap: an agent restarted", restarted_agent, has_gap()),
        // No agent would ship such recordings.
        Row {
            is_for_files_only: true,
            ..row(
                "gap: two recordings overlap",
                overlapping,
                Check::new("counted once", |report, _| score::has_calls(report, 5 * STEPS_IN_OVERLAP)),
            )
        },
    ]
}

fn record(pids: &[u32], path: &Path, options: &[&str]) -> Result<Capture> {
    Capture::start(attach(pids).args(options).arg("-o").arg(path))
}

/// The last rank has a recording of its own, with these options, and `disturb` is done to its tracer.
fn split(job: &mut Job, folder: &Path, options: &[&str], disturb: fn(&Capture) -> Result<()>) -> Result<Vec<PathBuf>> {
    let paths = vec![folder.join("most.trec"), folder.join("last.trec")];
    let mut captures = [record(&job.pids()[..3], &paths[0], &[])?, record(&job.pids()[3..], &paths[1], options)?];
    job.send_all(&format!("log on=0; repeat; {STEP}"))?;
    for _ in 0..3 {
        sleep(PART);
        disturb(&captures[1])?;
    }
    captures.iter_mut().try_for_each(Capture::interrupt)?;
    Ok(paths)
}

fn lost_events(job: &mut Job, folder: &Path) -> Result<Vec<PathBuf>> {
    split(job, folder, &["--buffer-size=64KiB"], |capture| {
        capture.process.signal(Signal::STOP)?;
        sleep(PART / 2);
        capture.process.signal(Signal::CONT)
    })
}

fn restarted_agent(job: &mut Job, folder: &Path) -> Result<Vec<PathBuf>> {
    let settings = "max_overhead = \"100%\"";
    let mut agents = [Agent::start(&job.pids()[..3], settings)?, Agent::start(&job.pids()[3..], settings)?];
    job.send_all(&format!("log on=0; repeat; {STEP}"))?;
    sleep(3 * PART);
    agents[1].crash_and_restart()?;
    sleep(2 * PART);
    let mut paths = Vec::new();
    for agent in &mut agents {
        agent.stop()?;
        for entry in std::fs::read_dir(agent.data_dir().join("history"))? {
            let copy = folder.join(format!("{}.trec", paths.len()));
            std::fs::copy(entry?.path(), &copy)?;
            paths.push(copy);
        }
    }
    ensure!(paths.len() == 3, "each run of an agent should have left one file: {paths:?}");
    Ok(paths)
}

fn overlapping(job: &mut Job, folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = vec![folder.join("first.trec"), folder.join("second.trec")];
    let mut first = record(&job.pids(), &paths[0], &[])?;
    job.send_all(&format!("log on=0; repeat times={}; {STEP}", STEPS_IN_OVERLAP * 2 / 3))?;
    // The second begins, and the first ends, while the job is at work.
    let mut second = record(&job.pids(), &paths[1], &[])?;
    job.wait_all()?;
    job.send_all(&format!("repeat times={}; {STEP}", STEPS_IN_OVERLAP / 3))?;
    first.interrupt()?;
    job.wait_all()?;
    second.interrupt()?;
    Ok(paths)
}
