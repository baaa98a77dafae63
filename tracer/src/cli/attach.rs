//! `tracer attach`, and what `run` has in common with it.

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use super::options::{Capture, Targets, target};
use super::{note, note_lines, print, warn};
use crate::capture::Backend;
use crate::export::{self, Moment};
use crate::session::destination::{Destination, numbered};
use crate::session::recorder::{self, News, Plan, Recorded, Subject};
use crate::timeline::Timeline;
use crate::units::{show_bytes, table};
use crate::{analysis, input, output};

/// Past this many events, a capture that is only recorded is not read back for a verdict.
const MAX_EVENTS_FOR_VERDICT: u64 = 5_000_000;

#[derive(clap::Args)]
#[command(group = target())]
pub struct Args {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    capture: Capture,
}

pub fn run(Args { targets, capture }: Args) -> anyhow::Result<ExitCode> {
    let (summary, mut recorded) = trace(Subject::Running(targets.selector()), capture)?;
    let shown = summary.and_then(|Summary { text, uses_stdout }| {
        if uses_stdout {
            note_lines(&text);
            return Ok(());
        }
        print(text)
    });
    recorded.closing.wait().iter().for_each(warn);
    shown.map(|()| ExitCode::SUCCESS)
}

pub struct Summary {
    pub text: String,
    uses_stdout: bool,
}

/// The inner failure is one that came after the capture had started.
pub fn trace(subject: Subject, capture: Capture) -> anyhow::Result<(anyhow::Result<Summary>, Recorded)> {
    let destination = Destination::new(&capture.output)?;
    let inputs = input::Options { diagnostics: capture.diagnostics.clone(), ..Default::default() };
    let mut outputs = Outputs { destination: &destination, by_window: capture.follow_profiler, written: Vec::new() };
    let is_running = matches!(subject, Subject::Running(_));
    let mut console = Console::new(is_running);
    let mut recorded =
        recorder::record(subject, Plan { looks: is_running, ..capture.plan() }, &destination, |news| match news {
            News::WindowClosed => outputs.write_closed_windows(),
            news => console.show(news),
        })?;
    console.clear();
    let summary = outputs.finish(&recorded, &inputs, &mut console);
    let summary = recorded.failure.take().map_or(summary, |failure| Err(failure.into()));
    Ok((summary.map(|text| Summary { text, uses_stdout: destination.recording.is_none() }), recorded))
}

/// Progress and warnings, on stderr.
pub struct Console {
    /// The status line is drawn on a terminal that no command of ours shares.
    has_status: bool,
    drawn: Option<Duration>,
    warned: BTreeSet<String>,
}

impl Console {
    pub fn new(has_status: bool) -> Self {
        Self { has_status: has_status && std::io::stderr().is_terminal(), drawn: None, warned: BTreeSet::new() }
    }

    pub fn show(&mut self, news: News) {
        match news {
            News::Warning(warning) => self.warn(&warning),
            News::Waiting(wait) => note(format_args!("Waiting {:.1} s for the start", wait.as_secs_f64())),
            News::Live { processes, probes, sets, backend } => {
                let (noun, sets) = (if processes == 1 { "process" } else { "processes" }, sets.join(", "));
                let sets = if sets.is_empty() { "waiting for a library" } else { &sets };
                let slow = if backend == Backend::Multi { "" } else { ", as perf events" };
                note(format_args!("Tracing {processes} {noun} with {probes} probes{slow} ({sets}). Ctrl-C stops."));
            }
            News::Progress { elapsed, totals, bytes } => {
                if self.has_status && self.drawn.is_none_or(|drawn| elapsed - drawn >= Duration::from_millis(100)) {
                    self.drawn = Some(elapsed);
                    let (seconds, size) = (elapsed.as_secs_f64(), show_bytes(bytes));
                    let line =
                        format!("\r{seconds:.1} s, {} events, {} lost, {size}\x1b[K", totals.events, totals.lost);
                    let _ = std::io::stderr().write_all(line.as_bytes());
                }
            }
            News::WindowClosed => {}
        }
    }

    fn warn(&mut self, warning: &str) {
        if self.warned.insert(warning.into()) {
            self.clear();
            warn(warning);
        }
    }

    pub fn clear(&mut self) {
        if self.drawn.take().is_some() {
            let _ = std::io::stderr().write_all(b"\r\x1b[K");
        }
    }
}

