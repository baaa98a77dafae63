//! What the benchmarks measure with.

use std::fs;
use std::io::{self, Read, Seek};
use std::mem::MaybeUninit;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

/// What one run of a program took.
pub struct Usage {
    pub seconds: f64,
    /// User and system time.
    pub cpu_seconds: f64,
    /// The most memory that was resident, in units of 10^6 bytes.
    pub peak_mb: f64,
    pub stdout: String,
}

/// Runs a command to its end, quietly, and fails unless it succeeds.
pub fn usage(command: &mut Command) -> Result<Usage> {
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let start = Instant::now();
    let pid = command.spawn().with_context(|| format!("cannot start {command:?}"))?.id();
    let (mut status, mut usage) = (0, MaybeUninit::<libc::rusage>::uninit());
    // SAFETY: both pointers are valid for writes, and nothing else waits for this child.
    let waited = unsafe { libc::wait4(pid.try_into()?, &mut status, 0, usage.as_mut_ptr()) };
    let seconds = start.elapsed().as_secs_f64();
    ensure!(waited > 0, io::Error::last_os_error());
    // SAFETY: `wait4` succeeded, so it filled the structure.
    let usage = unsafe { usage.assume_init() };
    ensure!(status == 0, "{command:?} failed:\n{}", text(stderr)?);
    let time = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok(Usage {
        seconds,
        cpu_seconds: time(usage.ru_utime) + time(usage.ru_stime),
        peak_mb: usage.ru_maxrss as f64 * 1024.0 / 1e6,
        stdout: text(stdout)?,
    })
}

fn text(mut file: fs::File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The median of `runs` runs.
pub fn median(runs: usize, mut run: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut values = (0..runs).map(|_| run()).collect::<Result<Vec<_>>>()?;
    values.sort_by(f64::total_cmp);
    Ok(values[runs / 2])
}

/// A line that says where the figures were taken.
pub fn machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpuinfo.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let cores = std::thread::available_parallelism()?;
    Ok(format!("{cores} cores of {}, Linux {}", model.unwrap_or(std::env::consts::ARCH), kernel.trim()))
}
