//! What the benchmarks measure with.

use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use tracer_tests::assets::system;
use tracer_tests::command::CommandExt;
use tracer_tests::job::Job;
use tracer_tests::tracer::Capture;

/// What one run of a program took.
pub struct Usage {
    pub seconds: f64,
    /// The most memory that was resident, in units of 10^6 bytes.
    pub peak_mb: f64,
    pub stdout: String,
}

/// Runs a command to its end, quietly, and fails unless it succeeds.
pub fn usage(command: &mut Command) -> Result<Usage> {
    // A child of this process would start with this process's peak as its own.
    system(&["time"])?;
    let (peak, mut timed, start) = (tempfile::NamedTempFile::new()?, Command::new("/usr/bin/time"), Instant::now());
    timed.args(["--format=%M", "--output"]).arg(peak.path()).arg(command.get_program()).args(command.get_args());
    let (stdout, seconds) = (timed.read()?, start.elapsed().as_secs_f64());
    Ok(Usage { seconds, peak_mb: fs::read_to_string(peak)?.trim().parse::<f64>()? * 1024.0 / 1e6, stdout })
}

/// The median of `runs` runs.
pub fn median(runs: usize, mut run: impl FnMut() -> Result<f64>) -> Result<f64> {
    Ok(Spread::of((0..runs).map(|_| run()).collect::<Result<Vec<_>>>()?).median)
}

/// The quartiles of some figures.
pub struct Spread {
    lower: f64,
    pub median: f64,
    upper: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let quartile = |number: usize| values[values.len() * number / 4];
        Self { lower: quartile(1), median: quartile(2), upper: quartile(3) }
    }

    pub fn note(&self) -> String {
        format!("the middle half is {:.2} to {:.2}", self.lower, self.upper)
    }
}

/// The time of one turn of a rank's loop.
#[derive(Clone, Copy)]
pub struct Turn {
    pub wall_ns: f64,
    pub cpu_ns: f64,
}

/// The best of several runs of a `repeat` on the first rank, since noise only ever adds.
pub fn best_turn(job: &mut Job, runs: usize, line: &str) -> Result<Turn> {
    let mut best = Turn { wall_ns: f64::MAX, cpu_ns: f64::MAX };
    for _ in 0..runs {
        let timing = job.run(line)?[0];
        let each = |nanos: u64| nanos as f64 / timing.iterations as f64;
        best = Turn { wall_ns: best.wall_ns.min(each(timing.wall_ns)), cpu_ns: best.cpu_ns.min(each(timing.cpu_ns)) };
    }
    Ok(best)
}

/// The events that a capture which has ended says it recorded, and lost.
pub fn events(capture: &Capture) -> Result<(f64, f64)> {
    let printed = capture.process.stdout() + &capture.process.stderr();
    let line = printed.lines().find(|line| line.starts_with("Recorded")).context("the capture printed no summary")?;
    let before = |word: &str| line.split(word).next()?.rsplit(' ').next()?.replace(',', "").parse().ok();
    before(" event").zip(before(" lost")).with_context(|| format!("cannot read `{line}`"))
}

/// A line of a process's status that is in kB, in units of 10^6 bytes.
pub fn memory_mb(pid: u32, key: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kilobytes =
        status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().nth(1)?.parse::<f64>().ok());
    Ok(kilobytes.with_context(|| format!("no {key}"))? * 1024.0 / 1e6)
}

/// The CPU time of a process's live threads.
pub fn cpu_seconds(pid: u32) -> Result<f64> {
    threads_cpu_seconds(pid, |_| true)
}

/// Of those whose names are wanted.
pub fn threads_cpu_seconds(pid: u32, is_wanted: impl Fn(&str) -> bool) -> Result<f64> {
    let mut nanos = 0.0;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        let folder = thread?.path();
        if is_wanted(fs::read_to_string(folder.join("comm"))?.trim_end()) {
            let schedstat = fs::read_to_string(folder.join("schedstat"))?;
            nanos += schedstat.split(' ').next().unwrap_or_default().parse::<f64>()?;
        }
    }
    Ok(nanos / 1e9)
}

/// A line that says where the figures were taken.
pub fn machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpuinfo.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let cores = std::thread::available_parallelism()?;
    Ok(format!("{cores} cores of {}, Linux {}", model.unwrap_or(std::env::consts::ARCH), kernel.trim()))
}
