//! Proves the Ascend chain on a live job: two captures in a row, each joined to msprof's export and checked.

mod chain;
mod diagnostics;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use diagnostics::Artifacts;

use crate::export;
use crate::import::{self, ImportError};
use crate::libraries::Wanted;
use crate::os::output;
use crate::session::destination::Destination;
use crate::session::recorder::{self, CaptureOptions, News, Subject};
use crate::target::selection::Selector;

pub struct Options {
    pub pid: u32,
    pub output: PathBuf,
    pub msprof: Option<PathBuf>,
    pub duration: Duration,
    pub operators: Vec<String>,
    /// How long an export that covers a capture may take to appear.
    pub patience: Duration,
}

pub enum Verdict {
    Pass,
    /// The first broken link.
    Fail(String),
    /// The host's half holds, and there is no device timeline for the other.
    NotRun(String),
}

/// Returns the verdict and the new folder that holds the artifacts.
pub fn run(options: &Options, mut tell: impl FnMut(News)) -> anyhow::Result<(Verdict, PathBuf)> {
    let stamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace([':', '-', '.'], "");
    let folder = options.output.join(format!("run_{stamp}_{}", std::process::id()));
    output::create_dir(&folder)?;
    let mut verdict = Verdict::Pass;
    let mut earlier = None;
    for number in 0..2 {
        let trace = folder.join(format!("trace_{number}.json"));
        let recording = record(options, &trace, &mut tell)?;
        let outcome = check(options, &recording, &trace, &mut earlier)?;
        // The first failure counts, and else the first half that did not run.
        match (&verdict, outcome) {
            (Verdict::Fail(_), _) => {}
            (_, Verdict::Fail(why)) => verdict = Verdict::Fail(format!("capture {number}: {why}")),
            (Verdict::Pass, outcome) => verdict = outcome,
            (Verdict::NotRun(_), _) => {}
        }
    }
    Ok((verdict, folder))
}

/// Returns the path of the recording, which lies beside that of the trace.
fn record(options: &Options, trace: &Path, tell: &mut impl FnMut(News)) -> anyhow::Result<PathBuf> {
    let destination = Destination::new(trace)?;
    let capture = CaptureOptions {
        wanted: Wanted::by_default().with_operators(options.operators.clone()),
        duration: Some(options.duration),
        // A pause would leave links broken for no fault of the chain's.
        max_overhead: Some(1.0),
        ring_bytes: 64 << 20,
        ..CaptureOptions::default()
    };
    let subject = Subject::Running(Selector::Pids(vec![options.pid]));
    let mut recorded = recorder::record(subject, capture, &destination, &mut *tell)?;
    for warning in recorded.closing.wait() {
        tell(News::Warning(warning));
    }
    match recorded.failure {
        Some(failure) => Err(failure.into()),
        None => Ok(destination.shown().to_owned()),
    }
}

/// Writes the trace and the diagnostics of one capture, and checks them.
fn check(
    options: &Options,
    recording: &Path,
    trace: &Path,
    earlier: &mut Option<Artifacts>,
) -> anyhow::Result<Verdict> {
    let msprof = match &options.msprof {
        Some(folder) => await_export(recording, folder, options.patience),
        None => Msprof::Absent("no --msprof-dir was given"),
    };
    let mut inputs = vec![recording.to_owned()];
    if let Msprof::Exported(folder) = msprof {
        inputs.push(folder.to_owned());
    }
    let folder = trace.with_file_name("diagnostics");
    let timeline = import::load(&inputs, &import::Options { diagnostics: Some(folder.clone()), ..Default::default() })?;
    export::write(&timeline, trace, &export::Options::default())?;

    if let Err(why) = chain::check_host(&timeline) {
        return Ok(Verdict::Fail(why));
    }
    Ok(match msprof {
        Msprof::Unreadable(why) => Verdict::Fail(why),
        Msprof::Absent(why) => Verdict::NotRun(why.into()),
        Msprof::Exported(_) => {
            match chain::check_device(&timeline).and_then(|()| diagnostics::check(&folder, trace, earlier)) {
                Ok(()) => Verdict::Pass,
                Err(why) => Verdict::Fail(why),
            }
        }
    })
}

enum Msprof<'a> {
    Exported(&'a Path),
    Absent(&'static str),
    Unreadable(String),
}

/// Waits until the folder has an export that links a task of this recording.
fn await_export<'a>(recording: &Path, folder: &'a Path, patience: Duration) -> Msprof<'a> {
    let began = Instant::now();
    let inputs = [recording.to_owned(), folder.to_owned()];
    loop {
        let loaded = import::load(&inputs, &import::Options::default());
        let is_linked = loaded.as_ref().is_ok_and(|timeline| chain::check_device(timeline).is_ok());
        if is_linked || began.elapsed() >= patience {
            return match loaded {
                Ok(_) => Msprof::Exported(folder),
                Err(error) if matches!(error, ImportError::EmptyFolder(_)) || !folder.exists() => {
                    Msprof::Absent("--msprof-dir holds no msprof export")
                }
                Err(error) => Msprof::Unreadable(error.to_string().replace("\n  ", ". ")),
            };
        }
        std::thread::sleep(Duration::from_millis(250));
    }
}
