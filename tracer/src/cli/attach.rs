//! `tracer attach`, and what `run` has in common with it.

use std::process::ExitCode;

use super::console::Console;
use super::options::{Capture, Targets, target};
use super::{note_lines, print, warn_all};
use crate::report::{self, text::Detail};
use crate::session::Seen;
use crate::session::destination::Destination;
use crate::session::recorder::{self, CaptureOptions, News, Recorded, Subject};
use crate::session::results::{ResultWriter, Results};
use crate::text::table;
use crate::text::units::show_bytes;

#[derive(clap::Args)]
#[command(group = target())]
pub struct Args {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    capture: Capture,
}

pub fn run(Args { targets, capture }: Args) -> anyhow::Result<ExitCode> {
    let records_to_stdout = capture.output.as_os_str() == "-";
    let typed = targets.as_typed();
    let Outcome { summary, mut recorded } = trace(Subject::Running(targets.selector()), Some(typed), capture)?;
    let shown = summary.and_then(|text| {
        if records_to_stdout {
            note_lines(&text);
            return Ok(());
        }
        print(text)
    });
    warn_all(&recorded.closing.wait());
    shown.map(|()| ExitCode::SUCCESS)
}

/// Of a capture that has started.
pub struct Outcome {
    pub summary: anyhow::Result<String>,
    pub recorded: Recorded,
}

/// `targets` are as the user typed them.
pub fn trace(subject: Subject, targets: Option<String>, capture: Capture) -> anyhow::Result<Outcome> {
    let destination = Destination::new(&capture.output)?;
    let diagnostics = capture.diagnostics.clone();
    let detail = capture.verbosity.detail();
    let mut writer = ResultWriter::new(&destination, capture.follow_profiler);
    let is_running = matches!(subject, Subject::Running(_));
    let mut console = Console::new(is_running);
    let options = CaptureOptions { looks: is_running, ..capture.options() };
    let mut recorded = recorder::record(subject, options, &destination, |news| match news {
        News::WindowClosed => writer.write_closed_windows(&mut |news| console.show(news)),
        news => console.show(news),
    })?;
    console.clear();
    let results = writer.finish(recorded.totals.events, diagnostics, targets, &mut |news| console.show(news));
    let summary = match recorded.failure.take() {
        Some(failure) => Err(failure.into()),
        None => results.map(|results| summary(&recorded, &results, detail)),
    };
    Ok(Outcome { summary, recorded })
}

fn summary(recorded: &Recorded, results: &Results, detail: Detail) -> String {
    let totals = recorded.totals;
    let seconds = recorded.elapsed.as_secs_f64();
    let mut text = format!("Recorded {} events in {seconds:.1} s, {} lost\n", totals.events, totals.lost);
    if let Some(report) = &results.report {
        text += &format!("{}\n\n", report::text::short(report, detail));
    }
    text += &process_table(&recorded.seen, results, detail);
    for file in &results.files {
        text += &format!("\nWrote {} ({})", file.path.display(), show_bytes(file.bytes));
    }
    text
}

fn process_table(seen: &[Seen], results: &Results, detail: Detail) -> String {
    let rank = |seen: &Seen| results.meta.as_ref()?.processes.iter().find(|it| it.pid == i64::from(seen.pid))?.rank;
    let mut seen: Vec<_> = seen.iter().collect();
    seen.sort_by_key(|seen| (rank(seen).is_none(), rank(seen), seen.pid));
    let is_idle = |seen: &Seen| rank(seen).is_none() && seen.events == 0;
    let mut idle = 0;
    if detail == Detail::Brief && !seen.iter().all(|seen| is_idle(seen)) {
        idle = seen.extract_if(.., |seen| is_idle(seen)).count();
    }
    let row = |seen: &Seen| {
        vec![
            rank(seen).map_or("-".into(), |rank| rank.to_string()),
            seen.pid.to_string(),
            seen.name.clone(),
            seen.sets.clone(),
            seen.events.to_string(),
            format!("{:.2}%", seen.overhead * 100.0),
        ]
    };
    let rows: Vec<_> = seen.into_iter().map(row).collect();
    let mut text = table(&["rank", "pid", "program", "probes", "events", "overhead"], &rows);
    if idle > 0 {
        text += &format!("\n  and {idle} more that made no call, such as launchers and workers");
    }
    text
}
