//! What is made of a capture's recording: its traces, and its verdict.

use std::path::{Path, PathBuf};

use super::destination::{Destination, numbered};
use super::recorder::News;
use crate::analysis::facts::{self, Facts};
use crate::export::{self, Moment};
use crate::import::{self, ImportError, Inputs};
use crate::os::output;
use crate::report::{Invocation, Report, Verdicts};
use crate::text::shell_word;
use crate::timeline::{Metadata, Timeline};

/// Past this many events, a capture that is only recorded is not read back for a verdict.
const MAX_EVENTS_FOR_VERDICT: u64 = 5_000_000;

pub struct WrittenFile {
    pub path: PathBuf,
    pub bytes: u64,
}

pub struct Results {
    pub files: Vec<WrittenFile>,
    /// This and the verdicts are `None` where the recording was not read back.
    pub meta: Option<Metadata>,
    pub verdicts: Option<Verdicts>,
}

/// A verdict on each job of a timeline, which was loaded from these inputs.
pub fn judge(
    inputs: &Inputs,
    timeline: &Timeline,
    baseline: Option<&Facts>,
    invocation: &Invocation,
) -> Result<Verdicts, ImportError> {
    let jobs: Vec<_> = timeline.meta.evident_jobs().collect();
    let mut reports = Vec::new();
    if jobs.len() <= 1 {
        reports.push(Report::of(timeline, baseline, invocation)?);
    } else {
        for job in jobs {
            let own = inputs.load_job(&timeline.meta, job, facts::matters)?;
            reports.push(Report::of(&own, baseline, &invocation.of_job(&job.name))?);
        }
    }
    Ok(Verdicts::new(reports, invocation.missing_hosts.clone()))
}

pub struct ResultWriter<'a> {
    destination: &'a Destination,
    /// Each window of the job's profiler gets a trace of its own.
    by_window: bool,
    files: Vec<WrittenFile>,
}

impl<'a> ResultWriter<'a> {
    pub fn new(destination: &'a Destination, by_window: bool) -> Self {
        Self { destination, by_window, files: Vec::new() }
    }

    /// For use while the capture goes on. A window that fails here is tried again at the end.
    pub fn write_closed_windows(&mut self, tell: &mut impl FnMut(News)) {
        let Some(recording) = self.destination.readable() else { return };
        let Some(trace) = &self.destination.trace else { return };
        let Ok(mut timeline) = import::load(&[recording.into()], &import::Options::default()) else { return };
        // That the recording has no end yet is no fault.
        timeline.meta.warnings.retain(|warning| !warning.contains(&*recording.to_string_lossy()));
        let _ = self.write_windows(&timeline, trace, tell);
    }

    pub fn finish(
        mut self,
        events: Option<u64>,
        diagnostics: Option<PathBuf>,
        invocation: Invocation,
        tell: &mut impl FnMut(News),
    ) -> anyhow::Result<Results> {
        let mut results = Results { files: Vec::new(), meta: None, verdicts: None };
        let Some(recording) = self.destination.readable() else { return Ok(results) };
        if self.destination.trace.is_some() || diagnostics.is_some() || events <= Some(MAX_EVENTS_FOR_VERDICT) {
            let paths = [recording.into()];
            let inputs = Inputs::find(&paths)?;
            let timeline = inputs.load(&import::Options { diagnostics, ..Default::default() })?;
            self.write_traces(&timeline, tell)?;
            let invocation = Invocation { inputs: Some(shell_word(&recording.to_string_lossy())), ..invocation };
            results.verdicts = Some(judge(&inputs, &timeline, None, &invocation)?);
            results.meta = Some(timeline.meta);
        }
        if let Some(found) = output::metadata(recording) {
            self.files.push(WrittenFile { path: recording.into(), bytes: found.len() });
        }
        Ok(Results { files: self.files, ..results })
    }

    fn write_traces(&mut self, timeline: &Timeline, tell: &mut impl FnMut(News)) -> anyhow::Result<()> {
        for warning in &timeline.meta.warnings {
            tell(News::Warning(warning.clone()));
        }
        if self.by_window && timeline.meta.windows().is_empty() {
            tell(News::Warning("no profiler started in the job while tracing, so there is no window".into()));
        }
        match &self.destination.trace {
            Some(trace) if self.by_window => self.write_windows(timeline, trace, tell),
            Some(trace) => self.write(timeline, trace, &export::Options::default(), tell),
            None => Ok(()),
        }
    }

    fn write_windows(&mut self, timeline: &Timeline, trace: &Path, tell: &mut impl FnMut(News)) -> anyhow::Result<()> {
        for (number, window) in timeline.meta.windows().into_iter().enumerate().skip(self.files.len()) {
            let from = Some(Moment::At(window.from));
            let to = Some(Moment::At(window.to));
            let path = numbered(trace, number);
            self.write(timeline, &path, &export::Options { from, to, ..Default::default() }, tell)?;
            tell(News::WindowWritten(&path));
        }
        Ok(())
    }

    fn write(
        &mut self,
        timeline: &Timeline,
        path: &Path,
        options: &export::Options,
        tell: &mut impl FnMut(News),
    ) -> anyhow::Result<()> {
        let written = export::write(timeline, path, options)?;
        for warning in written.warnings {
            tell(News::Warning(warning));
        }
        self.files.push(WrittenFile { path: path.into(), bytes: written.bytes });
        Ok(())
    }
}
