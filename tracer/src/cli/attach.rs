//! `tracer attach`, and what `run` has in common with it.

use std::process::ExitCode;
use std::time::SystemTime;

use super::console::Console;
use super::hosts::{Hosts, Schedule};
use super::options::{Capture, Chosen, Targets, target};
use super::{note_lines, print, warn_all};
use crate::report::{self, Invocation, text::Detail};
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
    hosts: Hosts,
    #[command(flatten)]
    capture: Capture,
}

pub fn run(Args { targets, hosts, capture }: Args) -> anyhow::Result<ExitCode> {
    if hosts.are_given() { on_hosts(&targets, &hosts, capture) } else { here(&targets, capture) }
}

/// For the host that has asked this one.
pub fn serve(Args { targets, mut capture, .. }: Args, start_at: Option<SystemTime>) -> anyhow::Result<ExitCode> {
    capture.output = "-".into();
    capture.start_at = start_at;
    here(&targets, capture)
}

fn on_hosts(targets: &Targets, hosts: &Hosts, capture: Capture) -> anyhow::Result<ExitCode> {
    let destination = Destination::new(&capture.output)?;
    let schedule = Schedule { start_at: capture.start_at, length: capture.duration, is_capture: true };
    let invocation = hosts.gather(targets, schedule, &destination)?;
    let mut console = Console::new(false);
    let writer = ResultWriter::new(&destination, capture.follow_profiler);
    let results = writer.finish(None, capture.diagnostics, invocation, &mut |news| console.show(news))?;
    if let (Some(meta), Some(verdicts)) = (&results.meta, &results.verdicts) {
        let verdicts = verdicts.text(|report| report::text::short(report, capture.verbosity.detail()));
        print(format_args!("Recorded {} events, {} lost\n{verdicts}\n{}", meta.events, meta.lost, files(&results)))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn here(targets: &Targets, capture: Capture) -> anyhow::Result<ExitCode> {
    let records_to_stdout = capture.output.as_os_str() == "-";
    let Chosen { selector, typed } = targets.choose()?;
    let Outcome { summary, mut recorded } = trace(Subject::Running(selector), Some(typed), capture)?;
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
    let invocation = Invocation { targets, ..Invocation::default() };
    let results = writer.finish(Some(recorded.totals.events), diagnostics, invocation, &mut |news| console.show(news));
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
    if let Some(verdicts) = &results.verdicts {
        text += &format!("{}\n\n", verdicts.text(|report| report::text::short(report, detail)));
    }
    text + &process_table(&recorded.seen, results, detail) + &files(results)
}

fn files(results: &Results) -> String {
    results.files.iter().map(|file| format!("\nWrote {} ({})", file.path.display(), show_bytes(file.bytes))).collect()
}

fn process_table(seen: &[Seen], results: &Results, detail: Detail) -> String {
    let process = |seen: &Seen| results.meta.as_ref()?.processes.iter().find(|it| it.pid == i64::from(seen.pid));
    let rank = |seen: &Seen| process(seen)?.rank;
    let job = |seen: &Seen| process(seen)?.job.as_deref();
    let has_several_jobs = results.verdicts.as_ref().is_some_and(|verdicts| verdicts.reports.len() > 1);
    let mut seen: Vec<_> = seen.iter().collect();
    seen.sort_by_key(|seen| (rank(seen).is_none(), job(seen).filter(|_| has_several_jobs), rank(seen), seen.pid));
    let is_idle = |seen: &Seen| rank(seen).is_none() && seen.events == 0;
    let mut idle = 0;
    if detail == Detail::Brief && !seen.iter().all(|seen| is_idle(seen)) {
        idle = seen.extract_if(.., |seen| is_idle(seen)).count();
    }
    let row = |seen: &Seen| {
        let mut cells = vec![
            rank(seen).map_or("-".into(), |rank| rank.to_string()),
            seen.pid.to_string(),
            seen.name.clone(),
            seen.sets.clone(),
            seen.events.to_string(),
            format!("{:.2}%", seen.overhead * 100.0),
        ];
        if has_several_jobs {
            cells.push(job(seen).unwrap_or("-").into());
        }
        cells
    };
    let rows: Vec<_> = seen.into_iter().map(row).collect();
    let mut header = vec!["rank", "pid", "program", "probes", "events", "overhead"];
    header.extend(has_several_jobs.then_some("job"));
    let mut text = table(&header, &rows);
    if idle > 0 {
        text += &format!("\n  and {idle} more that made no call, such as launchers and workers");
    }
    text
}
