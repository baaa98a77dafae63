//! `cargo xtask soak`.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tracer_tests::agent::Agent;
use tracer_tests::assets::UCC_NEWEST;
use tracer_tests::command::announce;
use tracer_tests::job::{Job, Launch, functions};
use tracer_tests::process::Signal;
use tracer_tests::tracer::{Capture, attach, is_probed, json, recorded_events, tracer};

use crate::bench::measure::memory_mb;
use crate::root;

/// Memory counts as flat if it grows by less than this after the first part of a run.
const FLAT_MB: f64 = 3.0;

#[derive(clap::Args)]
pub struct Options {
    /// Attaches to one busy job, of which a tenth end by SIGKILL
    #[arg(long, default_value_t = 1000)]
    cycles: usize,
    /// The length of the long capture
    #[arg(long, default_value_t = 10)]
    minutes: u64,
    /// Jobs that start and end under one agent
    #[arg(long, default_value_t = 500)]
    jobs: usize,
}

pub fn run(options: Options) -> Result<()> {
    if !root::is_ready() {
        return root::rerun_with(&["--release", "--package=tracer"]);
    }
    // The long capture costs little, so it runs beside the cycles.
    let long = std::thread::spawn(move || long_capture(Duration::from_secs(60 * options.minutes)));
    cycles(options.cycles)?;
    long.join().expect("it does not panic")?;
    churn(options.jobs)
}

fn descriptors(pid: u32) -> Result<usize> {
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.count())
}

fn cycles(count: usize) -> Result<()> {
    let (mut traced, mut plain) = (Launch::functions(1)?.start()?, Launch::functions(1)?.start()?);
    let (pid, line) = (traced.pids()[0], "threads n=4 times=1500; throw; swap");
    let (is_there, before) = (is_probed(pid, &functions().build()?, &["--function=leaf_push"])?, descriptors(pid)?);
    for cycle in 0..count {
        // The job is at work as the probes come, and as they go.
        traced.send(0, line)?;
        let mut capture = Capture::start(attach(&[pid]).args([
            "--function=leaf_*",
            "--function=*er",
            "--max-overhead=100%",
            "-o",
            "x.trec",
        ]))?;
        traced.run(line)?;
        traced.send(0, line)?;
        std::thread::sleep(Duration::from_millis(cycle as u64 % 7));
        capture.process.signal(if cycle % 10 == 0 { Signal::KILL } else { Signal::INT })?;
        ensure!(capture.process.wait()?.success() || cycle % 10 == 0, "{}", capture.process.describe());
        if cycle % 10 != 0 {
            // One line was run from start to end under the probes, with an entry and an exit for each of its calls.
            let events = recorded_events(&capture.path("x.trec"))?;
            ensure!(events >= 2 * 4 * 1500, "cycle {cycle} recorded only {events} events");
        }
        (0..3).try_for_each(|_| plain.send(0, line))?;
    }
    let sum = |job: &mut Job| job.run("print").map(|_| job.processes[0].stdout());
    ensure!(sum(&mut traced)? == sum(&mut plain)?, "the job's results have changed");
    ensure!(!is_there()? && descriptors(pid)? == before, "something is left in the job");
    announce(format_args!("{count} cycles: each has recorded, and the job's results and code are as they were"));
    Ok(())
}

fn long_capture(length: Duration) -> Result<()> {
    let mut job = Launch::ucc(UCC_NEWEST, 1)?.start()?;
    job.send(0, &format!("log on=0; repeat; {}sleep ms=10", "allreduce count=1; ".repeat(20)))?;
    let (mut capture, began) = (Capture::start(attach(&job.pids()).args(["-o", "x.trec"]))?, Instant::now());
    let [early, late] = [length / 5, length].map(|until| {
        std::thread::sleep(until.saturating_sub(began.elapsed()));
        memory_mb(capture.process.pid(), "RssAnon")
    });
    let (early, late) = (early?, late?);
    announce(format_args!(
        "a capture of {length:?}: {early:.1} MB of its own memory early on, and {late:.1} MB at the end"
    ));
    ensure!(late < early + FLAT_MB, "its memory grows");
    let made = 20 * job.wait(0)?.iterations;
    capture.interrupt()?;
    let recorded =
        json(tracer(["analyze"]).arg(capture.path("x.trec")))?["collectives"][0]["calls"].as_u64().unwrap_or(0);
    // The job had a moment's start.
    ensure!(recorded <= made && recorded >= made / 100 * 95, "it has {recorded} of {made} calls");
    Ok(())
}

fn churn(jobs: usize) -> Result<()> {
    const AT_ONCE: usize = 5;
    let (mut agent, mut marks) = (Agent::start(&[std::process::id()], "ship_every = \"200ms\"")?, Vec::new());
    let launch = Launch::ucc(UCC_NEWEST, 1)?;
    for round in 1..=jobs / AT_ONCE {
        let name = |index| format!("job-{round}-{index}");
        let mut running = (0..AT_ONCE)
            .map(|index| launch.clone().env("TRACER_JOB", name(index)).start())
            .collect::<Result<Vec<_>>>()?;
        agent.wait_for_processes(AT_ONCE)?;
        running.iter_mut().try_for_each(|job| job.run("repeat times=50; barrier").and_then(|_| job.finish()))?;
        agent.wait_for_processes(0)?;
        if round == jobs / AT_ONCE / 3 || round == jobs / AT_ONCE {
            std::thread::sleep(Duration::from_secs(2));
            marks.push((memory_mb(agent.process.pid(), "RssAnon")?, descriptors(agent.process.pid())?));
        }
    }
    let calls = (jobs / AT_ONCE * AT_ONCE * 50) as f64;
    agent.wait_for_metric("tracer_agent_events_total", |events| events >= calls)?;
    announce(format_args!(
        "{jobs} jobs under an agent: its memory and descriptors after a third of them and after all are {marks:.1?}"
    ));
    ensure!(marks.windows(2).all(|pair| pair[1].0 < pair[0].0 + FLAT_MB && pair[1].1 <= pair[0].1), "they grow");
    agent.stop()
}