struct Outputs<'a> {
    destination: &'a Destination,
    by_window: bool,
    written: Vec<(PathBuf, u64)>,
}

impl Outputs<'_> {
    fn write(&mut self, timeline: &Timeline, path: PathBuf, options: &export::Options) -> anyhow::Result<()> {
        let written = export::write(timeline, &path, options)?;
        written.warnings.iter().for_each(warn);
        self.written.push((path, written.bytes));
        Ok(())
    }

    /// Each window gets a file as it closes. One that fails here is tried again at the end.
    fn write_closed_windows(&mut self) {
        let Some((recording, trace)) = self.destination.readable().zip(self.destination.trace.as_ref()) else { return };
        if let Ok(mut timeline) = input::load(&[recording.into()], &input::Options::default()) {
            timeline.meta.warnings.retain(|warning| !warning.contains(&*recording.to_string_lossy()));
            let _ = self.write_windows(&timeline, trace);
        }
    }

    fn write_windows(&mut self, timeline: &Timeline, trace: &Path) -> anyhow::Result<()> {
        for (number, (from, to)) in timeline.meta.windows().into_iter().enumerate().skip(self.written.len()) {
            let options =
                export::Options { from: Some(Moment::At(from)), to: Some(Moment::At(to)), ..Default::default() };
            self.write(timeline, numbered(trace, number), &options)?;
            note(format_args!("Wrote {}", numbered(trace, number).display()));
        }
        Ok(())
    }

    fn finish(
        &mut self,
        recorded: &Recorded,
        inputs: &input::Options,
        console: &mut Console,
    ) -> anyhow::Result<String> {
        let is_wanted = self.destination.trace.is_some()
            || inputs.diagnostics.is_some()
            || recorded.totals.events <= MAX_EVENTS_FOR_VERDICT;
        let timeline = self
            .destination
            .readable()
            .filter(|_| is_wanted)
            .map(|path| input::load(&[path.into()], inputs))
            .transpose()?;
        if let Some(timeline) = &timeline {
            timeline.meta.warnings.iter().for_each(|warning| console.warn(warning));
            match &self.destination.trace {
                Some(trace) if self.by_window => self.write_windows(timeline, trace)?,
                Some(trace) => self.write(timeline, trace.clone(), &export::Options::default())?,
                None => {}
            }
            if self.by_window && timeline.meta.windows().is_empty() {
                warn("no profiler started in the job while tracing, so there is no window");
            }
        }
        self.written
            .extend(self.destination.readable().and_then(|path| Some((path.into(), output::metadata(path)?.len()))));
        let verdict = timeline.as_ref().map(|timeline| analysis::analyze(timeline, None)).transpose()?;
        let verdict = verdict.map(|report| format!("\n\n{}", analysis::text::short(&report))).unwrap_or_default();
        Ok(self.summary(recorded, timeline.as_ref()) + &verdict)
    }

    fn summary(&self, recorded: &Recorded, timeline: Option<&Timeline>) -> String {
        let rank = |pid: u32| timeline?.meta.processes.iter().find(|process| process.pid == i64::from(pid))?.rank;
        let mut seen: Vec<_> = recorded.seen.iter().collect();
        seen.sort_by_key(|seen| (rank(seen.pid).is_none(), rank(seen.pid), seen.pid));
        let rows = seen.into_iter().map(|seen| {
            let (rank, overhead) = (rank(seen.pid).map_or("-".into(), |rank| rank.to_string()), seen.overhead * 100.0);
            vec![
                rank,
                seen.pid.to_string(),
                seen.name.clone(),
                seen.sets.clone(),
                seen.events.to_string(),
                format!("{overhead:.2}%"),
            ]
        });
        let table = table(&["rank", "pid", "program", "probes", "events", "overhead"], &rows.collect::<Vec<_>>());
        let (totals, seconds) = (recorded.totals, recorded.elapsed.as_secs_f64());
        let files =
            self.written.iter().map(|(path, bytes)| format!("\nWrote {} ({})", path.display(), show_bytes(*bytes)));
        format!(
            "Recorded {} events in {seconds:.1} s, {} lost\n{table}{}",
            totals.events,
            totals.lost,
            files.collect::<String>()
        )
    }
}
