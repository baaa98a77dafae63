//! The command line: arguments and printing, one file a command.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::report::Verdicts;
use crate::text::{is_unsafe_to_show, message, one_line, printable};

mod agent;
mod analyze;
mod attach;
mod console;
mod doctor;
mod export;
mod hosts;
mod jobs;
mod manual;
mod options;
mod probes;
mod run;
mod snapshot;
mod validate;

/// Attach to a running training job, trace it, and name the rank at fault.
#[derive(Parser)]
#[command(name = "tracer", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the jobs of this host
    Jobs(jobs::Args),
    /// Trace running processes
    Attach(attach::Args),
    /// Start a command, trace it and its descendants, and exit with its status
    Run(run::Args),
    /// Show where each thread and communicator stands now, and the verdict
    Snapshot(snapshot::Args),
    /// Turn recordings and other tools' traces into one trace
    Export(export::Args),
    /// Name the rank at fault, from recordings and other tools' traces
    Analyze(analyze::Args),
    /// List what would be probed, and what is missing and why
    Probes(probes::Args),
    /// Check, on a live Ascend job, that operators are linked to their device tasks
    Validate(validate::Args),
    /// Watch the jobs of this host continuously: history, metrics, and shipping to ClickHouse
    Agent(agent::Args),
    /// Check whether this host can trace, and what could not be read of a job's libraries
    Doctor(doctor::Args),
    /// Write the man pages and the shell completions into a folder
    #[command(hide = true)]
    Manual(manual::Args),
    #[command(hide = true, name = crate::remote::request::SERVE)]
    Serve(hosts::Serve),
    #[command(hide = true, name = crate::session::launch::HOLD)]
    Hold(run::Hold),
    #[command(hide = true, name = crate::capture::keeper::KEEP)]
    Keep(run::Keep),
    #[command(hide = true, name = crate::plugins::SERVE)]
    ServePlugin(run::ServePlugin),
    /// Reach the inside of the program, for benchmarks and tests
    #[cfg(feature = "lab")]
    #[command(hide = true, subcommand)]
    Lab(crate::lab::Command),
}

pub fn main() -> ExitCode {
    // Only the eBPF programs log, and only what should never happen.
    env_logger::Builder::new().filter_module("tracer_ebpf", log::LevelFilter::Warn).init();
    let outcome: anyhow::Result<ExitCode> = match Cli::parse().command {
        Command::Jobs(args) => jobs::run(args),
        Command::Serve(args) => hosts::serve(args),
        Command::Attach(args) => attach::run(args),
        Command::Run(args) => run::run(args),
        Command::Snapshot(args) => snapshot::run(args),
        Command::Export(args) => export::run(args),
        Command::Analyze(args) => analyze::run(args),
        Command::Probes(args) => probes::run(args),
        Command::Validate(args) => validate::run(args),
        Command::Agent(args) => agent::run(args),
        Command::Manual(args) => manual::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::ServePlugin(args) => run::serve_plugin(args),
        Command::Keep(args) => Ok(run::keep(args)),
        Command::Hold(args) => Ok(run::hold(args)),
        #[cfg(feature = "lab")]
        Command::Lab(command) => crate::lab::run(command).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        note(format_args!("error: {error:#}"));
        if error.is::<jobs::NoOnlyJob>() { ExitCode::from(2) } else { ExitCode::FAILURE }
    })
}

/// Prints a line on stderr. Unlike `eprintln!`, it does not panic once the terminal is gone.
fn note(line: impl Display) {
    note_lines(&message(&line.to_string()));
}

fn note_lines(lines: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(lines));
}

fn warn(warning: impl Display) {
    note(format_args!("warning: {}", one_line(&warning.to_string())));
}

fn warn_all(warnings: &[String]) {
    for warning in warnings {
        warn(warning);
    }
}

/// Prints a result on stdout. A reader that has seen enough and left, as `head` does, is no failure.
fn print(result: impl Display) -> anyhow::Result<()> {
    print_as_is(&printable(&result.to_string()))
}

fn print_json(result: &impl serde::Serialize) -> anyhow::Result<()> {
    // JSON has escaped the line breaks within its strings, and leaves the rest that a terminal would obey.
    let shown = |letter: char| match letter {
        _ if letter != '\n' && is_unsafe_to_show(letter) => format!("\\u{:04x}", u32::from(letter)),
        _ => letter.into(),
    };
    print_as_is(&serde_json::to_string_pretty(result)?.chars().map(shown).collect::<String>())
}

fn status(verdicts: &Verdicts, fail_on_finding: bool) -> ExitCode {
    if fail_on_finding && verdicts.has_finding() { ExitCode::from(3) } else { ExitCode::SUCCESS }
}

fn print_as_is(result: &str) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{result}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to stdout"))
        }
        _ => Ok(()),
    }
}
