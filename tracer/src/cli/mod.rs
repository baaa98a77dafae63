//! The command line: arguments and printing, one file a command.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

mod export;
#[cfg(feature = "lab")]
mod lab;

/// Attach to a running training job, trace it, and name the rank at fault.
#[derive(Parser)]
#[command(name = "tracer", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Turn recordings and other tools' traces into one trace
    Export(export::Args),
    /// Reach the inside of the program, for benchmarks and tests
    #[cfg(feature = "lab")]
    #[command(hide = true, subcommand)]
    Lab(lab::Command),
}

pub fn main() -> ExitCode {
    let outcome: anyhow::Result<ExitCode> = match Cli::parse().command {
        Command::Export(args) => export::run(args),
        #[cfg(feature = "lab")]
        Command::Lab(command) => lab::run(command),
    };
    outcome.unwrap_or_else(|error| {
        note(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

/// Prints a line on stderr. Unlike `eprintln!`, it does not panic once the terminal is gone.
fn note(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

fn warn(warning: impl Display) {
    note(format_args!("warning: {warning}"));
}

/// Prints a result on stdout. A reader that has seen enough and left, as `head` does, is no failure.
fn print(result: impl Display) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{result}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to stdout"))
        }
        _ => Ok(()),
    }
}
